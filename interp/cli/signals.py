"""A scheduler's SIGTERM and a closed terminal's SIGHUP end a command as Ctrl-C does: after saving what is done."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_ECHO_SECONDS = 1.0
"""A shell, a launcher such as `uv run` and the terminal may each pass on one interruption."""


@contextmanager
def interruptible() -> Iterator[None]:
    """Each of the signals raises `KeyboardInterrupt`, and the exit status says which one it was."""
    received: list[tuple[int, float]] = []

    def interrupt(number: int, _: Any) -> None:
        if not received or time.monotonic() - received[-1][1] > _ECHO_SECONDS:
            received.append((number, time.monotonic()))
            raise KeyboardInterrupt

    try:
        with _handled(interrupt):
            yield
    except (KeyboardInterrupt, SystemExit):
        if received:
            sys.exit(128 + received[0][0])
        raise


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal takes effect after the block, which saves something. A later one still ends a write that hangs."""
    received: list[tuple[int, float]] = []

    def wait(number: int, _: Any) -> None:
        received.append((number, time.monotonic()))
        if received[-1][1] - received[0][1] > _ECHO_SECONDS:
            raise KeyboardInterrupt

    with _handled(wait):
        yield
    if received:
        signal.raise_signal(received[0][0])


@contextmanager
def _handled(handler: Callable[[int, Any], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # `nohup` asks for SIGHUP to be ignored
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
