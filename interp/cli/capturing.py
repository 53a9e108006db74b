"""`interp capture`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import interp
from interp.cli import options
from interp.cli.output import Writes, checked_files, say
from interp.cli.paths import check_apart, labelled, setting_paths
from interp.errors import InterpError


def capture(
    data: Annotated[
        Path, typer.Option(help="A table, a text file with a row on each line, or a folder of images or audio.")
    ],
    site: Annotated[list[str], typer.Option(help="A site to keep, such as resid_post.6; repeat for several.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The store. The same command resumes it.")],
    columns: options.Columns = None,
    at: Annotated[
        str | None,
        typer.Option(help="Keep only this position (-1 is the last) or span, or these, with commas. By default all."),
    ] = None,
    pool: Annotated[
        Literal["mean", "first", "last", "model"] | None, typer.Option(help="Keep one vector for each row and site.")
    ] = None,
    store_dtype: Annotated[
        Literal["float64", "float32", "bfloat16", "float16"] | None,
        typer.Option(help="The dtype on disk. By default the model's."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in a row. By default the model's context.")
    ] = None,
    too_long: Annotated[
        Literal["refuse", "truncate", "windows"], typer.Option(help="What to do with a longer row.")
    ] = "refuse",
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Rows in a pass. By default, as many as fit a budget of tokens.")
    ] = None,
    shard_tokens: Annotated[
        int, typer.Option(min=1, help="The most tokens in a shard, which is the most that an interruption costs.")
    ] = 32768,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the store's rows for a spreadsheet.")] = None,
    workers: options.Workers = None,
    ray: options.Ray = None,
    settings: options.Settings = None,
    model: options.ModelName = options.DEFAULT_MODEL,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bos: options.Bos = None,
    revision: options.Revision = None,
) -> None:
    """Run a file through a model, and keep activations on disk."""
    from interp.store.manifest import is_store_file
    from interp.store.writer import check_store_folder

    # Whatever can be wrong without the model is found before it is loaded.
    loading = options.model_settings("capture", settings)
    if not data.expanduser().exists():
        raise InterpError(f"Cannot read {data}: No such file or directory.")
    inputs = labelled("--data", data) + labelled("--model", model) + setting_paths(options.typed_settings(settings))
    check_apart([("--out", out), *checked_files(None, None, csv)], inputs)
    if csv is not None and csv.expanduser().resolve().parent == out.expanduser().resolve() and is_store_file(csv.name):
        raise InterpError(f"{csv} is one of the store's own files. Give another name.")
    rename = options.split_columns(columns)
    check_store_folder(out)
    options.check_spreading(workers, ray)
    handle = options.load_model(model, loading, device=device, dtype=dtype, bos=bos, revision=revision)
    try:
        store = interp.capture(
            handle,
            data,
            site,
            out=out,
            columns=rename,
            at=_positions(at),
            pool=pool,
            store_dtype=store_dtype,
            max_tokens=max_tokens,
            too_long=too_long,
            batch_size=batch_size,
            shard_tokens=shard_tokens,
            workers=workers,
            ray=ray,
            announce=say,
        )
    except KeyboardInterrupt:
        say("Interrupted. Every finished shard is kept, and the same command resumes from there.")
        raise
    writes = Writes({"--out": out})
    if csv is not None:
        writes.attempt("--csv", lambda: store.to_csv(csv))
    failure = writes.finish("--out")
    print(store)
    if failure:
        writes.fail(failure)


def _positions(at: str | None) -> Any:
    """`-1` is one position, and `0,-1` or `S2,` a list."""
    if at is None:
        return None
    parts = [part.strip() for part in at.split(",") if part.strip()]
    places = [int(part) if re.fullmatch(r"-?[0-9]+", part) else part for part in parts]
    return places[0] if len(places) == 1 and "," not in at else places
