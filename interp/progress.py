"""Progress bars: on stderr or in the notebook, and only once the work has proved slow."""

import sys
import warnings
from typing import Any

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LOG_LINES = 15.0


def progress_bar(total: int | None, label: str, unit: str) -> Any:
    """A tqdm bar to use in a `with` block. Setting `TQDM_DISABLE=1` turns all of them off."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # without ipywidgets tqdm complains, then draws a good text bar
        from tqdm.auto import tqdm

    delay = float("inf") if total == 1 else _QUIET_SECONDS  # a single step has no progress to show
    interval = 0.5 if sys.stderr.isatty() or "ipykernel" in sys.modules else _SECONDS_BETWEEN_LOG_LINES
    return tqdm(
        total=total,
        desc=label,
        unit=unit,
        delay=delay,
        mininterval=interval,
        maxinterval=_SECONDS_BETWEEN_LOG_LINES,
        leave=False,
        position=None if sys.stderr.isatty() else 0,  # a notebook or a log would show the codes that stack bars
    )
