"""Writes the manual's generated pages from the docstrings: `python -m tests.reference`."""

import importlib
import inspect
import re

from interp.analyzers.base.registry import _BUILT_IN, find_analyzer
from interp.cli.listing import setting_rows, summary, verbs
from interp.inputs.tasks import TASKS
from interp.questions import QUESTIONS
from interp.report.terms import TERMS
from tests.surface import MODULES, RECORD, ROOT, is_ours, returned_classes, signature

NOTICE = "<!-- Written by `python -m tests.reference`. Edit the docstrings, not this page. -->"
GUIDES = {
    "acc": "acc",
    "alignment": "alignment joint-alignment hierarchy carry",
    "circuit-families": "circuit-families",
    "dash-attention": "dash-attention",
    "dc-sae": "dc-sae dc-sae-steering",
    "diff": "diff",
    "edges": "eap faithfulness",
    "graph": "graph",
    "heads-and-neurons": "heads neurons",
    "interop": "sae-features",
    "lens-and-attribution": "lens attribution patchscopes tuned-lens jacobian-lens",
    "patching": "activation-patching attribution-patching path-patching attention-knockout",
    "probes": "probe outcome",
    "probes-related": "first-token attention-profile probe-transfer",
    "recall": "localisation",
    "resampling": "commitment",
    "scrubbing": "scrubbing",
    "second-opinion": "second-opinion",
    "shadow-casting": "shadow cast",
    "signals": "signals signal-edits",
    "steering": "generate",
    "steering-contrast": "contrast",
    "steering-dial": "dial",
    "steering-gss": "gss memorisation",
}
GUIDE_OF = {name: f"{page}.md" for page, names in GUIDES.items() for name in names.split()}
BASIC_TERMS = {
    "ablation": "replacing an activation with zero or a mean, or removing a direction from it",
    "analyzer": "a method with its settings, which traces prompts or is fitted on data",
    "answer, contrast": "the continuation that is expected, and the one that it is compared with",
    "artifact": "what a fit gives: tensors that know their model, such as a probe or a steer",
    "attention sink": "a token, usually the first, with outlying activations on which idle heads rest",
    "clean, corrupt": "a prompt, and its counterpart in which the answer no longer follows",
    "control": "the same measurement where there should be nothing to find, such as random heads or shuffled labels",
    "denoising, noising": "patching clean activations into the corrupt run, and the reverse",
    "edit": "a change to a site that lasts for a `with model.edit(...)` block",
    "nat": "the unit of a natural logarithm of probability",
    "residual stream": "the vector for each token that every layer reads from and adds to",
    "result": "what a trace gives: findings, with the settings, model and prompts that they came from",
    "seed": "of random draws. In ACC++'s saved circuits, also a component that writes the answer directly",
    "site": "a place in the model, such as `resid_post.6`, the head `z.9.1` or the neuron `mlp_post.9.100`",
    "span": "a named part of a prompt, such as its subject",
    "store": "activations of a corpus, kept on disk",
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(escaped(cell) for cell in line)} |" for line in lines)


def escaped(text):
    return re.sub(r"`[^`]*`|[<\[|]", lambda found: found[0] if found[0][1:] else f"&#{ord(found[0])};", text)


def page(title, *parts):
    return "\n\n".join([f"# {title}", NOTICE, *filter(None, parts)]) + "\n"


def questions():
    parts = ["The common ones come first. Run one with `interp trace --with NAME`, or `interp fit NAME`."]
    for question, names in QUESTIONS.items():
        rows = [
            f"| [`{name}`]({GUIDE_OF[name]}) | {', '.join(verbs(kind))} | {escaped(summary(kind))} "
            f"[Settings](reference/analyzers.md#{name}) |"
            for name, kind in zip(names, map(find_analyzer, names), strict=True)
        ]
        parts += [f"## {question}", "\n".join([table(["analyzer", "verb", "what it finds"], []), *rows])]
    return page("Which analyzer?", *parts)


def settings(kind, header="setting"):
    rows = [
        [f"`{row['setting']}`", f"`{row['default']!r}`".replace("'", ""), row["meaning"]] for row in setting_rows(kind)
    ]
    return table([header, "default", "meaning"], rows)


def analyzers():
    parts = ["Give a setting as a keyword in Python, or as `--set KEY=VALUE`. `interp list NAME` prints the same."]
    for name in (name for names in QUESTIONS.values() for name in names):
        kind = find_analyzer(name)
        parts += [f"## {name}", f"{escaped(summary(kind))} [Guide](../{GUIDE_OF[name]}).", settings(kind)]
        parts += [settings(kind.artifact_type, "once fitted")] if hasattr(kind, "artifact_type") else []
    for name, task in TASKS.items():
        parts += [f"## The task {name}", escaped(summary(task)), settings(task)]
    return page("Analyzers and their settings", *parts)


def python():
    recorded = {line.partition("(")[0].rpartition(" ")[2] for line in RECORD.read_text(encoding="utf-8").splitlines()}
    seen, parts = {id(find_analyzer(name)) for name in _BUILT_IN}, []
    groups = {
        name: [(key, getattr(importlib.import_module(name), key)) for key in importlib.import_module(name).__all__]
        for name in MODULES
    }
    groups["What interp returns"] = [(kind.__name__, kind) for kind in returned_classes()]
    for title, named in groups.items():
        entries = []
        for key, found in named:
            if id(found) not in seen and is_ours(found) and callable(found):
                seen.add(id(found))
                entries += entry(f"{title}.{key}" if title in MODULES else key, found, recorded)
        parts += [f"## {title}", *entries] if entries else []
    return page("Python", *parts)


def entry(name, found, recorded):
    called = signature(found) if inspect.isfunction(found) else ""
    parts = [
        f"### `{name.rpartition('.')[2]}`",
        f"`{name}{called}`" * bool(called),
        escaped(inspect.getdoc(found) or ""),
    ]
    for key in sorted(key.removeprefix(f"{name}.") for key in recorded if key.startswith(f"{name}.")):
        member = inspect.getattr_static(found, key, None)
        function = getattr(member, "fget", None) or getattr(member, "func", None) or getattr(found, key, None)
        if inspect.isroutine(function):
            arguments = signature(function) if function == getattr(found, key) else ""
            parts.append(f"- `{key}{arguments}` {escaped(' '.join((inspect.getdoc(function) or '').split()))}".rstrip())
    return parts


def glossary():
    terms = BASIC_TERMS | {term.name: term.meaning for term in TERMS}
    return page("Glossary", table(["term", "meaning"], sorted(terms.items(), key=lambda item: item[0].lower())))


PAGES = {
    "questions.md": questions,
    "glossary.md": glossary,
    "reference/analyzers.md": analyzers,
    "reference/python.md": python,
}

if __name__ == "__main__":
    for name, written in PAGES.items():
        (path := ROOT / "docs" / name).parent.mkdir(exist_ok=True)
        path.write_text(written(), encoding="utf-8")
