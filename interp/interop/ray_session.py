"""Starting a Ray that keeps to this machine, or joining the user's cluster."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from interp.errors import InterpError, first_line

_QUIET = {"log_to_driver": False, "logging_level": "error"}
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise InterpError("Workers need Ray, which is not installed: pip install ray.") from None
    return ray


@contextmanager
def local_ray(cpus: int, gpus: int = 0) -> Iterator[None]:
    """A Ray that listens on loopback and contacts nobody, for the length of the block."""
    ray = import_ray()
    with _session(ray, loopback=True):
        # Even with no dashboard and no usage reports, Ray starts an API server that asks the clouds' metadata
        # addresses where it is running. Tasks do not need that server, and no option turns it off.
        with _replaced("ray._private.node.Node.start_api_server", lambda *_, **__: None):
            # Looking for TPUs also asks a metadata address.
            _init(ray, "local", num_cpus=cpus, num_gpus=gpus, resources={"TPU": 0}, include_dashboard=False)
        yield


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    ray = import_ray()
    host = None if address == "auto" else _reachable_host(address)
    with _session(ray, loopback=host in _LOOPBACK):
        try:
            _init(ray, address)
        except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
            raise InterpError(f"Cannot join the Ray cluster at {address}: {first_line(error)}") from error
        yield


def _init(ray: Any, address: str, **options: Any) -> None:
    """Ray would put its own handler in place of the one with which a command saves its work."""
    usual = signal.getsignal(signal.SIGTERM)
    ray.init(address, **options, **_QUIET)
    if callable(usual) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, usual)


@contextmanager
def _session(ray: Any, loopback: bool) -> Iterator[None]:
    with ExitStack() as stack:
        # Unless clusters are off, Ray swaps loopback for the address that faces a public DNS server. The variable
        # is for the processes that it starts, and the constant for this one.
        private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if loopback else {}
        for name, value in (_NO_REPORTS | private).items():  # not `patch.dict`, which would undo the user's own changes
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        if loopback:
            stack.enter_context(_replaced("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        if (
            threading.current_thread() is threading.main_thread()
            and (usual := signal.getsignal(signal.SIGTERM)) is not None
        ):
            stack.callback(signal.signal, signal.SIGTERM, usual)
        stack.callback(ray.shutdown)
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextmanager
def _replaced(name: str, value: Any) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(patch(name, value))
        except (AttributeError, ImportError):
            raise InterpError(
                f"This version of Ray has no {name}, so interp cannot keep it to this machine. Start Ray yourself "
                "with `ray.init()`, and interp will use that one."
            ) from None
        yield


def _reachable_host(address: str) -> str:
    """Ray retries a wrong address for minutes, so it is tried once first."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InterpError(f"A Ray address is HOST:PORT, ray://HOST:PORT or auto, not {address!r}.")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise InterpError(f"Nothing answers at the Ray address {address}: {error.strerror or error}.") from None
    return host
