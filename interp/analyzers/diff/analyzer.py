"""`diff`: a model against its base, beside a random change of the same size."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeInt

from interp.analyzers.base.guards import WITHOUT_ADAPTERS, other_version
from interp.analyzers.base.resuming import depends_on, resumable_call
from interp.analyzers.base.settings import checked
from interp.analyzers.diff.passes import Drift, Version, VersionScores, compare
from interp.analyzers.diff.view import (
    AnswerChange,
    ChangedPart,
    DiffFindings,
    DiffResult,
    GroupChange,
    LayerChange,
    PromptChange,
    ResetLayer,
    WorstToken,
)
from interp.engine import Model, OneDNNMatmul, Prompt, Tokenized, WeightChanges
from interp.errors import InterpError
from interp.stats import Floats, estimate_mean

_WORST, _TOKENS = 10, 6
_ROUNDING = 1e-5
"""A smaller relative change in the stream is float32's rounding, whose direction means nothing."""


@checked
@dataclass(frozen=True, kw_only=True)
class Diff:
    """Model diffing: where a model differs from its base, by token, by group of prompts and by layer."""

    base: Any = WITHOUT_ADAPTERS
    """The other model: a Hub name, a folder or a module. By default this one, with its PEFT adapters off."""
    controls: NonNegativeInt = 3
    """How many random changes of the weights, each as large as the real one."""
    reset: bool = True
    """Also give each changed layer in turn the base's weights, which costs a pass for each."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "diff"
    result_type: ClassVar[type] = DiffResult

    @torch.no_grad()
    def run(self, model: Model, prompts: Sequence[Prompt]) -> DiffResult:
        if model.modality != "text" or not model.causal:
            raise InterpError(f"diff compares next-token predictions, and {model.name} is not a causal language model.")
        tokenized, base = model.tokenize(prompts), other_version(model, self.base, "base")
        answered = [row for row, prompt in enumerate(tokenized) if prompt.prompt.answer is not None]
        depends_on(base)
        changes = WeightChanges(model, base)
        changed = [] if changes.why_fixed else changes.changed_layers
        seeds = np.random.SeedSequence(self.seed).generate_state(self.controls if changed else 0).tolist()
        randoms: list[Version] = [partial(changes.scrambled, seed) for seed in seeds]
        layers = changed if self.reset else []
        with OneDNNMatmul(model.device):
            answers = _answers(model, base, [tokenized[row] for row in answered], randoms)
            versions: list[Version] = [nullcontext, *randoms, *(partial(changes.reset, layer) for layer in layers)]
            found = compare(model, base, tokenized, versions, with_drift=1 + min(len(seeds), 1))

        lengths = [*map(len, tokenized)]
        kl, loss = (
            torch.stack([own.double().nanmean(1) for own in values.split(lengths, dim=1)], dim=1).numpy()
            for values in (found.kl, found.loss)
        )
        random, by_row = slice(1, 1 + len(seeds)), dict(zip(answered, answers, strict=True))
        each = [
            PromptChange(
                group=None if prompt.prompt.group is None else str(prompt.prompt.group),
                kl=kl[0, row],
                loss=loss[1, row],
                base_loss=loss[0, row],
                random_loss=loss[1:][random, row].mean() if seeds else None,
                answer=by_row.get(row),
            )
            for row, prompt in enumerate(tokenized)
        ]
        findings = DiffFindings(
            base=base.describe(),
            kl=[own.tolist() for own in found.kl[0].split(lengths)],
            mean_kl=estimate_mean(kl[0], seed=self.seed),
            random_kl=kl[random].mean(1).tolist(),
            per_prompt=each,
            groups=self._groups(each),
            worst=_worst(model, found, tokenized),
            weights={name: _relative([sizes]) for name, sizes in changes.sizes.items()},
            parts=_parts(changes),
            layers=_layers(model, changes, found.drifts, sum(lengths) - len(lengths)),
            resets=_resets(layers, kl[0], kl[random.stop :], loss[1], loss[1 + random.stop :]),
            why_no_control=changes.why_fixed,
        )
        return DiffResult.of(replace(self, base=base), model, tokenized, findings)

    def _groups(self, prompts: list[PromptChange]) -> list[GroupChange]:
        groups: dict[str | None, list[PromptChange]] = defaultdict(list)
        for prompt in prompts:
            groups[prompt.group].append(prompt)
        return [GroupChange.of(name, own, self.seed) for name, own in groups.items()]


def _answers(model: Model, base: Model, prompts: list[Tokenized], randoms: list[Version]) -> list[AnswerChange]:
    def scores(which: Model) -> list[tuple[float, float | None]]:
        return [(one.answer_prob or 0.0, one.logit_diff) for one in which.predict(prompts)]

    def measured() -> list[AnswerChange]:
        with base.unedited():
            before = scores(base)
        controls = []
        for version in randoms:
            with version():
                controls.append([prob if gap is None else gap for prob, gap in scores(model)])
        random = np.mean(controls, axis=0).tolist() if controls else [None] * len(prompts)
        return [
            AnswerChange(*own, *theirs, one) for own, theirs, one in zip(scores(model), before, random, strict=True)
        ]

    return resumable_call(measured) if prompts else []


def _worst(model: Model, found: VersionScores, prompts: list[Tokenized]) -> list[WorstToken]:
    """The token of largest KL in each of the prompts that have the largest. A shared opening is listed once."""
    lengths, peaks, listed = [*map(len, prompts)], [], set()
    for row, own in enumerate(found.kl[0].split(lengths)):
        ids = prompts[row].ids
        for at in own.argsort(descending=True, stable=True).tolist():
            if (prefix := tuple(ids[: at + 1])) not in listed:
                listed.add(prefix)
                peaks.append((float(own[at]), row, at))
                break
    tops = found.top.split(lengths, dim=1)
    return [
        WorstToken(row, at, kl, *model.vocabulary.tokens(tops[row][:, at].tolist(), alone=True))
        for kl, row, at in sorted(peaks, reverse=True)[:_WORST]
        if kl > 0
    ]


def _relative(sizes: list[tuple[float, float]]) -> float:
    """NaN for a change to weights that were all zero."""
    change, before = (math.hypot(*(one[side] for one in sizes)) for side in (0, 1))
    return change / before if before else math.nan if change else 0.0


def _relative_by(changes: WeightChanges, group_of: Callable[[str], Hashable]) -> dict[Hashable, float]:
    """NaN for a group with a parameter that cannot be compared."""
    groups = defaultdict(list)
    for name, sizes in changes.sizes.items():
        groups[group_of(name)].append(sizes)
    unread = dict.fromkeys(map(group_of, changes.unread), math.nan)
    return {group: _relative(own) for group, own in groups.items()} | unread


def _parts(changes: WeightChanges) -> list[ChangedPart]:
    relative = _relative_by(changes, changes.part_of)
    layers = {changes.part_of(name): changes.layer_of(name) for name in changes.sizes}
    moved = {changes.part_of(name) for name, (change, _) in changes.sizes.items() if change}
    changed = [ChangedPart(part, layer, relative[part]) for part, layer in layers.items() if part in moved]
    return sorted(changed, key=lambda part: -np.nan_to_num(part.relative, nan=np.inf))


def _layers(model: Model, changes: WeightChanges, drifts: list[Drift], tokens: int) -> list[LayerChange]:
    readable = model.check() and not model.weights.why_not("logits") and drifts[0].difference.shape[1] == model.d_model

    def moved(drift: Drift) -> list[bool]:
        return (drift.relative > _ROUNDING * tokens).tolist()

    def read(drift: Drift) -> list[list[str]]:
        if not readable:
            return [[] for _ in drift.length]
        logits = model.weights.unembedding().promoted(drift.difference.to(model.device)).cpu()
        tops = logits.topk(min(_TOKENS, logits.shape[1])).indices.tolist()
        return [
            model.vocabulary.tokens(ids, alone=True) if own else [] for ids, own in zip(tops, moved(drift), strict=True)
        ]

    real, *random = drifts
    weights, has_direction = _relative_by(changes, changes.layer_of), moved(real)
    promoted, controls = read(real), read(random[0]) if random else None
    return [
        LayerChange(
            weights=weights.get(layer, 0.0),
            activations=float(real.relative[layer] / tokens),
            random_activations=float(random[0].relative[layer] / tokens) if random else None,
            shared=float(real.difference[layer].norm() / real.length[layer]) if has_direction[layer] else math.nan,
            promotes=promoted[layer],
            random_promotes=controls[layer] if controls else [],
        )
        for layer in range(model.n_layers)
    ]


def _resets(layers: list[int | None], kl: Floats, kls: Floats, loss: Floats, losses: Floats) -> list[ResetLayer]:
    scored = np.isfinite(loss)
    return [
        ResetLayer(
            layer,
            undone=1 - own.mean() / kl.mean() if kl.any() else math.nan,
            loss_change=(theirs - loss)[scored].mean() if scored.any() else math.nan,
        )
        for layer, own, theirs in zip(layers, kls, losses, strict=True)
    ]
