"""Blocks in a terminal."""

import io
from collections.abc import Sequence

from rich.console import Console

from interp.report.blocks import Block
from interp.report.terms import Definitions


def print_blocks(blocks: Sequence[Block], console: Console) -> None:
    drawn = [(block, renderable) for block in blocks if (renderable := block.terminal()) is not None]
    for index, (block, renderable) in enumerate(drawn):
        if index and not isinstance(block, Definitions):  # which stand right under the block that they explain
            console.print()
        console.print(renderable)


def plain_text(blocks: Sequence[Block], width: int = 110) -> str:
    buffer = io.StringIO()
    print_blocks(blocks, Console(file=buffer, width=width, color_system=None, force_jupyter=False))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
