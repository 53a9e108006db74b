"""What can be known of the Triton kernels without a GPU. Each check needs Triton imported in its own way."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import interp_kernels
import pytest

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is published for Linux only")
HERE = Path(__file__).parent
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # per block; sm_86 and sm_89 get sm_80's tiles, and have the least


def python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=HERE.parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_backend_test_passes_under_the_interpreter():
    selection = ("-q", "--tb=short", "-p", "no:cacheprovider", "-k", "triton", "--ignore", __file__, str(HERE))
    # The models of tests/conftest.py take seconds to import, and no kernel needs them.
    output = python("pytest", *selection, "--confcutdir", str(HERE), interpret=True)
    assert int(re.search(r"(\d+) passed", output)[1]) >= 90


def test_every_kernel_compiles_within_shared_memory_and_without_spills():
    builds = [*map(json.loads, python("tests.kernels.compile_triton", interpret=False).splitlines())]
    sources = "".join(path.read_text() for path in Path(interp_kernels.__file__).parent.glob("*/triton_*.py"))
    launched = set(re.findall(r"@triton.jit\([^@]*?def (\w+)", sources))  # the helpers' decorators take no arguments
    assert len(launched) == 16
    for target in (80, 90):
        assert {build["kernel"].rpartition(".")[2] for build in builds if build["target"] == target} == launched
    assert [build for build in builds if build["spilled"] or build["shared"] > SHARED_MEMORY[build["target"]]] == []


def test_the_launches_that_only_a_gpu_gets_are_well_formed():
    assert python("tests.kernels.absent_gpu_launches", interpret=False).strip() == "passed"
