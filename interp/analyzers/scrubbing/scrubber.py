"""Evaluates the tree: every path gets its own donor.

The residual is a sum, so what a node reads is that of one random donor, plus, for each claimed parent, its
scrubbed output minus its output on that donor.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from interp.analyzers.scrubbing.classes import AlignedPrompts
from interp.analyzers.scrubbing.hypothesis import BoundClaim, feeds
from interp.engine import Model, Replace, Site

Rows = NDArray[np.int64]
Outputs = dict[Site, Tensor]
"""For each part of a node, a tensor laid out like a capture of that site."""


class Scrubber:
    """Scrubs the prompts of one layout. `rows` are indexes among them, and may repeat."""

    def __init__(
        self, model: Model, roots: Sequence[BoundClaim], layout: AlignedPrompts, random: np.random.Generator
    ) -> None:
        self._model, self._roots, self._layout, self._random = model, roots, layout, random
        self._final = Site("resid_post", model.n_layers - 1)
        nodes = [node for root in roots for node in root.walk()]
        sites = [part for node in nodes for part in node.parts]
        sites += [_input(part) for node in nodes if node.parents for part in node.parts]
        self._plain = model.capture([example.clean for example in layout.examples], [*sites, self._final])

    def unscrubbed(self, rows: Rows) -> Float[Tensor, "row d_model"]:
        """The last residual at the last position."""
        return self._plain[self._final][rows, -1]

    def scrubbed(self, rows: Rows, rest: Rows, control: bool) -> Float[Tensor, "row d_model"]:
        """The same under the hypothesis or, as its `control`, with the same tree and every donor drawn at random.

        `rest` are the donors of the output's unclaimed parents.
        """
        parents = {root: self._outputs(root, rows, control) for root in self._roots}
        return self._stream(self._final, rest, parents)[:, -1]

    def _outputs(self, node: BoundClaim, rows: Rows, control: bool) -> Outputs:
        donors = (self._layout.anyone if control else self._layout.donors[node]).draw(rows, self._random)
        if not node.parents:
            return {part: self._plain[part][donors] for part in node.parts}
        rest = self._layout.anyone.draw(donors, self._random)
        parents = {parent: self._outputs(parent, donors, control) for parent in node.parents}
        return {part: self._recomputed(part, rest, parents) for part in node.parts}

    def _recomputed(self, part: Site, rest: Rows, parents: dict[BoundClaim, Outputs]) -> Tensor:
        def read(into: str | None, sites: list[Site]) -> Outputs:
            feeding = {
                parent: {writer: value for writer, value in outputs.items() if feeds(self._model, writer, part)}
                for parent, outputs in parents.items()
                if parent.claim.into in (None, into)
            }
            return self._run({_input(part): self._stream(_input(part), rest, feeding)}, sites)

        if all(parent.claim.into is None for parent in parents):
            return read(None, [part])[part]
        projections: Outputs = {}
        for into in "qkv":
            projections |= read(into, [Site(into, part.layer)])
        return self._run(projections, [part])[part]

    def _stream(
        self, site: Site, rest: Rows, parents: dict[BoundClaim, Outputs]
    ) -> Float[Tensor, "row position d_model"]:
        stream = self._plain[site][rest]
        for parent, outputs in parents.items():
            positions = sorted(set(self._layout.positions[parent]))
            positions = [p for p in positions if site != self._final or p == stream.shape[1] - 1]
            for part, output in outputs.items():
                change = (output - self._plain[part][rest])[:, positions]
                if part.kind == "z" and part.layer is not None:
                    attention, z = self._model.weights.attention(part.layer), self._plain[part][rest][:, positions]
                    change = attention.change(z, change)[:, :, sorted(parent.parts[part])].sum(-2)
                stream[:, positions] += change.to(stream)
        return stream

    def _run(self, inputs: Outputs, sites: list[Site]) -> Outputs:
        """`inputs` are all that `sites` depend on, so the tokens fed only set the shape."""
        prompts = [self._layout.examples[0].clean] * len(next(iter(inputs.values())))
        with self._model.edit([Replace(str(site), value) for site, value in inputs.items()]):
            acts = self._model.capture(prompts, sites)
        return {site: acts[site] for site in sites}


def _input(part: Site) -> Site:
    return Site("resid_pre" if part.kind == "z" else "mlp_in", part.layer)
