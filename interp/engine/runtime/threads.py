"""Keeps a module to one thread while interp works on it. PyTorch's hooks act in every thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import nn

from interp.errors import InterpError


@dataclass
class _Claim:
    owner: int
    depth: int = 0
    borrower: int | None = None
    lending: threading.Lock = field(default_factory=threading.Lock)
    """Held while the module is lent."""


_claims: dict[int, _Claim] = {}
_lock = threading.Lock()


@contextmanager
def claimed(module: nn.Module) -> Iterator[None]:
    """Refuses other threads the module until the block ends. Blocks may nest."""
    with _lock:
        claim = _claims.setdefault(id(module), _Claim(threading.get_ident()))
        claim.depth += 1
    try:
        require_thread(module)
        yield
    finally:
        with _lock:
            claim.depth -= 1
            if not claim.depth:
                del _claims[id(module)]


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Lets this thread use a claimed module while its owner waits, as streaming from `generate` needs."""
    if in_owning_thread(module):
        yield
        return
    claim = _claims[id(module)]
    with claim.lending:
        claim.borrower = threading.get_ident()
        try:
            yield
        finally:
            claim.borrower = None


def in_owning_thread(module: nn.Module) -> bool:
    """Whether this thread may use the module. The owner first waits for it to be given back."""
    claim, thread = _claims.get(id(module)), threading.get_ident()
    if claim is None or thread == claim.borrower:
        return True
    if thread == claim.owner:
        with claim.lending:
            return True
    return False


def require_thread(module: nn.Module) -> None:
    if not in_owning_thread(module):
        raise InterpError(
            "Another thread is editing, watching or running this model, and its hooks would act on this call too. "
            "Use the model from one thread at a time, or load a copy for each thread."
        )
