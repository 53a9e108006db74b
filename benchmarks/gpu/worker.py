"""One process of a stage, which runs the cases that no other has claimed.

A stage is a module with `cases(machine)`: functions by name, each of which returns its figures or raises.
"""

import gc
import importlib
import json
import os
import re
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Cases = dict[str, Callable[[], Any]]
_OPTIONAL = ("transformer_lens", "nnsight", "sae_lens")


@dataclass(frozen=True)
class Machine:
    rehearsal: bool
    recorded: str | None
    """A file of a real model's queries and keys."""

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"


class TooSlow(BaseException):
    """Not an `Exception`, which the code under test might catch."""


def outcome(case: Callable[[], Any], limit: int) -> dict[str, Any]:
    def ring(*_: Any) -> None:
        raise TooSlow(f"It was stopped after {limit} s.")

    start = time.perf_counter()
    signal.signal(signal.SIGALRM, ring)
    signal.alarm(limit)
    try:
        found = {"status": "passed", "figures": case()}
    except TooSlow:
        found = {"status": "too slow", "error": traceback.format_exc(-12)}
    except Exception as error:
        lacking = getattr(error, "name", None) or getattr(error.__cause__, "name", None) or ""
        if isinstance(lacking, str) and lacking.partition(".")[0] in _OPTIONAL:
            found = {"status": "skipped", "error": f"It needs {lacking}."}
        else:
            found = {"status": "failed", "error": traceback.format_exc(-12)[-6000:]}
    signal.alarm(0)
    return found | {"seconds": round(time.perf_counter() - start, 2)}


def main() -> None:
    name, folder, options = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    machine = Machine(options["rehearse"], options["recorded"])
    if machine.rehearsal:
        sys.modules.update(dict.fromkeys(_OPTIONAL))  # type: ignore[arg-type]
    elif not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device. `--rehearse` runs the stages on the CPU.")
    warnings.simplefilter("ignore")
    stage = importlib.import_module(f"benchmarks.gpu.{name}")
    cases = {case: run for case, run in stage.cases(machine).items() if re.search(options["only"], f"{name}, {case}")}
    (listing := folder / f"{os.getpid()}.cases").write_text(json.dumps(list(cases)))
    listing.replace(folder / "cases.json")
    if cases and hasattr(stage, "prepare"):
        stage.prepare(machine, list(cases))
    gc.freeze()  # or each collection would scan the libraries
    for index, case in enumerate(cases.values()):
        try:
            (folder / f"{index}.claimed").touch(exist_ok=False)
        except FileExistsError:
            continue
        found = outcome(case, 0 if machine.rehearsal else getattr(case, "limit", 0))
        (folder / f"{index}.json").write_text(json.dumps(found, default=str))
        if not machine.rehearsal:
            gc.collect()
            torch.cuda.synchronize()  # raises if the case has broken the device's context, and a new process takes over
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
