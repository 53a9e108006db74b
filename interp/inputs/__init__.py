"""Users' files and the built-in tasks as checked records and prompts."""

from interp.inputs.labels import read_label
from interp.inputs.prompt_files import names_a_file, read_prompts
from interp.inputs.records import read_records
from interp.inputs.rows import USUAL_NAMES, Columns, Row
from interp.inputs.tasks import TASKS, Task, find_task

__all__ = [
    "TASKS",
    "USUAL_NAMES",
    "Columns",
    "Row",
    "Task",
    "find_task",
    "names_a_file",
    "read_label",
    "read_prompts",
    "read_records",
]
