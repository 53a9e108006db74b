"""Progress bars: on stderr or in the notebook, and only once the work has proved slow."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LOG_LINES = 15.0
_SHARE_BEFORE_FORECAST = 0.1
"""The first steps carry the set-up, and can make half a minute look like twenty."""
_WITHOUT_FORECAST = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}]"


def progress_bar(total: int | None, label: str, unit: str) -> Any:
    """A tqdm bar to use in a `with` block. Setting `TQDM_DISABLE=1` turns all of them off."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    in_notebook, in_terminal = hasattr(shell, "kernel"), sys.stderr.isatty()
    return _Bar(
        total=total,
        desc=label,
        unit=unit,
        delay=float("inf") if total == 1 else _QUIET_SECONDS,  # a single step has no progress to show
        mininterval=0.5 if in_notebook or in_terminal else _SECONDS_BETWEEN_LOG_LINES,
        maxinterval=_SECONDS_BETWEEN_LOG_LINES,
        leave=False,
        position=None if in_terminal else 0,  # a notebook or a log would show the codes that stack bars
        **({"file": _CellLine(), "ncols": 90} if in_notebook else {}),
    )


@contextmanager
def advancing(bar: Any, count: int) -> Iterator[None]:
    """After the block the bar is `count` further on, also where it reported nothing because its work was saved."""
    end = bar.n + count
    yield
    bar.update(end - bar.n)


class _Bar(tqdm):
    @property
    def format_dict(self) -> dict[str, Any]:
        early = self.total and self.n < _SHARE_BEFORE_FORECAST * self.total
        return super().format_dict | ({"bar_format": _WITHOUT_FORECAST} if early else {})


class _CellLine:
    """One line of a cell's output, rewritten in place. Unlike a widget, it leaves nothing in a saved notebook."""

    encoding = "utf-8"
    _handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        line = {"text/plain": text.strip()}
        if self._handle is not None and text:
            self._handle.update(line, raw=True)
        elif text.strip():
            self._handle = display(line, raw=True, display_id=True)

    def flush(self) -> None:
        pass
