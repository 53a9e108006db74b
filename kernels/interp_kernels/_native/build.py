"""Compiles a kernel's C++ on first use, and keeps the library for later processes.

The sources have a plain C interface and include nothing of torch's, so a build takes seconds and
outlives upgrades of torch and Python.
"""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

FORMATS = {torch.float32: 0, torch.float64: 0, torch.bfloat16: 1, torch.float16: 2}
"""`Format` in storage.h."""

_HEADERS = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno", "-fwrapv"]


class BuildError(RuntimeError):
    """The C++ could not be compiled or loaded. The message says why."""


def library(source: Path, dtype: torch.dtype) -> ctypes.CDLL:
    """The library that computes on tensors of this dtype."""
    built = _outcome(source, "double" if dtype == torch.float64 else "float")
    if isinstance(built, str):
        raise BuildError(built)
    return built


@functools.cache
def _outcome(source: Path, real: str) -> ctypes.CDLL | str:
    """The library, or why there is none: a failure is remembered too, so that it is tried once."""
    try:
        return _load(source, real)
    except (BuildError, OSError, ValueError) as error:
        return str(error)


def _load(source: Path, real: str) -> ctypes.CDLL:
    command = [*_compiler(), *_FLAGS, f"-DREAL={real}", "-march=native", *shlex.split(os.environ.get("CXXFLAGS", ""))]
    # The predefined macros name the compiler's version and this CPU's instructions, so machines that
    # share a home folder do not load each other's builds.
    digest = hashlib.sha256(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]) + shlex.join(command).encode())
    for path in (source, *sorted(source.parent.glob("*.h")), *sorted(_HEADERS.glob("*.h"))):
        digest.update(path.read_bytes())
    name = f"{source.stem}-{real}-{digest.hexdigest()[:16]}.so"
    try:
        return ctypes.CDLL(str(_cache_folder() / name))
    except (OSError, RuntimeError):  # not built yet, or there is no home folder
        pass
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, name)
        _compile([*command, "-shared", f"-I{_HEADERS}", str(source), "-o", str(built)])
        return ctypes.CDLL(str(_keep(built)))


def _compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise BuildError(f"CXX names the compiler {chosen[0]!r}, which was not found")
        return chosen
    if found := next(filter(shutil.which, ("g++", "c++", "clang++")), None):
        return [found]
    raise BuildError("no C++ compiler was found (install g++ or clang++, or set CXX)")


def _compile(command: list[str]) -> None:
    # On Linux, OpenMP shares torch's threads. On macOS a second OpenMP runtime aborts the process.
    if sys.platform == "linux":
        try:
            _run([*command, "-fopenmp"])
            return
        except BuildError:
            pass
    _run(command)


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise BuildError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()[-500:]}")
    return done.stdout


def _cache_folder() -> Path:
    if chosen := os.environ.get("INTERP_KERNELS_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "interp_kernels")


def _keep(built: Path) -> Path:
    """Moves a library into the cache, whole or not at all. Without a writable cache it stays where it is."""
    try:
        folder = _cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            return Path(shutil.copy(built, staging)).replace(folder / built.name)
    except (OSError, RuntimeError):
        return built
