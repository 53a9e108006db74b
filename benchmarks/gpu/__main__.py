"""Checks and times the whole project on an NVIDIA GPU, and writes one JSON Lines report.

    python -m benchmarks.gpu [STAGE ...] [--only PATTERN] [--report dist/gpu.jsonl]
    python -m benchmarks.gpu sweep        # times other tile sizes
    python -m benchmarks.gpu --rehearse   # the same stages, small, on the CPU

It runs from the source tree, and downloads nothing. Each stage has processes of its own and a time limit, and a failure
stops nothing else. The stages that only check run together, and each that takes times runs alone.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]


class Stage(NamedTuple):
    seconds: int
    """Its limit. The longest of each phase add up to under 9 minutes."""
    cores: float = 0.0
    """The share of the cores that get a process each, since compiling takes most of its time. By default one does."""


STAGES = {
    "card": Stage(30),
    "kernels": Stage(150, 0.4),
    "analyzers": Stage(150, 0.25),
    "tests": Stage(150),
    "timings": Stage(130),
    "large_model": Stage(220),
    "sweep": Stage(240),
}
PHASES = (("card",), ("kernels", "analyzers", "tests"), ("timings",), ("sweep",), ("large_model",))
_SLOWER_IN_REHEARSAL = 4


def run_stage(name: str, options: argparse.Namespace, folder: Path) -> list[dict[str, Any]]:
    """Its workers claim cases by making files in `folder`, so one that crashes is replaced and loses only its case."""
    stage, start = STAGES[name], time.monotonic()
    deadline = start + stage.seconds * (_SLOWER_IN_REHEARSAL if options.rehearse else 1)
    folder.mkdir()
    command = [sys.executable, "-m", "benchmarks.gpu.worker", name, str(folder), json.dumps(vars(options), default=str)]
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    if stage.cores or options.rehearse:
        environment["OMP_NUM_THREADS"] = "1"
    if options.rehearse:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": str(int(name in ("sweep", "tests")))}

    def keep_a_worker(index: int) -> None:
        claimed = -1
        with open(folder / f"{index}.log", "a") as log:
            while claimed < (claimed := len(list(folder.glob("*.claimed")))) and time.monotonic() < deadline:
                worker = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0)
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(deadline - time.monotonic())
                with suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
                if worker.wait() == 0:
                    return

    workers = max(int(stage.cores * len(os.sched_getaffinity(0))), 1)
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(keep_a_worker, range(workers)))
    return [{"stage": name} | line for line in collected(folder)]


def collected(folder: Path) -> list[dict[str, Any]]:
    output = "".join(log.read_text(errors="replace")[-1500:] for log in sorted(folder.glob("*.log")))
    if not (folder / "cases.json").exists():
        return [{"case": "start", "status": "failed", "error": output}]
    lines = []
    for index, case in enumerate(json.loads((folder / "cases.json").read_text())):
        if (folder / f"{index}.json").exists():
            lines.append({"case": case} | json.loads((folder / f"{index}.json").read_text()))
        elif (folder / f"{index}.claimed").exists():
            lines.append({"case": case, "status": "failed", "error": f"{output}\nIts process ended first."})
        else:
            lines.append({"case": case, "status": "not reached"})
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "stages", nargs="*", default=[name for name in STAGES if name != "sweep"], help=", ".join(STAGES)
    )
    parser.add_argument("--only", default="", help="a regular expression that a case's name must contain")
    parser.add_argument("--report", type=Path, default=ROOT / "dist" / "gpu.jsonl")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--recorded", type=os.path.abspath, help="queries and keys from `benchmarks.dash_work --save`")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"unknown stage {unknown.pop()!r}")

    options.report.parent.mkdir(parents=True, exist_ok=True)
    statuses, start = Counter[str](), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, open(options.report, "w") as report, ThreadPoolExecutor() as pool:
        for phase in PHASES:
            names = [name for name in phase if name in options.stages]
            for lines in pool.map(lambda name: run_stage(name, options, Path(folder, name)), names):
                for line in lines:
                    statuses[line["status"]] += 1
                    print(json.dumps(line), file=report, flush=True)
                    detail = json.dumps(line["figures"]) if "figures" in line else line.get("error", "").strip()
                    print(f"{line['stage']}, {line['case']}: {line['status']} {detail.rpartition(chr(10))[2]:.300}")
            if names:
                print(f"{time.monotonic() - start:.0f} s so far", flush=True)
    print(", ".join(f"{count} {status}" for status, count in statuses.items()), f"in {options.report}")
    sys.exit(not statuses or not statuses.keys() <= {"passed", "skipped"})


if __name__ == "__main__":
    main()
