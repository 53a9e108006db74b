"""Blocks as HTML that needs no network and runs no script."""

from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from interp.report.blocks import Block
from interp.report.text import number, printable


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("interp.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(text=printable, number=number)
    return environment


def html_fragment(blocks: Sequence[Block]) -> str:
    """For a notebook cell. Its styles reach only inside it."""
    return _environment().get_template("fragment.html").render(blocks=blocks)


def html_page(title: str, blocks: Sequence[Block]) -> str:
    return _environment().get_template("page.html").render(title=title, blocks=blocks)
