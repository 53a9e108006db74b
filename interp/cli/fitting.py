"""`interp fit`."""

import json as json_module
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import interp
from interp.cli import options
from interp.cli.output import check_page, say, show
from interp.errors import InterpError

if TYPE_CHECKING:
    from interp import Artifact


def fit(
    name: Annotated[str, typer.Argument(metavar="ANALYZER", help="One that `interp list` says can be fitted.")],
    data: Annotated[Path, typer.Option(help="A file of rows, or a store from `interp capture`.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to save it. An artifact there is replaced.")],
    columns: options.Columns = None,
    settings: options.Settings = None,
    json: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write its settings and metrics as JSON; - prints only that.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write its report as one page.")] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", help="A name on the Hub, or a folder. By default gpt2, or none for a store."),
    ] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bos: options.Bos = None,
    revision: options.Revision = None,
) -> None:
    """Fit a probe, or another artifact, to data and save it."""
    from interp.analyzers.artifact import check_folder

    # Whatever can be wrong without the model is found before it is loaded.
    if not data.expanduser().exists():
        raise InterpError(f"Cannot open {data}: there is no such file or folder.")
    check_page(html)
    _check_outputs(data, check_folder(out), *([Path(json)] if json not in (None, "-") else []), *filter(None, [html]))
    loading, typed = options.split_settings(settings)
    analyzer, renamed = _configured(name, typed), options.split_columns(columns)
    flags = {"device": device, "dtype": dtype, "bos": bos, "revision": revision}
    if model is None and _holds_activations(data):
        if loading or any(value is not None for value in flags.values()):
            raise InterpError("Stored activations need no model, so to set one's options, name it with --model.")
        handle = None
    else:
        handle = options.load_model(model or options.DEFAULT_MODEL, loading, **flags)
    _deliver(replace(interp.fit(handle, data, analyzer, columns=renamed), analyzer=name), out, json, html)


def _holds_activations(data: Path) -> bool:
    from interp.analyzers.alignment.reading.matrices import is_matrices
    from interp.store import is_store
    from interp.store.artifacts import is_artifact

    return is_store(data) or is_artifact(data) or is_matrices(data)


def _check_outputs(data: Path, out: Path, *files: Path) -> None:
    from interp.store import check_writable
    from interp.store.artifacts import MANIFEST

    paths = [path.expanduser().resolve() for path in (data, out, out / MANIFEST, *map(check_writable, files))]
    if len(set(paths)) < len(paths):
        raise InterpError(f"--data, --out, its {MANIFEST}, --json and --html must all differ.")


def _configured(name: str, typed: dict[str, str]) -> Any:
    from interp.analyzers.registry import find_analyzer
    from interp.analyzers.settings import configure
    from interp.api.fitting import check_fitter

    settings = {key.removeprefix(f"{name}.").replace("-", "_"): value for key, value in typed.items()}
    return configure(check_fitter(find_analyzer(name), name), name, settings, typed=True)


def _deliver(artifact: "Artifact", out: Path, json: str | None, html: Path | None) -> None:
    from interp.store import write_whole
    from interp.store.artifacts import ARTIFACT_FORMAT
    from interp.store.results import FIT_SUMMARY

    record = {key: value for key, value in artifact.to_dict().items() if key not in ("fingerprint", "data")}
    document = json_module.dumps({"format": ARTIFACT_FORMAT, "kind": FIT_SUMMARY, **record}) + "\n"
    try:  # files first: a closed pipe must not cost them
        say(f"Wrote {artifact.save(out)}")
        if json and json != "-":
            say(f"Wrote {write_whole(json, document)}")
        if html:
            say(f"Wrote {write_whole(html, artifact.to_html())}")
    finally:
        if json == "-":
            sys.stdout.write(document)
        else:
            show(artifact.view())
