"""The synthetic recall study: `python -m benchmarks.recall FOLDER` trains one model per pattern and analyses it.

Weights and results are kept in FOLDER, and a pattern found there is not trained again.
"""

import argparse
import json
import time
from dataclasses import asdict
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from interp.analyzers.recall import CollisionStudy, FactTable, TwoBlocks, train
from interp.analyzers.recall.collisions import PATTERNS

_CONVERGED = 0.97


def trained(table: FactTable, steps: int, folder: Path) -> TwoBlocks:
    network, path = TwoBlocks(table), folder / f"{table.pattern}-{steps}.safetensors"
    if not path.exists():
        start = time.process_time()
        record = asdict(train(network, table, steps, stop_at=_CONVERGED, bfloat16=True))
        record["seconds"] = time.process_time() - start
        save_file(network.state_dict(), path, {"training": json.dumps(record)})
    network.load_state_dict(load_file(path))
    with safe_open(path, "pt") as saved:
        record = json.loads(saved.metadata()["training"])
    curve = " ".join(f"{accuracy:.0%}" for accuracy in record["accuracies"])
    print(f"{table.pattern}: {record['steps']} steps in {record['seconds']:.0f} s of CPU; accuracy went {curve}")
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--patterns", nargs="+", choices=PATTERNS, default=PATTERNS)
    parser.add_argument("--steps", type=int, default=8000)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for pattern in given.patterns:
        table = FactTable(pattern)
        result = CollisionStudy().run(trained(table, given.steps, given.folder), table)
        for suffix in ("json", "html"):
            result.save(given.folder / f"{pattern}-{given.steps}.{suffix}")
        print(result)


if __name__ == "__main__":
    main()
