"""Reading a million CSV rows, against Python's `csv` module alone.

python -m benchmarks.reading
"""

import csv
import tempfile
from collections import deque
from pathlib import Path

from benchmarks.timing import compare
from interp.inputs import LABEL_COLUMN, SPLIT_COLUMNS, USUAL_NAMES, read_records

ROWS = 1_000_000


def ours(path: Path) -> None:
    deque(read_records(path, {"text": USUAL_NAMES["text"], **LABEL_COLUMN, **SPLIT_COLUMNS}), maxlen=0)


def plain(path: Path) -> None:
    with path.open(newline="", encoding="utf-8") as file:
        deque(csv.reader(file), maxlen=0)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        with path.open("w", newline="", encoding="utf-8") as file:
            rows = ((f"Sentence {i}, about a cat that sat on a mat", i % 2, i // 4, "made up") for i in range(ROWS))
            csv.writer(file).writerow(("text", "label", "group", "source"))
            csv.writer(file).writerows(rows)
        print(f"{ROWS:,} rows:", compare(lambda: ours(path), lambda: plain(path), pairs=3))


if __name__ == "__main__":
    main()
