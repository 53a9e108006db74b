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
SHARED_MEMORY = 99 * 1024  # per block on sm_86 and sm_89; sm_80 and sm_90 have more


def python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *arguments]
    return subprocess.Popen(
        command, cwd=HERE.parents[1], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


@pytest.fixture(scope="module")
def jobs():
    """Both at once, since each takes about a minute."""
    selection = ("-q", "--tb=short", "-p", "no:cacheprovider", "-k", "triton", "--ignore", __file__, str(HERE))
    with (
        python("pytest", *selection, interpret=True) as interpreting,
        python("tests.kernels.compile_triton", interpret=False) as compiling,
    ):
        return {
            name: (*job.communicate(), job.returncode)
            for name, job in [("compile", compiling), ("interpret", interpreting)]
        }


def test_every_backend_test_passes_under_the_interpreter(jobs):
    output, errors, status = jobs["interpret"]
    assert status == 0, output + errors
    assert int(re.search(r"(\d+) passed", output)[1]) >= 90


@pytest.mark.parametrize("target", [80, 90])
def test_every_kernel_compiles_within_shared_memory_and_without_spills(jobs, target):
    output, errors, status = jobs["compile"]
    assert status == 0, errors
    builds = [build for build in map(json.loads, output.splitlines()) if build["target"] == target]
    sources = "".join(path.read_text() for path in Path(interp_kernels.__file__).parent.glob("*/triton_path.py"))
    launched = set(re.findall(r"launch\(\s*triton_\w+\.(\w+)", sources))
    assert len(launched) == 10
    assert {build["kernel"].rpartition(".")[2] for build in builds} == launched
    assert [build for build in builds if build["spilled"] or build["shared"] > SHARED_MEMORY] == []
