"""What interp keeps on disk: JSON, safetensors and Parquet with a format number, written whole or not at all."""

from interp.store.checkpoints import Checkpoint
from interp.store.files import check_writable, write_whole
from interp.store.manifest import STORE_FORMAT, is_store
from interp.store.plain import to_plain
from interp.store.reader import Store
from interp.store.results import RESULTS_FORMAT, read_results, results_json
from interp.store.spreadsheets import safe_csv

__all__ = [
    "RESULTS_FORMAT",
    "STORE_FORMAT",
    "Checkpoint",
    "Store",
    "check_writable",
    "is_store",
    "read_results",
    "results_json",
    "safe_csv",
    "to_plain",
    "write_whole",
]
