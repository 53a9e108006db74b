"""The features that a prompt activates in each branch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from interp.analyzers.base.result import Result
from interp.analyzers.dc_sae.dictionary import Dictionary
from interp.analyzers.dc_sae.findings import BranchGallery, TextExample
from interp.analyzers.dc_sae.gallery_view import gallery_blocks
from interp.analyzers.dc_sae.settings import BRANCHES
from interp.errors import InterpError, counted
from interp.report import Block, Fold, Note, ShadedRow, ShadedTokens, Sound, Sounds, Verdict, join_tokens, number
from interp.store import Omittable

_SHOWN = 8
_STEPS = 64
"""A sound's frames are drawn as at most so many steps."""


@dataclass(frozen=True)
class ActiveFeature:
    """A feature's peak in a prompt, and its value at every position but those that are skipped."""

    feature: int
    branch: str
    activation: float
    position: int
    values: list[float | None]


@dataclass(frozen=True, kw_only=True)
class ActiveFeatureFindings:
    features: list[list[ActiveFeature]]
    error: list[float]
    held_out_fvu: Omittable[float] = None
    chosen: Literal["strongest", "given"]
    galleries: list[BranchGallery]


@torch.no_grad()
def active_features(
    dictionary: Dictionary, x: Tensor, skip: int, top: int, given: list[int] | None
) -> tuple[list[ActiveFeature], float]:
    """Of one prompt's `[position, d]`: each branch's strongest features, or those `given`, and the error."""
    if x.shape[1] != (d := len(dictionary.bias)):
        raise InterpError(f"This DC-SAE reads vectors of width {d}, but its site has width {x.shape[1]} in this model.")
    if len(x) <= skip:
        raise InterpError(
            f"This DC-SAE was not trained on a prompt's first {counted(skip, 'position')}. Give a longer prompt."
        )
    code = dictionary.encode(x := x[skip:])
    peaks = torch.zeros(dictionary.width).scatter_reduce(0, code.latents.flatten(), code.values.flatten(), "amax")
    ranked = [own[peaks[own].argsort(descending=True, stable=True)[:top]] for own in torch.arange(len(peaks)).chunk(2)]
    features = []
    for feature in given or [feature for feature in torch.cat(ranked).tolist() if peaks[feature] > 0]:
        values = (code.values * (code.latents == feature)).sum(1)
        branch, position = BRANCHES[2 * feature // len(peaks)], skip + int(values.argmax())
        features.append(
            ActiveFeature(feature, branch, float(values.max()), position, [*[None] * skip, *values.tolist()])
        )
    error = (x - dictionary.decode(code)).square().sum() / (x - dictionary.bias).square().sum()
    return features, float(error)


class DCSAEResult(Result[ActiveFeatureFindings]):
    """`features[prompt]` lists that prompt's features, and `galleries` holds their examples."""

    def records(self) -> list[dict[str, Any]]:
        """A row for each feature of each prompt, and for each example."""
        rows = [
            {"prompt": index} | {key: getattr(one, key) for key in ("feature", "branch", "activation", "position")}
            for index, features in enumerate(self.found.features)
            for one in features
        ]
        return rows + [
            {"feature": gallery.feature, "branch": gallery.branch, "activation": one.peak, "example": kind}
            | {key: getattr(one, key) for key in ("work", "rendition", "performer", "clip") if hasattr(one, key)}
            | ({"text": join_tokens(one.tokens)} if isinstance(one, TextExample) else {})
            for gallery in self.found.galleries
            for kind, examples in (("top", gallery.top), ("random", gallery.random))
            for one in examples
        ]

    def findings(self) -> list[Block]:
        prompts = [list(self._prompt(index)) for index in range(len(self.found.features))]
        first, rest = ([block for one in part for block in one] for part in (prompts[:_SHOWN], prompts[_SHOWN:]))
        more: list[Block] = [Note(f"Its page, and `to_frame()`, have all {len(prompts)} prompts."), Fold("More", rest)]
        galleries = [block for gallery in self.found.galleries for block in gallery_blocks(gallery)]
        if not prompts:
            named = ", ".join(f"{one.branch} feature {one.feature}" for one in self.found.galleries)
            opening = Verdict(None, f"The strongest examples in the corpus, beside random ones, of {named}.")
            return [opening.showing(*galleries), *galleries]
        if self.found.chosen == "strongest":
            galleries = [Fold("Where these features are active in the corpus", galleries)]
        return [self._verdict().showing(*prompts[0]), *first, *(more if rest else []), *galleries]

    def _verdict(self) -> Verdict:
        top = {one.branch: one for one in sorted(self.found.features[0], key=lambda one: one.activation)}
        strongest = [f"{key} feature {top[key].feature} ({top[key].activation:.2f})" for key in BRANCHES if key in top]
        return Verdict(None, f"The strongest on the first prompt: {' and '.join(strongest) or 'no feature is active'}.")

    def _prompt(self, index: int) -> Iterator[Block]:
        tokens, features = self.prompts[index].get("tokens"), self.found.features[index]
        limit = max((one.activation for one in features), default=None)
        for branch in BRANCHES:
            own, title = [one for one in features if one.branch == branch], f"Prompt {index}: {branch}"
            if own and tokens:
                rows = [ShadedRow(tokens, one.values, _label(one), _mark(one)) for one in own]
                yield ShadedTokens(rows, title, limit=limit)
            elif own:
                yield Sounds([Sound(_label(one), _steps(one.values)) for one in own], title, limit=limit)
        yield Note(
            f"The reconstruction's squared error is {number(self.found.error[index])} of what the bias alone leaves. "
            f"On held-out renditions the FVU was {number(self.found.held_out_fvu)}."
        )


def _label(feature: ActiveFeature) -> str:
    return f"feature {feature.feature:<6} {feature.activation:.3f}"


def _mark(feature: ActiveFeature) -> int | None:
    return feature.position if feature.activation else None


def _steps(values: list[float | None]) -> list[float]:
    stride = -(-len(values) // _STEPS)
    return [max(value or 0.0 for value in values[start : start + stride]) for start in range(0, len(values), stride)]
