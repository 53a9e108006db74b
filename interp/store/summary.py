"""How a store shows itself. Every string in it stays text."""

from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from interp.errors import counted
from interp.store.manifest import Manifest

if TYPE_CHECKING:
    import pandas

ROWS_SHOWN = 5
_CELL = 'style="text-align:left;padding:2px 12px 2px 0;vertical-align:top"'


def size_text(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def as_text(path: Path, manifest: Manifest) -> str:
    return "\n".join([f"Store {_shown(path, 200)}", *(f"  {name:<6}{text}" for name, text in _facts(manifest))])


def as_html(path: Path, manifest: Manifest, first: "pandas.DataFrame") -> str:
    def table(rows: list[list[str]], header: list[str]) -> str:
        head = "".join(f"<th {_CELL}>{escape(cell)}</th>" for cell in header)
        body = "".join(f"<tr>{''.join(f'<td {_CELL}>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows)
        return f'<table style="margin:6px 0"><tr>{head}</tr>{body}</table>'

    first = first.iloc[:, :12].astype(object)
    rows = [[_shown(cell, 80) for cell in row] for row in first.where(first.notna(), "").itertuples(name=None)]
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>Store</b> {escape(_shown(path, 200))}'
        f"{table([list(fact) for fact in _facts(manifest)], [])}"
        f"{table(rows, ['row', *(_shown(name, 40) for name in first.columns)])}</div>"
    )


def _facts(manifest: Manifest) -> list[tuple[str, str]]:
    model, data, settings = manifest.model, manifest.data, manifest.settings
    source = [str(model.get("name")), str(model.get("revision") or "")[:7], str(model.get("dtype"))]
    amount = f"{data['rows']:,}" + (f", of {data['tokens']:,} tokens" if data["tokens"] else f" ({manifest.modality})")
    how = "split into windows" if settings["too_long"] == "windows" else "truncated"
    amount += f"; {data['cut']:,} of the data's were {how}" if data["cut"] else ""
    kept = "every position" if settings["at"] is None else f"at {settings['at']!r}"
    kept = {None: kept, "mean": f"the mean, {kept}"}.get(settings["pool"], f"the {settings['pool']} position")
    size = size_text(sum(receipt.bytes for receipt in manifest.files.values()))
    facts = [
        ("model", ", ".join(filter(None, source))),
        *(("edit", f"{edit.get('type')} at {edit.get('site')}") for edit in manifest.edits),
        ("rows", amount),
        ("kept", kept),
        *(
            ("site", f"{name} [{', '.join(['position'] * site.positions + list(map(str, site.shape)))}] {site.dtype}")
            for name, site in manifest.sites.items()
        ),
        ("disk", f"{size} in {counted(len(manifest.shard_rows), 'shard')}"),
    ]
    return [(name, _shown(text, 200)) for name, text in facts]


def _shown(value: Any, limit: int) -> str:
    text = str(value)
    text = text if len(text) <= limit else f"{text[: limit - 1]}…"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
