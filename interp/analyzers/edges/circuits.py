"""Edges and circuits as edits: values that `with model.edit(...)` accepts."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.counterfactual.means import donor_of
from interp.analyzers.counterfactual.pairs import make_pairs
from interp.analyzers.counterfactual.templates import lone_prompts
from interp.analyzers.counterfactual.units import UnitReader
from interp.analyzers.edges.candidates import read_candidate
from interp.analyzers.edges.graph import EdgeGraph
from interp.analyzers.edges.replacements import Replacement, ReplacementValues
from interp.analyzers.edges.routing import EdgeRouter, Tokens
from interp.analyzers.edges.units import keeping, sites_of
from interp.engine import At, Edit, Model, OneDNNMatmul, as_prompts
from interp.errors import InterpError


@dataclass(frozen=True, eq=False)
class AblateEdges:
    """`with model.edit(AblateEdges(["z.9.9->logits"], corrupt)):` ablates any set of edges in one pass.

    The corrupt prompts are run when `model.edit` is called, under the edits that are active by then.
    """

    edges: Collection[str] | Float[Tensor, "sender receiver"]
    """Names, or a mask laid out as in `EdgeGraph`, 1 where ablated. It may be fractional and require a gradient."""
    corrupt: Any = field(default=None, repr=False)
    """One input for each prompt of the call, or one for all. A `Prompt` that has a `corrupt` stands for that."""
    _: KW_ONLY
    replacement: Replacement = "corrupt"
    at: At | None = None
    """The positions at which the receivers are changed."""
    tokens: Tokens = "all"

    def edits(self, model: Model) -> list[Edit]:
        graph = EdgeGraph.of(model)
        mask = _as_mask(graph, self.edges)
        donors = _donors(UnitReader(model), self.corrupt, self.replacement, graph.sender_sites)
        return EdgeRouter(model, graph, model.weights.attention_layers(), mask, donors, "AblateEdges").edits(
            self.at, self.tokens
        )


@dataclass(frozen=True, eq=False)
class Circuit:
    """`with model.edit(Circuit(result.top(300), corrupt)):` ablates everything outside a circuit.

    Of edges, every other edge is ablated. Of heads, MLPs, neurons or features, every other one of those kinds is.
    """

    kept: Any
    """Edges, as names or as a mask that is 1 where kept; units, such as `["9.9", "5.5@S2", "mlp_out.0"]`; or the
    heads of an ACC++ result, its file, or one of its circuits."""
    corrupt: Any = field(default=None, repr=False)
    _: KW_ONLY
    replacement: Replacement = "corrupt"
    tokens: Tokens = "all"
    sae: Any = None
    """Whose features are meant."""

    def edits(self, model: Model) -> list[Edit]:
        edges, reader = self.kept, UnitReader.of(model, self.sae)
        empty = isinstance(edges, list | tuple | set | frozenset | dict) and not edges
        if not (empty or isinstance(edges, Tensor)):
            candidate = read_candidate(self.kept).on(reader)
            if candidate.importance is not None:
                raise InterpError(
                    f"This result ranks every {candidate.unit}, and a Circuit needs those to keep. Give a list of "
                    "them, such as `result.top(300)` of eap."
                )
            if candidate.kinds:
                donors = _donors(reader, self.corrupt, self.replacement, sites_of(candidate.kinds))
                return keeping(reader, candidate.kinds, candidate.units, donors, tokens=self.tokens)
            edges = candidate.edges
        graph = EdgeGraph.of(model)
        outside, donors = (
            1 - _as_mask(graph, edges),
            _donors(reader, self.corrupt, self.replacement, graph.sender_sites),
        )
        return EdgeRouter(model, graph, model.weights.attention_layers(), outside, donors).edits(tokens=self.tokens)


def _as_mask(graph: EdgeGraph, edges: Collection[str] | Tensor) -> Float[Tensor, "sender receiver"]:
    if not isinstance(edges, Tensor):
        return graph.mask(edges).float()
    if edges.shape != graph.exists.shape:
        raise InterpError(
            f"A mask over this model's edges is [sender, receiver] = {list(graph.exists.shape)}, "
            f"not {list(edges.shape)}. `EdgeGraph.of(model)` names its rows and columns."
        )
    if not edges.isfinite().all():
        raise InterpError("The mask over the edges contains NaN or infinity.")
    return edges if edges.is_floating_point() else edges.to(torch.float32)


def _donors(reader: UnitReader, corrupt: Any, replacement: Replacement, sites: list[str]) -> ReplacementValues:
    model = reader.model
    if replacement not in get_args(Replacement):
        raise InterpError(f"`replacement` is 'corrupt', 'mean' or 'zero', not {replacement!r}.")
    if replacement == "zero":
        return ReplacementValues()
    if corrupt is None:
        raise InterpError(f"replacement={replacement!r} needs the corrupt prompts. Give them, or replacement='zero'.")
    prompts = as_prompts(corrupt, model.vocabulary.pad_id)
    if any(prompt.corrupt is not None for prompt in prompts):
        donors = [donor_of(pair, "corrupt") for pair in make_pairs(model, prompts).kept]
    else:
        donors = model.tokenize(prompts)
    if replacement == "mean" and (lone := lone_prompts(donors)):
        raise InterpError(
            f"{len(lone)} of {len(donors)} prompts are alone in their template, the first being prompt {lone[0]}, so "
            "each would be its own mean. Give several of each length and span positions, or replacement='corrupt'."
        )
    with OneDNNMatmul(model.device):
        return (
            ReplacementValues.paired(reader, donors, sites)
            if replacement == "corrupt"
            else ReplacementValues.averaged(reader, donors, sites)
        )
