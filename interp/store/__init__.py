"""What interp keeps on disk: JSON, safetensors and Parquet with a format number, written whole or not at all."""

from interp.store.checkpoints import Checkpoint
from interp.store.files import check_writable, write_whole
from interp.store.manifest import is_store
from interp.store.plain import Omittable, from_plain, to_plain
from interp.store.reader import Store
from interp.store.results import read_results, results_json
from interp.store.spreadsheets import safe_csv

__all__ = [
    "Checkpoint",
    "Omittable",
    "Store",
    "check_writable",
    "from_plain",
    "is_store",
    "read_results",
    "results_json",
    "safe_csv",
    "to_plain",
    "write_whole",
]
