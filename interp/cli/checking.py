"""`interp check`."""

from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

import typer

from interp.cli import options
from interp.cli.output import show
from interp.report import Block, Heading, Note, Table, number

if TYPE_CHECKING:
    from interp import Model


def check(
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    model: options.ModelName = options.DEFAULT_MODEL,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bos: options.Bos = None,
    revision: options.Revision = None,
    settings: options.Settings = None,
) -> None:
    """List a model's sites, and whether each decomposition adds up. Exits with 1 if one does not."""
    loading = options.model_settings("check", settings)
    handle = options.load_model(name or model, loading, device=device, dtype=dtype, bos=bos, revision=revision)
    checks, record = handle.check(), handle.describe()
    detail = ", ".join(str(record[key]) for key in ("family", "revision", "dtype", "device") if record[key])
    blocks: list[Block] = [Heading(handle.name, detail), *_sites(handle)]
    if checks:
        rows = [
            [c.claim, "passed" if c.passed else "FAILED", number(c.error, ".1e"), number(c.tolerance, ".1e"), c.detail]
            for c in checks
        ]
        blocks.append(Table(["claim", "result", "error", "allowed", "largest at"], rows, "Self-checks"))
    if caution := handle.precision_caution:
        blocks.append(Note(caution, caution=True))
    show(blocks)
    if not all(result.passed for result in checks):
        raise typer.Exit(1)


def _sites(model: "Model") -> list[Block]:
    blocks: list[Block] = []
    if model.anatomy.known_family is not None:
        heads = f"{model.n_heads} heads of width {model.d_head} ({model.n_kv_heads} for keys and values)"
        blocks.append(Note(f"{model.n_layers} layers, {heads}, residual width {model.d_model}."))
    kinds = dict.fromkeys(site.kind + ("" if site.layer is None else ".L") for site in model.anatomy.all_sites())
    layers = f", with L from 0 to {model.n_layers - 1}" if model.n_layers else ""
    blocks.append(Note(f"Sites{layers}: {', '.join([*kinds, 'any module path'])}."))
    by_reason = defaultdict(list)
    for kind, reason in model.anatomy.refused.items():
        by_reason[reason].append(kind)
    return [*blocks, *(Note(f"No {', '.join(kinds)}: {reason}.") for reason, kinds in by_reason.items())]
