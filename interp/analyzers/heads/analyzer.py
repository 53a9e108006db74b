"""The settings of `heads`, and which heads it looks into."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from interp.analyzers.base.settings import Names, checked
from interp.analyzers.heads.circuits import composition, matched, written
from interp.analyzers.heads.scores import Scores, head_scores, random_rows
from interp.analyzers.heads.view import HeadFindings, HeadsFindings, HeadsResult, PromptPatterns
from interp.engine import Model, Prompt, Site, Tokenized
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.report import AttentionPatterns

_MOST_PROMPTS, _MATCHED_TOKENS = 4, 24


@checked
@dataclass(frozen=True, kw_only=True)
class Heads:
    """Attention heads: patterns to look at, induction and other scores, OV and QK circuits, and composition."""

    heads: Names | None = None
    """Those to look into, such as `9.9,5.1`. By default the top one by each score."""
    length: Annotated[int, Field(ge=2)] = 50
    """Of the random sequence that is repeated for the scores."""
    draws: PositiveInt = 4
    """How many random sequences."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "heads"
    result_type: ClassVar[type] = HeadsResult

    @torch.no_grad()
    def run(self, model: Model, prompts: Sequence[Prompt]) -> HeadsResult:
        tokenized = model.tokenize(prompts)
        model.resolve("pattern.*")
        if not model.causal:
            raise InterpError(f"{model.name} is not a causal language model. Capture 'pattern.*', which draws itself.")
        named = self._named(model)
        with progress_bar(3, "heads", "step") as bar:
            repeated, plain = random_rows(model, self.draws, self.length, self.seed)
            scores, control = head_scores(model, repeated, plain)
            bar.update()
            chosen = named or _best(scores)
            patterns = [_patterns(model, prompt, chosen) for prompt in tokenized[:_MOST_PROMPTS]]
            bar.update()
            heads = _looked_into(model, tokenized[0], chosen)
        findings = HeadsFindings(scores, control, repeated, heads, patterns, model.d_model**-0.5)
        return HeadsResult.of(self, model, tokenized, findings)

    def _named(self, model: Model) -> list[Site]:
        names = [self.heads] if isinstance(self.heads, str) else self.heads or ()
        for name in (name for name in names if not re.fullmatch(r"(z\.)?-?[0-9]+\.[0-9]+", name)):
            raise InterpError(f"{name!r} is not a head. Head 6 of layer 9 is '9.6'.")
        return model.resolve([f"pattern.{name.removeprefix('z.')}" for name in names]) if names else []


def _best(scores: Scores) -> list[Site]:
    tops = (divmod(int(np.nanargmax(own)), own.shape[1]) for own in reversed(scores.values()))
    return [Site("pattern", *top) for top in dict.fromkeys(tops)]


def _name(site: Site) -> str:
    return f"{site.layer}.{site.head}"


def _patterns(model: Model, prompt: Tokenized, chosen: list[Site]) -> PromptPatterns:
    """Of every head, or only of the chosen ones if a page has no room for all."""
    layers = model.resolve("pattern.*")
    every = [Site("pattern", site.layer, head) for site in layers for head in range(model.head_count(site))]
    fits = len(every) <= AttentionPatterns.room(len(prompt))
    acts, kept = model.capture(prompt, layers if fits else chosen), every if fits else chosen
    weights = torch.stack([acts[site][0] for site in kept]).cpu().double().numpy().round(4)
    return PromptPatterns([*map(_name, kept)], weights)


def _looked_into(model: Model, prompt: Tokenized, chosen: list[Site]) -> list[HeadFindings]:
    weights = model.weights
    reasons = {site: weights.why_not("q", site.layer) or weights.why_not("logits") for site in chosen}
    found = {site: HeadFindings(_name(site), reason) for site, reason in reasons.items()}
    if clear := [site for site in chosen if not reasons[site]]:
        sites = {f"{kind}.{site.layer}" for site in clear for kind in ("pattern", "v", "z")}
        acts, ids = (
            model.capture(prompt, [*sorted(sites), "resid_post.-1"]),
            [*dict.fromkeys(prompt.ids)][-_MATCHED_TOKENS:],
        )
        tokens, embeddings = model.vocabulary.tokens(ids, alone=True), model.embeddings(ids)
        for site, composed in zip(clear, composition(model, clear), strict=True):
            scores = matched(weights.attention(site.layer or 0), site.head or 0, embeddings)
            found[site] = HeadFindings(_name(site), None, written(model, site, acts), tokens, scores, composed)
    return list(found.values())
