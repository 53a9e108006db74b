"""The command tree, and how errors and warnings reach the terminal."""

import io
import sys
import warnings
from typing import Annotated, Any

import typer

import interp
from interp.cli import capturing, checking, fitting, generating, listing, tracing
from interp.cli.output import say
from interp.cli.signals import interruptible
from interp.errors import InterpError, InterpWarning

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog=listing.BY_QUESTION,
)
app.command("trace", epilog=listing.BY_QUESTION)(tracing.trace)
app.command("fit", epilog=listing.BY_QUESTION)(fitting.fit)
app.command("generate")(generating.generate)
app.command("capture")(capturing.capture)
app.command("check")(checking.check)
app.command("list")(listing.list_all)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"interp {interp.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Look inside a neural network."""


def main(arguments: list[str] | None = None) -> None:
    """A user's mistake exits with 2 and a few lines on stderr; anything else is our bug, and keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a token need not fit the terminal's encoding
    with warnings.catch_warnings(), interruptible():
        usual, said = warnings.showwarning, set()

        def show(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
            if not issubclass(category, InterpWarning):
                usual(message, category, *where, **more)
            elif str(message) not in said:
                said.add(str(message))
                say(f"Warning: {message}")

        warnings.showwarning = show
        warnings.simplefilter("always", InterpWarning)
        try:
            app(args=arguments, prog_name="interp")
        except InterpError as error:
            say(f"Error: {error}")
            sys.exit(2)
