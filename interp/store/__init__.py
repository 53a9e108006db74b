"""What interp keeps on disk: JSON with a format number, written whole or not at all."""

from interp.store.checkpoints import Checkpoint
from interp.store.files import check_writable, write_whole
from interp.store.plain import to_plain
from interp.store.results import RESULTS_FORMAT, read_results, results_json

__all__ = ["RESULTS_FORMAT", "Checkpoint", "check_writable", "read_results", "results_json", "to_plain", "write_whole"]
