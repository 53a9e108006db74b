"""Which analyzer or artifact each `--with` names, and which of them each `--set` is for."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import interp
from interp.errors import InterpError, suggest


def chosen_with(given: list[str], typed: dict[str, str], check: Callable[[Any, str], object]) -> list[tuple[str, Any]]:
    """What each `--with` names, as its analyzer's name and the analyzer or fitted artifact with its `--set` settings.

    `check(found, name)` refuses a class or an artifact that the command cannot use. A bare KEY goes to all that have
    it; NAME.KEY to those of that analyzer, or to the one in the folder NAME. The more exact one wins.
    """
    from interp.analyzers.base.settings import configure, defaults

    found = {choice: _named_or_saved(choice) for choice in given}
    for name, kind in found.values():
        check(kind, name)
    owners: dict[str, list[str]] = {}
    for choice, (name, _) in found.items():
        for prefix in {name, choice, Path(choice).name}:
            owners.setdefault(prefix, []).append(choice)
    names = {name for name, _ in found.values()}
    settings: dict[str, dict[str, str]] = {choice: {} for choice in found}
    for key in sorted(typed, key=lambda key: ("." in key, key.rpartition(".")[0] not in names)):
        prefix, _, setting = key.rpartition(".")
        setting = setting.replace("-", "_")
        if not found or (prefix and prefix not in owners):
            raise InterpError(
                f"--set {key} is for {repr(prefix) if prefix else 'an analyzer'}, which is not being run."
                f"{suggest(prefix, owners)} Add --with {prefix or 'NAME'}."
            )
        having = owners.get(prefix) or [choice for choice, (_, kind) in found.items() if setting in defaults(kind)]
        for choice in having or given[:1]:  # if none has it, the first reports the unknown setting
            settings[choice][setting] = typed[key]
    return [(name, configure(kind, name, settings[choice], typed=True)) for choice, (name, kind) in found.items()]


def _named_or_saved(choice: str) -> tuple[str, Any]:
    from interp.analyzers.base.registry import analyzer_names, find_analyzer
    from interp.store.artifacts import is_artifact

    if "/" not in choice and os.sep not in choice:
        if is_artifact(choice) and choice not in analyzer_names():
            raise InterpError(f"There is no analyzer {choice!r}. For the folder of that name, write --with ./{choice}.")
        return choice, find_analyzer(choice)
    if not isinstance(opened := interp.open(choice), interp.Artifact):
        kind = "a store of activations" if isinstance(opened, interp.Store) else "a saved result"
        raise InterpError(f"{choice} is {kind}. --with takes a name from `interp list`, or a folder from `interp fit`.")
    return opened.analyzer, opened
