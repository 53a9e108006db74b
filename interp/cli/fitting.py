"""`interp fit`."""

import json as json_module
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import interp
from interp.cli import options
from interp.cli.output import STDOUT, Writes, checked_files, print_json, show
from interp.cli.paths import Paths, labelled
from interp.cli.resuming import Command, Invocation, Job
from interp.cli.signals import uninterrupted
from interp.errors import InterpError

if TYPE_CHECKING:
    from interp import Artifact


def fit(
    name: Annotated[str, typer.Argument(metavar="ANALYZER", help="One that `interp list` says can be fitted.")],
    data: Annotated[Path, typer.Option(help="A file of rows, or a store from `interp capture`.")],
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Where to save it, in place of this analyzer's earlier artifact.")
    ],
    columns: options.Columns = None,
    settings: options.Settings = None,
    json: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write its settings and metrics as JSON; - prints only that.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write its report as one page.")] = None,
    keep_texts: Annotated[
        bool, typer.Option("--keep-texts", help="Save the examples that its report shows, which quote the data.")
    ] = False,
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
    asked = Invocation("fit", dict(locals()))
    # Whatever can be wrong without the model is found before it is loaded.
    if not data.expanduser().exists():
        raise InterpError(f"Cannot open {data}: there is no such file or folder.")
    loading, typed = options.split_settings(settings)
    analyzer, renamed = _configured(name, typed), options.split_columns(columns)
    files, inputs = checked_files(json, html), labelled("--data", data) + labelled("--model", model)
    job, outputs = Job(name, analyzer, options.typed_settings(settings)), _checked_folder(out, name, analyzer, files)
    command = Command(asked, [job], inputs, outputs + files)
    flags = {"device": device, "dtype": dtype, "bos": bos, "revision": revision}
    if model is None and _holds_activations(data):
        if loading or any(value is not None for value in flags.values()):
            raise InterpError("Stored activations need no model, so to set one's options, name it with --model.")
        handle = None
    else:
        handle = options.load_model(model or options.DEFAULT_MODEL, loading, **flags)
    if handle is not None and handle.modality != "text" and not _holds_activations(data):
        media = _media_files(data, renamed, handle.modality)
        command = Command(asked, [job], inputs + media, outputs + files)
    with command, command.running(job, handle):
        artifact = replace(interp.fit(handle, data, analyzer, columns=renamed), analyzer=name)
        with uninterrupted():
            _deliver(artifact, out, json, html, keep_texts)


def _holds_activations(data: Path) -> bool:
    from interp.analyzers.alignment.reading.matrices import is_matrices
    from interp.store import is_store
    from interp.store.artifacts import is_artifact

    return is_store(data) or is_artifact(data) or is_matrices(data)


def _checked_folder(out: Path, name: str, analyzer: Any, files: Paths) -> Paths:
    """What saving the artifact will write."""
    from interp.analyzers.base.artifact import check_folder
    from interp.store.artifacts import MANIFEST, artifact_files

    kind = getattr(analyzer, "artifact_type", interp.Artifact)
    folder = check_folder(out, name, kind)
    if kind.export_names is None and kind.exports is not interp.Artifact.exports:
        ours = {
            path.resolve() for path in (*(path for _, path in files), *map(folder.joinpath, artifact_files(folder)))
        }
        others = (path for path in folder.rglob("[!.]*") if path.is_file() and path.resolve() not in ours)
        if other := next(others, None):
            raise InterpError(
                f"{name} saves files whose names it does not declare in `export_names`, so {other} might be replaced. "
                "Give --out a folder of its own."
            )
    return [
        ("--out", folder),
        *((f"--out, with its {own},", folder / own) for own in (MANIFEST, *(kind.export_names or ()))),
    ]


def _media_files(data: Path, columns: dict[str, str], modality: str) -> Paths:
    """The pictures or sounds that a table names."""
    from interp.analyzers import Data

    with suppress(InterpError):  # the analyzer may read other columns, and says what is wrong with its own
        if data.is_file():
            return [named for row in Data(data, columns, modality) for named in labelled("a row", row[modality])]
    return []


def _configured(name: str, typed: dict[str, str]) -> Any:
    from interp.analyzers.base.registry import find_analyzer
    from interp.analyzers.base.settings import configure
    from interp.api.fitting import check_fitter

    settings = {key.removeprefix(f"{name}.").replace("-", "_"): value for key, value in typed.items()}
    return configure(check_fitter(find_analyzer(name), name), name, settings, typed=True)


def _deliver(artifact: "Artifact", out: Path, json: str | None, html: Path | None, keep_texts: bool) -> None:
    from interp.store.artifacts import ARTIFACT_FORMAT, write_artifact
    from interp.store.outputs import write_output
    from interp.store.results import FIT_SUMMARY

    def summary() -> str:
        record = {key: value for key, value in artifact.to_dict().items() if key not in ("fingerprint", "data")}
        return json_module.dumps({"format": ARTIFACT_FORMAT, "kind": FIT_SUMMARY, **record}) + "\n"

    def rescue(folder: Path) -> Path:
        """Without the exports, which may be what failed."""
        kept = artifact if keep_texts else artifact.without_texts()
        return write_artifact(folder / "artifact", kept.to_dict(), kept.tensors, {})

    writes = Writes()
    writes.attempt("--out", lambda: artifact.save(out, keep_texts=True) if keep_texts else artifact.save(out))
    if json and json != "-":
        writes.attempt("--json", lambda: write_output(json, summary()))
    if html:
        writes.attempt("--html", lambda: write_output(html, artifact.to_html()))
    writes.attempt(STDOUT, lambda: print_json(summary()) if json == "-" else show(artifact.view()))
    if failure := writes.finish("--out", rescue):
        writes.fail(failure)
