"""A column of labels as the two classes that a probe tells apart."""

import re
from collections import Counter
from collections.abc import Sequence

from interp.errors import InterpError, suggest
from interp.inputs import Row, read_label

Label = str | int
_MISSING = re.compile(r"(?i:n/?a|n\.a\.|<na>|nan|null|nil|unknown|missing|unlabell?ed)|None|\\N|\?+|-+|\.")
"""How tables spell a missing value. In lower case, `none` is a usual name of a class."""


def column_labels(rows: Sequence[Row], chosen: tuple[Label, ...] | Label | None) -> list[bool]:
    if missing := [row for row in rows if "label" not in row.values]:
        if len(missing) == len(rows):
            raise InterpError(
                f"The data have no column 'label', only {', '.join([*rows[0].values, *rows[0].others])}. Name it "
                "(--column label=NAME, or columns={'label': NAME}), or give a function as the setting `label`."
            )
        raise InterpError(
            f"{missing[0].where}: the label is missing, as it is in {len(missing):,} of {len(rows):,} rows. "
            "Fill them in, or remove those rows."
        )
    labels = [read_label(row.values["label"], row.where) for row in rows]
    classes = Counter(labels)
    listed = ", ".join(f"{name!r} ({count:,})" for name, count in classes.most_common(8))
    listed += ", ..." if len(classes) > 8 else ""
    if chosen is None and len(classes) > 1 and not classes.keys() <= {0, 1}:
        odd = next(row for row, label in zip(rows, labels, strict=True) if label not in (0, 1))
        raise InterpError(
            f"{odd.where}: the label {odd.values['label']!r} is not true or false. The classes are {listed}. "
            "Say which to detect, as in positive=NAME."
        )
    given = [1] if chosen is None else chosen if isinstance(chosen, tuple) else [chosen]
    positive = [read_label(name, "`positive`") for name in given]
    if len(classes) == 1 or classes.keys() <= set(positive):
        raise InterpError(f"There is one class only, and a probe needs two to tell apart. The labels: {listed}.")
    for name in positive:
        if name not in classes:
            raise InterpError(f"No label is {name!r}.{suggest(str(name), map(str, classes))} They are {listed}.")
    folded = {str(name).casefold() for name in positive}
    for name in (name for name in classes if name not in positive):
        where = rows[labels.index(name)].where
        if str(name).casefold() in folded:
            raise InterpError(f"{where}: the label {name!r} differs from a positive one only in case. Spell it alike.")
        if _MISSING.fullmatch(str(name)) and not (name == "-" and "+" in classes):
            raise InterpError(
                f"{where}: the label {name!r} marks a missing value, in {classes[name]:,} of {len(rows):,} rows, and "
                "would be trained on as negative. Fill them in or remove them; if it is a class, rename it."
            )
    return [label in positive for label in labels]
