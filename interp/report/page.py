"""Blocks as HTML that needs no network. It has a script only where a block is interactive."""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from interp.report.blocks import Block, Fold
from interp.report.figures import svg_url
from interp.report.graph import Graph
from interp.report.text import number, printable

PAGE_SUFFIXES = (".html", ".htm")
_SCRIPTS = {
    "explorer": ("explorer-drawing.js", "explorer-panel.js", "explorer.js"),
    "attention": ("attention.js",),
    "heatmap": ("heatmap.js",),
}
_CODE = re.compile(r'"[^"]*"|`([\w .,=()/\'-]+)`')
"""A setting or a call in backticks, outside the quotes that hold users' tokens."""


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("interp.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(text=printable, number=number, graph_url=lambda graph: svg_url(svg_file(graph).encode()))
    environment.filters.update(prose=_prose)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def html_fragment(blocks: Sequence[Block]) -> str:
    """For a notebook cell. Its styles and its script reach only inside it, but to let the explorer's panel stick."""
    return (
        _environment().get_template("fragment.html").render(blocks=blocks, script=page_script(blocks), in_notebook=True)
    )


def html_page(title: str, blocks: Sequence[Block]) -> str:
    script = page_script(blocks)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _environment().get_template("page.html")
    return page.render(title=title, blocks=blocks, script=script, digest=digest, in_notebook=False)


def svg_file(graph: Graph) -> str:
    return _environment().get_template("graph.svg").render(block=graph).lstrip()


def page_script(blocks: Sequence[Block]) -> str:
    """What these blocks need, as one function's body, so that the views of a notebook share no name."""
    names = [name for kind in _SCRIPTS if kind in _kinds(blocks) for name in _SCRIPTS[kind]]
    parts = (files("interp.report").joinpath("templates", name).read_text(encoding="utf-8") for name in names)
    return '(() => {\n"use strict";\n' + "\n".join(parts) + "})();" if names else ""


def _kinds(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        yield from _kinds(block.blocks) if isinstance(block, Fold) else [block.template]


def _prose(text: str) -> Markup:
    text, parts, done = printable(text), [], 0
    for found in (one for one in _CODE.finditer(text) if one[1]):
        parts += [text[done : found.start()], Markup("<code>{}</code>").format(found[1])]
        done = found.end()
    return Markup().join([*parts, text[done:]])
