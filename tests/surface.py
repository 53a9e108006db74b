"""What interp offers to programs, a line for each thing. `python -m tests.surface` records it in surface.txt."""

import importlib
import inspect
import re
from dataclasses import MISSING
from pathlib import Path

import typer

from interp.analyzers.registry import _BUILT_IN, find_analyzer
from interp.analyzers.settings import defaults
from interp.cli.app import app
from interp.inputs.tasks import TASKS, find_task

RECORD = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[1]
MODULES = [
    "interp",
    *(f"interp.{name}" for name in ("engine", "inputs", "report", "stats", "analyzers", "analyzers.conformance")),
    *sorted({target.partition(":")[0] for target in _BUILT_IN.values()}),
    *(f"interp.interop.{name}" for name in ("nnsight", "saes", "saes.dual", "transformer_lens")),
    "interp_kernels",
]
RETURNED = [
    "Activations",
    "Answers",
    "AttachedSAE",
    "AttentionWeights",
    "Check",
    "Component",
    "Composition",
    "Decomposition",
    "Features",
    "Feed",
    "Fingerprint",
    "Generation",
    "HeadNorm",
    "MLPWeights",
    "Model",
    "Norm",
    "Prediction",
    "ProbeMonitor",
    "Projection",
    "Reading",
    "Reply",
    "Rotary",
    "Routing",
    "Row",
    "Softmax",
    "Tokenized",
    "TracedCircuit",
    "Unembedding",
    "Vocabulary",
    "Watch",
    "Weights",
]
"""Classes that interp makes, as it does results and artifacts. How they are constructed may change."""


def shown(default):
    return "..." if re.search("<|0x", text := repr(default)) else text


def signature(function):
    parts, kinds = [], set()
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and not kinds & {parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL}:
            parts.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={shown(parameter.default)}"
        parts.append(stars + parameter.name + default)
        kinds.add(parameter.kind)
    return f"({', '.join(part for part in parts if part not in ('self', 'cls'))})"


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("interp")


def members(name, kind):
    for key in dir(kind):
        owner = next((base for base in kind.__mro__ if key in vars(base)), None)
        found = getattr(kind, key, None)
        if not key.startswith("_") and owner is kind:
            if inspect.isroutine(found) and callable(found):
                yield key, f"{name}.{key}{signature(found)}"
            elif hasattr(found, "__get__"):
                yield key, f"{name}.{key}"


def surface():
    """Each line, with the member's name if it is a member of a class."""
    seen, analyzers = set(), {id(find_analyzer(name)) for name in _BUILT_IN}
    for module in map(importlib.import_module, MODULES):
        for key in module.__all__:
            name, found = f"{module.__name__}.{key}", getattr(module, key)
            if id(found) in seen or id(found) in analyzers or not is_ours(found):
                yield None, name
            elif not inspect.isclass(found):
                yield None, name + (signature(found) if callable(found) else "")
            else:
                made_by_users = "__init__" in vars(found) and not hasattr(found, "findings") and key not in RETURNED
                yield None, name + (signature(found) if made_by_users else "")
                for base in filter(is_ours, found.__mro__):
                    if id(base) not in seen:
                        yield from members(name, base)
                seen.update(map(id, found.__mro__))
            seen.add(id(found))
    for kind, names, find in (("analyzer", _BUILT_IN, find_analyzer), ("task", TASKS, find_task)):
        for name in names:
            for key, default in defaults(find(name)).items():
                yield None, f"{kind} {name}: {key}{'' if default is MISSING else f'={shown(default)}'}"
    for verb, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield None, f"interp {verb} {' '.join([*parameter.opts, *parameter.secondary_opts])}"


if __name__ == "__main__":
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    documented = set(re.findall(r"[.`](\w+)", "".join(page.read_text(encoding="utf-8") for page in pages)))
    lines = dict.fromkeys(line for member, line in surface() if member is None or member in documented)
    RECORD.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
