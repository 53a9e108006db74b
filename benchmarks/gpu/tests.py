"""The kernels' own tests, which use a GPU where there is one."""

import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

from benchmarks.gpu.worker import Cases, Machine


def run(selection: str) -> str:
    workers = len(os.sched_getaffinity(0)) // 2 if find_spec("xdist") else 0
    command = [sys.executable, "-m", "pytest", "tests/kernels", "--confcutdir", "tests/kernels", "-k", selection]
    command += ["--ignore", "tests/kernels/test_triton.py", "-q", "--tb=line", "-p", "no:cacheprovider"]
    command += ["-n", str(workers), "--dist", "worksteal"] * (workers > 1)
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if done.returncode:
        raise AssertionError((done.stdout + done.stderr).strip())
    return done.stdout.splitlines()[-1]


def cases(machine: Machine) -> Cases:
    return {"kernels": partial(run, "triton and worked_by_hand" if machine.rehearsal else "triton or graph")}
