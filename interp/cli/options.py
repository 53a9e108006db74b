"""The options that every command with a model shares."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import interp
from interp.cli.output import say
from interp.errors import InterpError, suggest

if TYPE_CHECKING:
    from interp.engine import Model, Prompt

DEFAULT_MODEL = "gpt2"
ModelName = Annotated[str, typer.Option("--model", "-m", help="A name on the Hugging Face Hub, or a folder.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ... By default CUDA if there is one.")]
Dtype = Annotated[str | None, typer.Option(help="float32 (the default on a CPU), float64, bfloat16 or float16.")]
Bos = Annotated[
    bool | None,
    typer.Option("--bos/--no-bos", help="Put a BOS token in front, or none. By default as the tokenizer does."),
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the model.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="[NAME.]KEY=VALUE",
        help="A setting of an analyzer (see `interp list`), task.KEY for --task, or model.KEY for `interp.load`.",
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="NAME=THEIRS", help="Which of the file's columns is which, as in --column text=sentence."
    ),
]
Chat = Annotated[bool, typer.Option("--chat", help="Put each prompt in the chat template, as the user's turn.")]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Spread the work over N copies of the model, with Ray.")]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Put the workers on this Ray cluster, not on this machine.")
]


def as_turn(prompt: "Prompt") -> "Prompt":
    """For `--chat`: its text as the user's turn."""
    texts = {"text": prompt.text, "corrupt": prompt.corrupt}
    turns: dict[str, Any] = {
        k: [{"role": "user", "content": text}] for k, text in texts.items() if isinstance(text, str)
    }
    return replace(prompt, **turns)


def split_columns(columns: list[str] | None) -> dict[str, str]:
    """`--column text=sentence` as `columns={"text": "sentence"}`."""
    pairs: dict[str, str] = {}
    for column in columns or ():
        name, equals, theirs = (part.strip() for part in column.partition("="))
        if not (name and equals and theirs):
            raise InterpError(f"--column takes NAME=THEIRS, such as text=sentence, not {column!r}.")
        if pairs.setdefault(name, theirs) != theirs:
            raise InterpError(f"--column names {name!r} twice.")
    return pairs


def split_settings(settings: list[str] | None) -> tuple[dict[str, Any], dict[str, str]]:
    """The `model.` settings, parsed, and the others as typed."""
    from interp.analyzers.settings import readings

    pairs = {}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals or not key:
            raise InterpError(f"--set takes KEY=VALUE, such as acc.seeding=prob, not {setting!r}.")
        pairs[key.strip()] = value
    loading = {
        key.removeprefix("model."): readings(value)[0] for key, value in pairs.items() if key.startswith("model.")
    }
    return loading, {key: value for key, value in pairs.items() if not key.startswith("model.")}


def chosen_with(given: list[str], typed: dict[str, str], check: Callable[[Any, str], object]) -> list[tuple[str, Any]]:
    """What each `--with` names, as its analyzer's name and the analyzer or fitted artifact with its `--set` settings.

    `check(found, name)` refuses a class or an artifact that the command cannot use. A bare KEY goes to all that have
    it; NAME.KEY to those of that analyzer, or to the one in the folder NAME. The more exact one wins.
    """
    from interp.analyzers.settings import configure, defaults

    found = {choice: _named_or_saved(choice) for choice in given}
    for name, kind in found.values():
        check(kind, name)
    owners: dict[str, list[str]] = {}
    for choice, (name, _) in found.items():
        for prefix in {name, choice, Path(choice).name}:
            owners.setdefault(prefix, []).append(choice)
    names = {name for name, _ in found.values()}
    settings: dict[str, dict[str, str]] = {choice: {} for choice in found}
    for key in sorted(typed, key=lambda key: ("." in key, key.rpartition(".")[0] not in names)):
        prefix, _, setting = key.rpartition(".")
        setting = setting.replace("-", "_")
        if not found or (prefix and prefix not in owners):
            raise InterpError(
                f"--set {key} is for {repr(prefix) if prefix else 'an analyzer'}, which is not being run."
                f"{suggest(prefix, owners)} Add --with {prefix or 'NAME'}."
            )
        having = owners.get(prefix) or [choice for choice, (_, kind) in found.items() if setting in defaults(kind)]
        for choice in having or given[:1]:  # if none has it, the first reports the unknown setting
            settings[choice][setting] = typed[key]
    return [(name, configure(kind, name, settings[choice], typed=True)) for choice, (name, kind) in found.items()]


def _named_or_saved(choice: str) -> tuple[str, Any]:
    from interp.analyzers.registry import analyzer_names, find_analyzer
    from interp.store.artifacts import is_artifact

    if "/" not in choice and os.sep not in choice:
        if is_artifact(choice) and choice not in analyzer_names():
            raise InterpError(f"There is no analyzer {choice!r}. For the folder of that name, write --with ./{choice}.")
        return choice, find_analyzer(choice)
    if not isinstance(opened := interp.open(choice), interp.Artifact):
        kind = "a store of activations" if isinstance(opened, interp.Store) else "a saved result"
        raise InterpError(f"{choice} is {kind}. --with takes a name from `interp list`, or a folder from `interp fit`.")
    return opened.analyzer, opened


def check_spreading(workers: int | None, ray: str | None) -> None:
    from interp.interop.ray_pool import check_workers

    if check_workers(workers, ray):
        say("The workers must first start and receive the model, which can take a minute.")


def model_settings(command: str, settings: list[str] | None) -> dict[str, Any]:
    """For a command that runs no analyzer."""
    loading, others = split_settings(settings)
    if others:
        raise InterpError(
            f"`interp {command}` runs no analyzer, so it takes only --set model.KEY=VALUE, not {min(others)}."
        )
    return loading


def load_model(name: str, arguments: dict[str, Any], **flags: Any) -> "Model":
    import transformers

    if "source" in arguments:
        raise InterpError("The model is chosen with --model, not with --set model.source.")
    transformers.logging.set_verbosity_error()
    if not typer.get_text_stream("stderr").isatty():
        transformers.logging.disable_progress_bar()
    return interp.load(name, **{key: value for key, value in flags.items() if value is not None} | arguments)
