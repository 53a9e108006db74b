"""Users' files and the built-in tasks as checked records and prompts."""

from interp.inputs.labels import PARTS, Part, read_groups, read_label, read_name, read_split, read_splits
from interp.inputs.prompt_files import names_a_file, read_prompts
from interp.inputs.records import read_records
from interp.inputs.rows import LABEL_COLUMN, SPLIT_COLUMNS, USUAL_NAMES, Columns, Row
from interp.inputs.tasks import TASKS, Task, find_task

__all__ = [
    "LABEL_COLUMN",
    "PARTS",
    "SPLIT_COLUMNS",
    "TASKS",
    "USUAL_NAMES",
    "Columns",
    "Part",
    "Row",
    "Task",
    "find_task",
    "names_a_file",
    "read_groups",
    "read_label",
    "read_name",
    "read_prompts",
    "read_records",
    "read_split",
    "read_splits",
]
