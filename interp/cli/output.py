"""Results go to stdout, everything else to stderr."""

import sys
from collections.abc import Sequence

from rich.console import Console

from interp.report import Block, print_blocks, printable

_PIPE_WIDTH = 110


def say(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def show(blocks: Sequence[Block]) -> None:
    print_blocks(blocks, Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH))
