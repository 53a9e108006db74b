"""Patchscopes (Ghandeharioun et al. 2024): the model itself reads a state, which is put into another prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from jaxtyping import Float
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from interp.analyzers.base.parallel import ParallelMap
from interp.analyzers.base.settings import checked
from interp.analyzers.lens.analyzer import LensReader, site_after
from interp.analyzers.lens.view import ComparedLensFindings, LensResult
from interp.engine import Model, Patch, Prompt, Replace, Replay, Site, Tokenized, Variant, locate
from interp.errors import InterpError

_IDENTITY = "cat -> cat\n1135 -> 1135\nhello -> hello\n?"


@checked
@dataclass(frozen=True, kw_only=True)
class Patchscopes:
    """Patchscopes: what the model makes of each layer's state, when that replaces a token of another prompt."""

    target: str | list[int] = _IDENTITY
    """The other prompt. By default three lines that each repeat a word, and a placeholder."""
    placeholder: int | str = -1
    """The target's token that is replaced: a position, or a substring, whose last token is taken."""
    layer: int | None = None
    """The target's layer that every state goes into. By default each goes into its own."""
    last: PositiveInt = 1
    """For how many of the prompt's last positions to record each layer's top token."""
    max_new_tokens: NonNegativeInt = 0
    """Also let the target go on for so many tokens, from the last position's state."""

    name: ClassVar[str] = "patchscopes"
    result_type: ClassVar[type] = LensResult

    def run(self, model: Model, prompts: Sequence[Prompt], spread: ParallelMap = map) -> LensResult:
        tokenized, layers, unembedding = model.tokenize(prompts), range(model.n_layers - 1), model.weights.unembedding()
        if not layers:
            raise InterpError(f"{model.name} has only one layer, whose state is its output.")
        spans = {"placeholder": self.placeholder} if isinstance(self.placeholder, str) else {}
        (target,) = model.tokenize(Prompt(self.target, spans=spans))  # type: ignore[arg-type]
        (at,) = locate("placeholder[-1]" if spans else self.placeholder, len(target), target.spans, "the target")
        sites = [Site("resid_post", layer if self.layer is None else model.layer(self.layer)) for layer in layers]

        def decode(states: Float[Tensor, "layer prompt position d_model"]) -> Tensor:
            by_layer = states.flatten(1, 2)[:, :, None].expand(-1, -1, len(target), -1)
            where = (torch.arange(len(target)) == at).expand(by_layer.shape[1], -1)
            with model.unedited():
                replay = Replay(model, [target] * len(where), sites)
                variants = [Variant([Patch(site, own, where)]) for site, own in zip(sites, by_layer, strict=True)]
                outputs = torch.stack(list(replay.outputs(variants)))
            return (outputs if replay.why_plain else unembedding.logits(outputs)).unflatten(1, states.shape[1:3])

        reader = LensReader(model, layers, decode, self.last)
        lenses, control = (
            one.read(tokenized, spread) for one in (reader, replace(reader, decode=unembedding.logits, last=1))
        )
        texts = [self._continued(model, one, target, at, sites) for one in tokenized] if self.max_new_tokens else None
        return LensResult.of(self, model, tokenized, ComparedLensFindings(reader.labels, lenses, control, texts))

    def _continued(self, model: Model, prompt: Tokenized, target: Tokenized, at: int, sites: list[Site]) -> list[str]:
        states, texts = model.capture(prompt, [*map(site_after, range(len(sites)))], at=-1), []
        for site, state in zip(sites, states.values(), strict=True):
            with model.unedited(), model.edit(Replace(site, state[0], at=at)):
                texts += model.generate(target, max_new_tokens=self.max_new_tokens).text
        return texts
