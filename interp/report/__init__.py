"""Blocks that draw themselves in a terminal and in a page. It knows no analyzer.

Every string in a block is text: nothing in it is read as HTML, as markup or as a terminal's escape code.
"""

from interp.report.attention import AttentionPatterns
from interp.report.blocks import Block, Fold, Heading, Note, Table, Tokens
from interp.report.curves import Curve, Curves
from interp.report.dendrogram import Dendrogram
from interp.report.explorer import Explorer, Network, NetworkEdge, NetworkNode
from interp.report.figures import figure_url
from interp.report.graph import Graph, GraphEdge, GraphNode
from interp.report.heatmap import Heatmap
from interp.report.opening import arranged
from interp.report.page import html_fragment, html_page, svg_file
from interp.report.sounds import Sound, Sounds
from interp.report.terminal import plain_text, print_blocks
from interp.report.text import as_head, between, number, percent, printable, quoted, token_at, with_interval
from interp.report.tokens import ShadedRow, ShadedTokens
from interp.report.verdicts import Verdict
from interp.token_labels import join_tokens

__all__ = ["Curves", "Fold", "Graph", "Heatmap", "Note", "ShadedTokens", "Table", "Verdict", "number"]
