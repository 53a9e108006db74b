"""`interp check`."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from interp.cli import options
from interp.cli.output import show
from interp.errors import InterpWarning
from interp.report import Block, Heading, Note, Table, number, printable

if TYPE_CHECKING:
    from interp import Model
    from interp.api.capabilities import Capability


def check(
    names: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help="The same as --model.")] = None,
    families: Annotated[
        bool,
        typer.Option(
            "--families",
            help="A Markdown table of what works on each type: on the MODELs given, or else on tiny random ones.",
        ),
    ] = False,
    model: options.ModelName = options.DEFAULT_MODEL,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bos: options.Bos = None,
    revision: options.Revision = None,
    settings: options.Settings = None,
) -> None:
    """List a model's sites and self-checks, and what works on it. Exits with 1 on a failure."""
    loading = options.model_settings("check", settings)
    given = names or ([] if families and model == options.DEFAULT_MODEL else [model])
    handles = (
        options.load_model(name, loading, device=device, dtype=dtype, bos=bos, revision=revision) for name in given
    )
    if not (_tabulate(handles) if families else all([_report(handle) for handle in handles])):  # noqa: C419
        raise typer.Exit(1)


def _report(model: "Model") -> bool:
    from interp.api.capabilities import capabilities
    from interp.engine import preferring_float32

    checks, record, found = model.check(), model.describe(), capabilities(model)
    detail = ", ".join(str(record[key]) for key in ("family", "revision", "dtype", "device") if record[key])
    blocks: list[Block] = [Heading(model.name, detail), *_sites(model)]
    if checks:
        rows = [
            [c.claim, "passed" if c.passed else "FAILED", number(c.error, ".1e"), number(c.tolerance, ".1e"), c.detail]
            for c in checks
        ]
        blocks.append(Table(["claim", "result", "error", "allowed", "largest at"], rows, "Self-checks"))
    if found:
        rows = [[one.name, one.verdict, one.reason] for one in found]
        blocks.append(Table(["capability", "works", "because"], rows, "Tried on a short input"))
    with preferring_float32(), warnings.catch_warnings(action="ignore", category=InterpWarning):
        blocks += [Note(caution, caution=True) for caution in model.noise_cautions([])]
    show(blocks)
    return _sound(model, found)


def _tabulate(pretrained: Iterable["Model"]) -> bool:
    """One row for each set of verdicts, with the types that have it."""
    from interp.api.capabilities import capabilities
    from interp.engine import load, tiny_module
    from interp.engine.architecture.tiny_models import tiny_processor
    from interp.engine.inference.lookup import family_names
    from interp.progress import progress_bar

    rows: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    untried, columns, sound = family_names(), ["model types"], True

    def add(model: "Model", label: str) -> None:
        nonlocal sound
        found = capabilities(model)
        rows[tuple(one.verdict for one in found)].append(label)
        columns[1:] = [one.name for one in found]
        sound &= _sound(model, found)

    for model in pretrained:
        add(model, f"**{model.architecture.model_type}** ({printable(model.name).rpartition('/')[2]})")
        untried = [name for name in untried if name != model.architecture.model_type]
    with progress_bar(len(untried), "tiny models", " families") as bar:
        for name in untried:
            add(load(tiny_module(name), processor=tiny_processor(name)), name)
            bar.update()
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for verdicts in sorted(rows, key=lambda verdicts: (verdicts.count("no"), -verdicts.count("yes"))):
        print(f"| {' | '.join([', '.join(rows[verdicts]), *verdicts])} |")
    return sound


def _sound(model: "Model", found: list["Capability"]) -> bool:
    return all(check.passed for check in model.check()) and all(one.verdict != "WRONG" for one in found)


def _sites(model: "Model") -> list[Block]:
    from interp.engine.architecture.summary import block_rows, outline
    from interp.engine.sites import UNCOMMON

    architecture, blocks = model.architecture, list[Block]()
    if architecture.known_family is not None:
        title = "Inferred from one pass" if architecture.inferred else f"The record {architecture.family.name!r}"
        blocks += [
            Note(outline(architecture)),
            Table(["layers", "mixer", "MLP", "norms"], block_rows(architecture), title),
        ]
    kinds = dict.fromkeys(site.kind + ("" if site.layer is None else ".L") for site in architecture.all_sites())
    layers = f", with L from 0 to {model.n_layers - 1}" if model.n_layers else ""
    blocks.append(Note(f"Sites{layers}: {', '.join([*kinds, 'any module path'])}."))
    by_reason = defaultdict(list)
    for kind, reason in architecture.refused.items():
        if kind not in UNCOMMON or any(site.kind == kind for site in architecture.failed):
            by_reason[reason].append(kind)
    return [*blocks, *(Note(f"No {', '.join(kinds)}: {reason}.") for reason, kinds in by_reason.items())]
