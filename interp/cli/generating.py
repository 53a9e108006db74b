"""`interp generate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import interp
from interp.cli import options
from interp.cli.choosing import chosen_with
from interp.cli.output import Results
from interp.cli.paths import check_apart, labelled
from interp.cli.resuming import Command, Invocation, Job
from interp.errors import InterpError

_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "ceiling")


def generate(
    text: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="The prompt, in quotes.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A file (CSV, JSON Lines, xlsx, ...) with the column text.")
    ] = None,
    columns: options.Columns = None,
    chat: options.Chat = False,
    folders: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="./FOLDER", help="A fitted steer or probe; repeat for several."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="[NAME.]KEY=VALUE",
            help="A setting of what --with names, such as control=2 or strength=0.5; control=-2,0,2 is a sweep. "
            "Or model.KEY for `interp.load`.",
        ),
    ] = None,
    ceiling: Annotated[float | None, typer.Option(help="Add the DIAL adapters up under this bound.")] = None,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n")] = 40,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among the likeliest tokens with this much mass.")] = None,
    seed: Annotated[int, typer.Option(help="Steered and unsteered text share their random draws.")] = 0,
    json: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the result as JSON; - prints only that.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one page that works offline.")] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the texts for a spreadsheet.")] = None,
    model: options.ModelName = options.DEFAULT_MODEL,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bos: options.Bos = None,
    revision: options.Revision = None,
) -> None:
    """Continue a prompt with steers and probes. The unsteered text is shown beside it."""
    asked = Invocation("generate", dict(locals()))
    from interp.analyzers.base.settings import configure
    from interp.analyzers.steering.generation.analyzer import Generate, check_generates
    from interp.engine.prompts.prompt import names_a_file

    if (text is None) == (prompts is None):
        raise InterpError('Give one prompt, as in: interp generate "Once upon a time"; or --prompts FILE.')
    if names_a_file(text):
        raise InterpError(f"{text!r} would be continued as text. To read it, use --prompts {text}.")
    if columns and prompts is None:
        raise InterpError("--column names the columns of a file, but there is no --prompts FILE.")
    # Whatever can be wrong without the model is found before it is loaded.
    results, inputs = Results(json, html, csv), labelled("--prompts", prompts)
    check_apart(results.files, inputs)
    given = (
        [interp.Prompt(text)] if prompts is None else interp.prompts(prompts, columns=options.split_columns(columns))
    )
    loading, typed = options.split_settings(settings)
    _refuse_sampling(typed)
    chosen: dict[str, Any] = dict(
        zip(_SAMPLING, (max_new_tokens, temperature, top_k, top_p, seed, ceiling), strict=True)
    )
    using = [artifact for _, artifact in chosen_with(folders or [], typed, check_generates)]
    analyzer = configure(Generate, "generate", {"using": using, **chosen})
    job = Job("generate", analyzer, options.typed_settings(settings), folders or [])
    command = Command(asked, [job], inputs + labelled("--model", model), results.files)
    handle = options.load_model(model, loading, device=device, dtype=dtype, bos=bos, revision=revision)
    given = [options.as_turn(prompt) if chat else prompt for prompt in given]
    with command, results, command.running(job, handle, given):
        results.add(interp.trace(handle, given, analyzer))


def _refuse_sampling(typed: dict[str, str]) -> None:
    """A probe has settings of these names for `interp trace`, which would be accepted here and do nothing."""
    for key in typed:
        if (setting := key.rpartition(".")[2].replace("-", "_")) in _SAMPLING:
            raise InterpError(f"--set {key} would have no effect here. Use --{setting.replace('_', '-')}.")
