"""The terms that reports use, and their definitions, which follow the block that first uses each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from rich.console import RenderableType

from interp.report.blocks import Block, Fold, literal

_CIRCUITS = ("acc", "signals", "signal-edits", "circuit-families")
_DICTIONARIES = ("dc-sae", "dc-sae-steering")


@dataclass(frozen=True)
class Term:
    name: str
    meaning: str
    only_in: tuple[str, ...] = ()
    """The analyzers in which an everyday word has this meaning."""


TERMS = (
    Term("AUROC", "how often a positive example outscores a negative one; 0.5 is chance"),
    Term("ARI", "the adjusted Rand index of two groupings; 0 is chance and 1 is the same"),
    Term("channel", "one singular direction of a head's QK circuit", _CIRCUITS),
    Term("CMD", "the area between 1 and the faithfulness curve; lower is better"),
    Term("Cohen's w", "how far two sets of outcomes differ; 0.1 is small and 0.5 is large"),
    Term("CPR", "the area under the faithfulness curve; higher is better"),
    Term("displacement", "the cosine between two models' differences of the same two items, after the map"),
    Term("EAP", "edge attribution patching, which estimates each edge's effect from gradients"),
    Term("faithfulness", "the share of the model's metric that is kept, from 0 with all ablated to 1 with none"),
    Term("firing", "one head attending from one token to another", _CIRCUITS),
    Term("FVU", "the share of variance that is not reconstructed"),
    Term("identity branch", "the features that are trained to say which work it is", _DICTIONARIES),
    Term("KL", "how far one next-token distribution is from another, in nats; 0 is the same"),
    Term("logit difference", "the answer's logit less the contrast's"),
    Term("logit lens", "reading a layer's residual stream as if it were the last"),
    Term("medoid", "the member of a cluster that is nearest to all the others"),
    Term("normalised logit difference", "the change as a share of the gap between the clean and the corrupt run"),
    Term("OV circuit", "what a head writes for the token that it attends to"),
    Term("performer", "who or what made a rendition, such as the translator or the speaker", _DICTIONARIES),
    Term("perplexity", "the exponential of the mean loss for a token; lower is more predictable"),
    Term("QK circuit", "how a head scores a key for a query"),
    Term("rendition", "one version of a work, such as one translation of a verse", _DICTIONARIES),
    Term("signal", "the part of an earlier component's output that makes a head attend where it does", _CIRCUITS),
    Term("TF-IDF", "a classifier of word counts, which sees no activations"),
    Term("variation branch", "the features that are left for how a work is rendered", _DICTIONARIES),
    Term("work", "the thing that stays the same between renditions, such as a verse", _DICTIONARIES),
)


@dataclass(frozen=True)
class Definitions:
    terms: Sequence[Term]
    template: ClassVar[str] = "definitions"

    def terminal(self) -> RenderableType:
        return literal(" ".join(f"{one.name[0].upper()}{one.name[1:]}: {one.meaning}." for one in self.terms), "dim")


def with_definitions(blocks: Sequence[Block], analyzer: str, together: int = 0) -> list[Block]:
    """The terms of the first blocks, so many, are defined `together` after them. A block may define a term itself."""
    left = [term for term in TERMS if not term.only_in or analyzer in term.only_in]

    def defined(groups: list[Sequence[Block]]) -> Iterator[Block]:
        for group in groups:
            words = " ".join(map(_words, group))
            used = [term for term in left if re.search(rf"(?<![\w-]){re.escape(term.name)}s?\b", words, re.IGNORECASE)]
            left[:] = [term for term in left if term not in used]
            for block in group:
                yield (
                    replace(block, blocks=[*defined([[one] for one in block.blocks])])
                    if isinstance(block, Fold) and block.in_terminal
                    else block
                )
            captions = " ".join(getattr(block, "caption", "") for block in group)
            if new := [
                one
                for one in used
                if not re.search(rf"\b{re.escape(one.name)}(:| is (the|how|\())", captions, re.IGNORECASE)
            ]:
                yield Definitions(new)

    return [*defined([blocks[:together], *([block] for block in blocks[together:])])]


def _words(block: Block) -> str:
    """What interp wrote in it, without the user's tokens or a heading's names."""
    if block.template == "heading":
        return ""
    own = [getattr(block, name, "") for name in ("text", "title", "caption", "y_label", "x_label")]
    columns = getattr(block, "columns", ()) if block.template == "table" else ()
    return re.sub(r'"[^"]*"|`[^`]*`', "", " ".join(map(str, (*own, *columns))))
