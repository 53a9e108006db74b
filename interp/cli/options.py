"""The options that every command with a model shares."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

import interp
from interp.cli.output import say
from interp.errors import InterpError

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


def typed_settings(settings: list[str] | None) -> dict[str, str]:
    pairs = {}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals or not key:
            raise InterpError(f"--set takes KEY=VALUE, such as acc.seeding=prob, not {setting!r}.")
        pairs[key.strip()] = value
    return pairs


def split_settings(settings: list[str] | None) -> tuple[dict[str, Any], dict[str, str]]:
    """The `model.` settings, parsed, and the others as typed."""
    from interp.analyzers.base.settings import readings

    pairs = typed_settings(settings)
    loading = {
        key.removeprefix("model."): readings(value)[0] for key, value in pairs.items() if key.startswith("model.")
    }
    return loading, {key: value for key, value in pairs.items() if not key.startswith("model.")}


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
