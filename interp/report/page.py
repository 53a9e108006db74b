"""Blocks as HTML that needs no network. It has a script only where a block is interactive."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from interp.report.attention import AttentionPatterns
from interp.report.blocks import Block, Fold
from interp.report.explorer import Explorer
from interp.report.figures import svg_url
from interp.report.graph import Graph
from interp.report.text import number, printable

PAGE_SUFFIXES = (".html", ".htm")
_SCRIPTS = ("explorer-drawing.js", "explorer-panel.js", "explorer.js", "attention.js")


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
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


@cache
def explorer_script() -> str:
    """One function's body, so that the views of a notebook share no name."""
    parts = (files("interp.report").joinpath("templates", name).read_text(encoding="utf-8") for name in _SCRIPTS)
    return '(() => {\n"use strict";\n' + "\n".join(parts) + "})();"


def html_fragment(blocks: Sequence[Block]) -> str:
    """For a notebook cell. Its styles and its script reach only inside it, but to let the explorer's panel stick."""
    return _environment().get_template("fragment.html").render(blocks=blocks, script=_script(blocks), in_notebook=True)


def html_page(title: str, blocks: Sequence[Block]) -> str:
    script = _script(blocks)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _environment().get_template("page.html")
    return page.render(title=title, blocks=blocks, script=script, digest=digest, in_notebook=False)


def svg_file(graph: Graph) -> str:
    return _environment().get_template("graph.svg").render(block=graph).lstrip()


def _script(blocks: Sequence[Block]) -> str:
    explores = any(
        isinstance(b, Explorer | AttentionPatterns) or (isinstance(b, Fold) and _script(b.blocks)) for b in blocks
    )
    return explorer_script() if explores else ""
