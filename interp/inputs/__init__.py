"""Users' files and the built-in tasks as checked records and prompts."""

from interp.inputs.prompt_files import names_a_file, read_prompts
from interp.inputs.tables import Row, read_rows
from interp.inputs.tasks import TASKS, Task, find_task

__all__ = ["TASKS", "Row", "Task", "find_task", "names_a_file", "read_prompts", "read_rows"]
