"""Sets `torch.compile` aside while hooks follow the user's own calls.

Compiled code does not notice hooks that were added after it was traced, and would run without them. transformers
compiles by itself when it generates on a GPU with a static cache, so the user need not have asked for it.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_lock, _stance, _blocks = threading.Lock(), ExitStack(), set[object]()


@contextmanager
def running_eagerly() -> Iterator[None]:
    """torch's stance is the whole process's, so it is restored when the last block of any thread ends."""
    block = object()
    with _lock:
        if not _blocks:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _blocks.add(block)
    try:
        yield
    finally:
        with _lock:
            _blocks.remove(block)
            if not _blocks:
                _stance.close()
