"""`interp trace`."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import interp
from interp.cli import options
from interp.cli.choosing import chosen_with
from interp.cli.output import Results
from interp.cli.paths import check_apart, labelled
from interp.cli.resuming import Command, Invocation, Job
from interp.errors import InterpError

if TYPE_CHECKING:
    from interp import Model, Result
    from interp.inputs.tasks import Task


def trace(
    text: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="The prompt, in quotes.")] = None,
    answer: Annotated[
        list[str] | None,
        typer.Option(
            help='The expected token with its leading space (" Mary"); repeat for alternatives. '
            "By default the top prediction."
        ),
    ] = None,
    contrast: Annotated[list[str] | None, typer.Option(help="The token to compare the answer with.")] = None,
    corrupt: Annotated[str | None, typer.Option(help="A counterpart of the prompt, for analyzers that patch.")] = None,
    span: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=TEXT", help='Name a part of the prompt: --span subject="Eiffel Tower".'),
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(
            help="A file (CSV, JSON Lines, xlsx, ...) with the columns text, answer, contrast, corrupt; "
            "or a folder of images or audio."
        ),
    ] = None,
    columns: options.Columns = None,
    task: Annotated[
        str | None, typer.Option(help="A task from `interp list`, such as ioi; --set task.n=64 draws more prompts.")
    ] = None,
    score: Annotated[
        str | None, typer.Option(help="How to score an answer of several tokens: first or sequence.")
    ] = None,
    verbatim: Annotated[bool, typer.Option("--verbatim", help="Take answers as typed, even without a space.")] = False,
    add_spaces: Annotated[
        bool, typer.Option("--add-spaces", help="Put a space before each answer and contrast that has none.")
    ] = False,
    chat: options.Chat = False,
    analyzers: Annotated[
        list[str] | None,
        typer.Option(
            "--with",
            help="An analyzer from `interp list`, or a fitted one's ./folder; repeat for several. "
            "By default acc for prompts with a contrast, and graph for those without.",
        ),
    ] = None,
    settings: options.Settings = None,
    json: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the results as JSON; - prints only that.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one page that works offline.")] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the results' tables for a spreadsheet.")
    ] = None,
    figure: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the first result's first plot as .png, .pdf or .svg.")
    ] = None,
    checkpoints: Annotated[
        list[str] | None,
        typer.Option(
            "--checkpoint",
            metavar="[X=]MODEL",
            help="In place of --model, repeated: a folder or NAME@REVISION of a series. Seeds share an X.",
        ),
    ] = None,
    curve: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="The column or key that a series follows; by default the main one."),
    ] = None,
    workers: options.Workers = None,
    ray: options.Ray = None,
    model: options.ModelName = options.DEFAULT_MODEL,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bos: options.Bos = None,
    revision: options.Revision = None,
) -> None:
    """Explain a prediction, by its graph or another analyzer."""
    asked = Invocation("trace", dict(locals()))
    from interp.analyzers import resumable_call
    from interp.api.tracing import default_analyzer, run_analyzer
    from interp.engine.prompts.prompt import names_a_file
    from interp.inputs.prompt_files import with_spaces
    from interp.interop.ray_pool import spreading

    if [text, prompts, task].count(None) != 2:
        raise InterpError(
            'Give one prompt, as in: interp trace "The capital of France is"; or --prompts FILE; or --task NAME.'
        )
    if names_a_file(text):
        raise InterpError(f"{text!r} would be traced as text. To read it, use --prompts {text}.")
    if task is not None and (answer or contrast or corrupt or chat or score or verbatim or add_spaces):
        raise InterpError(
            "A task writes its own prompts and answers: it takes no --answer, --contrast, --corrupt, --chat, --score, "
            "--verbatim or --add-spaces."
        )
    if prompts is not None and (answer or contrast or corrupt):
        raise InterpError("With --prompts, the answer, contrast and corrupt text come from the file's columns.")
    if span and (text is None or not all("=" in one for one in span)):
        raise InterpError('--span NAME=TEXT names a part of the one prompt. In a file, add a column "span:NAME".')
    if columns and prompts is None:
        raise InterpError("--column names the columns of a file, but there is no --prompts FILE.")
    # Whatever can be wrong without the model is found before it is loaded.
    results, inputs = Results(json, html, csv, figure), labelled("--prompts", prompts)
    check_apart(results.files, inputs)
    spans: dict[str, Any] = dict(one.split("=", 1) for one in span or ())
    given = [] if text is None else [interp.Prompt(text, _one(answer), _one(contrast), corrupt, spans)]
    given += [] if prompts is None else interp.prompts(prompts, columns=options.split_columns(columns))
    given = list(map(with_spaces, given)) if add_spaces else given
    given = [replace(options.as_turn(prompt) if chat else prompt, score=score, verbatim=verbatim) for prompt in given]  # type: ignore[arg-type]
    loading, typed = options.split_settings(settings)
    drawn, typed = _task(task, typed)
    analyzers = analyzers or ["acc" if drawn else default_analyzer(given, [key.replace("-", "_") for key in typed])]
    jobs = _jobs(analyzers, typed, options.typed_settings(settings))
    if (curve and not checkpoints) or (checkpoints and model != options.DEFAULT_MODEL):
        raise InterpError("A series has a --checkpoint for each model, in place of --model. --curve is for a series.")
    series = _series(checkpoints) if checkpoints else []
    inputs += labelled("--checkpoint", [source for _, source in series])
    inputs += labelled("--model", model) + labelled("a prompt", given, words=False)
    command = Command(asked, jobs, inputs, results.files)
    options.check_spreading(workers, ray)
    if checkpoints:
        from interp.api.sequences import run_series, with_revision

        def opened(source: str) -> "Model":
            name, own = with_revision(source)
            return options.load_model(name, loading, device=device, dtype=dtype, bos=bos, revision=own or revision)

        def analyzed(job: Job, handle: "Model") -> "Result":
            own = given if drawn is None else drawn.prompts(handle)
            job = replace(job, settings={**job.settings, "model": f"{handle.name}@{handle.revision}"})
            with spreading(handle, workers, ray) as spread, command.running(job, handle, own, new_model=True):
                return resumable_call(partial(run_analyzer, job.analyzer, job.name, handle, own, spread))

        with command, results:
            for job in jobs:
                results.add(run_series(series, opened, partial(analyzed, job), curve))
        return
    handle = options.load_model(model, loading, device=device, dtype=dtype, bos=bos, revision=revision)
    given = given if drawn is None else drawn.prompts(handle)

    with command, results, spreading(handle, workers, ray) as spread:
        for job in jobs:
            with command.running(job, handle, given):
                result = resumable_call(partial(run_analyzer, job.analyzer, job.name, handle, given, spread))
            results.add(replace(result, analyzer=job.name))


def _jobs(choices: list[str], typed: dict[str, str], settings: dict[str, str]) -> list[Job]:
    """A change to one analyzer's settings leaves the others' saved work alone."""
    from interp.api.tracing import check_traces

    jobs = []
    for choice, (name, analyzer) in zip(dict.fromkeys(choices), chosen_with(choices, typed, check_traces), strict=True):
        prefixes = ("", name, choice, Path(choice).name, "model", "task")
        own = {key: text for key, text in settings.items() if key.rpartition(".")[0] in prefixes}
        jobs.append(Job(name, analyzer, own, [choice] if choice != name else []))
    return jobs


def _series(checkpoints: list[str]) -> list[tuple[float, str]]:
    from interp.api.sequences import placed

    found = [match for one in checkpoints if (match := re.fullmatch(r"(-?[0-9]+(?:\.[0-9]+)?)=(.+)", one))]
    if 0 < len(found) < len(checkpoints):
        raise InterpError("Give every --checkpoint its X, as in 1000=run/last, or give none.")
    return [(float(match[1]), match[2]) for match in found] or placed(checkpoints)


def _one(values: list[str] | None) -> Any:
    return values[0] if values and len(values) == 1 else values or None


def _task(name: str | None, typed: dict[str, str]) -> tuple["Task | None", dict[str, str]]:
    """The task with its `task.` settings, and the settings that are left."""
    from interp.analyzers.base.settings import configure
    from interp.inputs.tasks import find_task

    own = {key: value for key, value in typed.items() if key.startswith("task.")}
    if name is None and own:
        raise InterpError(f"--set {min(own)} is for a task, but none is being drawn. Add --task NAME.")
    settings = {key.removeprefix("task."): value for key, value in own.items()}
    task = None if name is None else configure(find_task(name), name, settings, typed=True)
    return task, {key: value for key, value in typed.items() if key not in own}
