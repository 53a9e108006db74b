"""What interp offers to programs, a line for each thing. `python -m tests.surface` records it in surface.txt.

A member of a class is public only if it is recorded. To add one, name it: `python -m tests.surface Model.layer`.
"""

import importlib
import inspect
import re
import sys
from dataclasses import MISSING
from pathlib import Path

import typer

from interp.analyzers.base.registry import _BUILT_IN, find_analyzer
from interp.analyzers.base.settings import defaults
from interp.cli.app import app
from interp.inputs.tasks import TASKS, find_task

RECORD = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[1]
MODULES = [
    "interp",
    *(f"interp.{name}" for name in ("engine", "inputs", "report", "stats", "analyzers")),
    *(f"interp.analyzers.{name}" for name in ("conformance", "counterfactual", "fitting")),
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
    "FeatureActivations",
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


def own_names(kind):
    attributes = re.findall(r"\bself\.(\w+)(?=[\w., ]*(?::[^=\n]+)? = )", inspect.getsource(kind))
    return {*vars(kind), *inspect.get_annotations(kind), *attributes}


def members(name, kind, exported):
    """All but those of a public base class, which are listed there."""
    bases = [base for base in kind.__mro__[1:] if base in exported]
    own = [one for one in kind.__mro__ if is_ours(one) and not any(issubclass(base, one) for base in bases)]
    keys = set().union(*map(own_names, own)) - {key for base in bases for key in (*dir(base), *own_names(base))}
    for key in sorted(key for key in keys if not key.startswith("_")):
        found = getattr(kind, key, None)
        yield (
            f"{kind.__name__}.{key}",
            f"{name}.{key}{signature(found) if inspect.isroutine(found) and callable(found) else ''}",
        )


def returned_classes():
    """Programs use their members, but need not import them. So where they are defined is no part of the surface."""
    analyzers = [*map(find_analyzer, _BUILT_IN)]
    kinds = {getattr(one, name) for one in analyzers for name in ("result_type", "artifact_type") if hasattr(one, name)}
    ours = [module for name, module in sys.modules.items() if name.startswith(("interp.", "interp_kernels"))]
    kinds |= {vars(module)[name] for module in ours for name in RETURNED if is_ours(vars(module).get(name))}
    return sorted(filter(inspect.isclass, kinds), key=lambda kind: kind.__name__)


def surface():
    """Each line, with `Class.member` if it is a member of a class."""
    seen = {id(find_analyzer(name)) for name in _BUILT_IN}
    modules = [*map(importlib.import_module, MODULES)]
    named = {f"{module.__name__}.{key}": getattr(module, key) for module in modules for key in module.__all__}
    named |= {f"returned {kind.__name__}": kind for kind in returned_classes()}
    exported = [found for found in named.values() if inspect.isclass(found)]
    for name, found in named.items():
        if id(found) in seen and name.startswith("returned"):
            continue
        if id(found) in seen or not is_ours(found):
            yield None, name
        elif not inspect.isclass(found):
            yield None, name + (signature(found) if callable(found) else "")
        else:
            made_by_users = "__init__" in vars(found) and not hasattr(found, "findings")
            yield None, name + (signature(found) if made_by_users and found.__name__ not in RETURNED else "")
            yield from members(name, found, exported)
        seen.add(id(found))
    for kind, names, find in (("analyzer", _BUILT_IN, find_analyzer), ("task", TASKS, find_task)):
        for name in names:
            for key, default in defaults(find(name)).items():
                yield None, f"{kind} {name}: {key}{'' if default is MISSING else f'={shown(default)}'}"
    for verb, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield None, f"interp {verb} {' '.join([*parameter.opts, *parameter.secondary_opts])}"


if __name__ == "__main__":
    recorded = {line.partition("(")[0] for line in RECORD.read_text(encoding="utf-8").splitlines()}
    lines = [
        line for member, line in surface() if member in (None, *sys.argv[1:]) or line.partition("(")[0] in recorded
    ]
    RECORD.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
