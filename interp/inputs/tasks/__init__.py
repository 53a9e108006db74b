"""The built-in tasks: seeded generators of clean and corrupt prompts that fit a model's tokenizer."""

from interp.errors import InterpError, suggest
from interp.inputs.tasks.facts import Facts
from interp.inputs.tasks.greater_than import GreaterThan
from interp.inputs.tasks.induction import Induction
from interp.inputs.tasks.ioi import IOI
from interp.inputs.tasks.languages import IOILanguages
from interp.inputs.tasks.pronouns import Pronouns
from interp.inputs.tasks.task import Task

__all__ = ["TASKS", "Task", "find_task"]

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Facts, GreaterThan, Induction, IOI, IOILanguages, Pronouns)
}


def find_task(name: str) -> type[Task]:
    if not isinstance(name, str) or name not in TASKS:
        raise InterpError(f"There is no task {name!r:.80}.{suggest(str(name), TASKS)} Tasks: {', '.join(TASKS)}.")
    return TASKS[name]
