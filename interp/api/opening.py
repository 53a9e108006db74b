"""`interp.open`."""

import os

from interp.analyzers import Result
from interp.store import read_results


def open(path: str | os.PathLike[str]) -> Result | list[Result]:
    """`interp.open("circuit.json")` reads a saved result, or a list if the file holds several."""
    results = [Result.from_dict(saved) for saved in read_results(path)]
    return results[0] if len(results) == 1 else results
