"""An analyzer's dataclass fields as its settings, checked against their annotations."""

import ast
import inspect
import json
import re
import sys
import textwrap
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from functools import cache, wraps
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import BeforeValidator, ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from interp.analyzers.base.registry import name_of
from interp.errors import InterpError, first_line, suggest

Kind = TypeVar("Kind")
RECORDED = {"setting": False}
"""The `metadata` of a field that is no setting, such as what an artifact was fitted to."""

_USUAL_MEANINGS = {
    "seed": "Of everything that is drawn at random.",
    "drop_bad": "Leave out, and list, prompts that cannot be used, instead of refusing them all.",
    "check_model": "Refuse what was fitted or found on another model.",
    "sae_id": "Which SAE of a release.",
    "max_new_tokens": "The most tokens that are generated for a prompt.",
    "temperature": "Of sampling; 0 is greedy.",
    "top_k": "Sample only from so many likeliest tokens.",
    "top_p": "Sample only from the likeliest tokens that hold this much probability.",
    "steps": "Of training.",
    "learning_rate": "Of the optimiser.",
    "batch_size": "Examples in a training step.",
    "checkpoint": "Where finished work is kept, so that the same call resumes.",
    "corpus_tokens": "Stop reading the corpus after this many tokens.",
    "permutations": "How many shuffles make the control.",
    "folds": "Of cross-validation, by group.",
    "think_tags": "What a reply writes before and after its reasoning. By default, what the chat template does.",
    "answer_marker": "A regular expression for where a reply's answer starts.",
    "answer_from": "Or a function from a reply to the character at which it starts.",
}


def defaults(analyzer: Any) -> dict[str, Any]:
    """Each setting of an analyzer or its class, with its default or `MISSING`."""
    return {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in (fields(analyzer) if is_dataclass(analyzer) else ())
        if field.init and field.metadata != RECORDED
    }


def meanings(kind: type) -> dict[str, str]:
    """What each setting of a class means: the string under its field, or else what that name means everywhere."""
    found = dict(_USUAL_MEANINGS)
    for owner in reversed(kind.__mro__):
        try:
            body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body  # type: ignore[attr-defined]
        except (OSError, TypeError):  # a built-in class, or one that was typed at a prompt
            continue
        for field, after in pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(text := getattr(after, "value", None), ast.Constant):
                found |= (
                    {ast.unparse(field.target): " ".join(str(text.value).split())}
                    if isinstance(after, ast.Expr)
                    else {}
                )
    return {key: found.get(key, "") for key in defaults(kind)}


def checked(kind: type[Kind]) -> type[Kind]:
    """`@checked`, above `@dataclass`, holds settings to their annotations however the analyzer is made.

    Without it they are checked only by `trace`, `fit` and the command line, and not before a direct `run`.
    """
    plain = kind.__init__

    @wraps(plain)
    def init(self: Any, **settings: Any) -> None:
        plain(self, **_all_checked(kind, name_of(kind), settings, typed=False))

    kind.__init__ = init  # type: ignore[method-assign]
    return kind


def configure(analyzer: Any, name: str, settings: Mapping[str, Any], typed: bool = False) -> Any:
    """An analyzer from its class, or a copy of one, with these settings. `typed` ones are command-line text."""
    kind, known = analyzer if isinstance(analyzer, type) else type(analyzer), defaults(analyzer)
    values = _all_checked(kind, name, settings, typed)
    if not isinstance(analyzer, type):
        held = {key: _checked(kind, name, key, getattr(analyzer, key), False) for key in known if key not in values}
        unchanged = all(value is getattr(analyzer, key) for key, value in held.items())
        return analyzer if unchanged and not values else replace(analyzer, **held, **values)
    if missing := [key for key, default in known.items() if default is MISSING and key not in values]:
        raise InterpError(f"{name} needs the setting {missing[0]!r}.")
    return analyzer(**values)


def _all_checked(kind: type, name: str, settings: Mapping[str, Any], typed: bool) -> dict[str, Any]:
    known = defaults(kind)
    for key in (key for key in settings if key not in known):
        raise InterpError(
            f"{name} has no setting {key!r}.{suggest(key, known)} Its settings: {', '.join(known) or 'none'}."
        )
    return {key: _checked(kind, name, key, value, typed) for key, value in settings.items()}


def _checked(kind: type, name: str, key: str, value: Any, typed: bool) -> Any:
    if (adapter := _adapter(kind, key)) is None:
        return readings(value)[0] if typed else value
    problems = []
    for reading in readings(value, several="," in value and not _takes_anything(adapter)) if typed else [value]:
        try:
            return adapter.validate_python(reading)
        except ValidationError as error:
            problems.append(error.errors()[0]["msg"])
        except (TypeError, AttributeError) as error:  # from a validator that expects another reading
            problems.append(first_line(error))
    raise InterpError(f"{name}.{key} cannot be {value!r:.80}. {problems[0]}.")


def _takes_anything(adapter: TypeAdapter[Any]) -> bool:
    try:
        adapter.validate_python(object())
    except Exception:  # a plug-in's validator may fail in any way
        return False
    return True


def takes_a_path(analyzer: Any, key: str) -> bool:
    """Whether the setting's annotation allows one, as `Path` and `Any` do, and `str` does not."""
    try:
        _checked(type(analyzer), "", key, Path(), typed=False)
    except InterpError:
        return False
    return True


def readings(text: str, several: bool = False) -> list[Any]:
    """What text after `--set key=` may mean, likeliest first: JSON, a word, or a list with commas.

    With `several`, commas make a list before they make a word.
    """
    items = [item.strip() for item in text.split(",")]
    readings: list[Any] = [items, text] if several and len(items) > 1 else [text, items]
    numbered = [int(item) if re.fullmatch(r"-?[0-9]+", item) else item for item in items]
    if len(items) > 1 and numbered != items and (several or all(isinstance(item, int) for item in numbered)):
        readings.insert(0, numbered)
    try:
        return [json.loads(text.lower() if text.lower() in ("true", "false") else text), *readings]
    except ValueError:
        return [*readings, None] if text.lower() == "none" else readings


@cache
def _adapter(kind: type, key: str) -> TypeAdapter[Any] | None:
    """None when the annotation cannot be evaluated, as with names imported only for type checking."""
    try:
        hint = get_type_hints(kind, vars(sys.modules[kind.__module__]), include_extras=True)[key]
        wrapped: Any = Annotated[hint, None]
        return TypeAdapter(wrapped, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
    except (NameError, KeyError, PydanticUserError):
        return None


def _apart(given: Any) -> Any:
    return [name.strip() for name in given.split(",")] if isinstance(given, str) and "," in given else given


Names = Annotated[tuple[str, ...] | str, BeforeValidator(_apart)]
"""Sites or columns. A string with commas, as the command line gives it, is several."""


def listed(setting: Any) -> list[Any]:
    """Without repeats."""
    return list(dict.fromkeys(setting)) if isinstance(setting, list | tuple) else [setting]
