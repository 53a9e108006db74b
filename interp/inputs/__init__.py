"""Users' files as checked records. The prompts of files and of the built-in tasks are read here too, for the API."""

from interp.inputs.labels import (
    PARTS,
    Part,
    read_groups,
    read_label,
    read_name,
    read_names,
    read_split,
    read_splits,
    require_columns,
    text_identity,
)
from interp.inputs.records import read_records
from interp.inputs.rows import (
    ANSWER_COLUMNS,
    LABEL_COLUMN,
    PROMPT_COLUMNS,
    SPLIT_COLUMNS,
    USUAL_NAMES,
    Columns,
    NoColumnError,
    Row,
)

__all__ = ["read_groups", "read_splits"]
