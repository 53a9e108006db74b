"""The results file: `{"format": 1, "results": [...]}`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from interp.errors import InterpError

RESULTS_FORMAT = 1
FIT_SUMMARY = "interp fit summary"
"""The `kind` of what `interp fit --json` writes."""
_REQUIRED = {"analyzer": str, "settings": dict, "model": dict}


def results_json(results: Sequence[dict[str, Any]]) -> str:
    return json.dumps({"format": RESULTS_FORMAT, "results": list(results)}, allow_nan=False) + "\n"


def read_results(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    try:
        document = json.loads(Path(path).expanduser().read_bytes())  # from bytes, json detects BOMs and UTF-16
    except OSError as error:
        raise InterpError(f"Cannot open {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InterpError(f"{path} is not a saved result: it is not JSON, or is cut short ({error}).") from None
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise InterpError(f"{path} is not a saved result: it has no 'format' number.")
    if document.get("kind") == FIT_SUMMARY:
        raise InterpError(f"{path} only summarises a fit. Open the folder that `interp fit --out` wrote.")
    if document["format"] != RESULTS_FORMAT:
        raise InterpError(
            f"{path} has format {document['format']}, and this version of interp reads format {RESULTS_FORMAT}. "
            "Upgrade interp."
        )
    results = document.get("results")
    if not isinstance(results, list) or not results or not all(map(_is_result, results)):
        raise InterpError(f"{path} is damaged: 'results' must list results, each with {', '.join(_REQUIRED)}.")
    return results


def _is_result(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), kind) for key, kind in _REQUIRED.items())
