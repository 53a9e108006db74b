"""Activation patching of a model that predicts no next token: a classifier, an encoder, or a module of one's own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp.analyzers.base.resuming import resumable, resumable_loop
from interp.analyzers.counterfactual.metrics import Metric, MetricScorer, fields_needed
from interp.analyzers.counterfactual.pairs import Pair
from interp.analyzers.counterfactual.templates import template_sizes
from interp.analyzers.counterfactual.units import UnitReader
from interp.analyzers.patching.effects import PatchingFindings, PromptScores, summarise_effects
from interp.analyzers.patching.grid import Cell, Grid, check_roles, find_senders
from interp.analyzers.patching.settings import SweepSettings, chosen_metric, mean_sides, needs_corrupt
from interp.analyzers.patching.view import PatchingResult
from interp.engine import Ablate, Activations, Answers, Apply, Edit, Model, Prompt, Replace, Site, slices
from interp.errors import InterpError, suggest
from interp.progress import progress_bar

_MOST_INPUTS = 16


def patch_outputs(settings: SweepSettings, model: Model, prompts: Sequence[Prompt]) -> PatchingResult:
    """One ordinary pass for each patch, scored on the first tensor that the model returns."""
    sides = _sides(settings, model, prompts)
    grid = _grid(settings, model, sides["clean"])
    if model.modality == "text":
        _check_templates(settings, model, prompts, grid)
    receiving, donating = ("corrupt", "clean") if settings.direction == "denoising" else ("clean", "corrupt")
    mean_over = mean_sides(settings, prompts)
    means = _means(model, grid, [given for side in mean_over for given in sides[side]])
    scores = {side: np.empty(len(prompts)) for side in sides}
    patched = np.empty((len(prompts), len(grid.cells)))

    def patch_batch(rows: slice) -> None:
        score = _Score(model, chosen_metric(settings.metric, prompts), prompts[rows], sides["clean"][rows])
        for side, inputs in sides.items():
            scores[side][rows] = score(inputs[rows])
        donor = _donor(model, grid, sides[donating][rows]) if settings.replacement == "corrupt" else means

        def patched_score(cell: Cell) -> Any:
            with model.edit(_patch(grid, cell, donor)):
                return score(sides[receiving][rows])

        for index, found in enumerate(resumable(patched_score, grid.cells)):
            patched[rows, index] = found
            bar.update(rows.start * len(grid.cells) + (index + 1) * len(found) - bar.n)

    with progress_bar(patched.size, "activation-patching", " patches") as bar, torch.no_grad():
        resumable_loop(patch_batch, list(_batches(model, grid, sides["clean"])), [scores, patched])

    by_axis = patched.reshape(len(prompts), *map(len, grid.labels.values()))
    effects, cautions = summarise_effects(settings, PromptScores(scores["clean"], scores.get("corrupt"), by_axis))
    findings = PatchingFindings(
        **vars(effects),
        axes=list(grid.labels),
        labels=grid.labels,
        kind=grid.kind,
        frozen=[],
        mean_over=mean_over,
        corrupt_token_ids=None,
        dropped=[],
        why_plain="only causal language models can share work between patches",
    )
    return PatchingResult.of(settings, model, prompts, findings, cautions=cautions)


def _batches(model: Model, grid: Grid, inputs: list[Prompt]) -> Iterator[slice]:
    """A module of one's own is never padded, so inputs of several lengths are patched one at a time."""
    for rows in slices(len(inputs), _MOST_INPUTS):
        mask = model.capture(inputs[rows], grid.sites[0]).mask if model.modality == "tensor" else None
        yield from [rows] if mask is None or mask.all() else (slice(i, i + 1) for i in range(rows.start, rows.stop))


def _sides(settings: SweepSettings, model: Model, prompts: Sequence[Prompt]) -> dict[str, list[Prompt]]:
    for name in ("checkpoint", "drop_bad", "sae", "source", "noise_at"):
        if getattr(settings, name, None):
            raise InterpError(f"`{name}` works only with causal language models, and {model.name} is not one.")
    if getattr(settings, "window", 1) > 1:
        raise InterpError(f"`window` works only with causal language models, and {model.name} is not one.")
    for field in (
        *fields_needed(chosen_metric(settings.metric, prompts)),
        *["corrupt"] * needs_corrupt(settings, prompts),
    ):
        if lacking := [index for index, prompt in enumerate(prompts) if getattr(prompt, field) is None]:
            raise InterpError(
                f"Input {lacking[0]} has no {field}. Give each as interp.Prompt(clean, answer, contrast, corrupt), "
                "where the answer and the contrast are classes."
            )
    sides = {"clean": list(prompts)}
    if all(prompt.corrupt is not None for prompt in prompts):
        sides["corrupt"] = [Prompt(prompt.corrupt, spans=prompt.corrupt_spans) for prompt in prompts]
    return sides


def _grid(settings: SweepSettings, model: Model, inputs: list[Prompt]) -> Grid:
    grid = find_senders(UnitReader(model), settings.site)
    if settings.by is None:
        return replace(grid, places=[settings.at])
    if settings.at is not None:
        places: list[Any] = [settings.at] if isinstance(settings.at, int | str) else list(settings.at)
    elif settings.by == "span":
        raise InterpError("With this model, by='span' needs the spans named in `at`.")
    elif (mask := model.capture(inputs, grid.sites[0]).mask) is None or not mask.all():
        raise InterpError(f"by='position' needs '{grid.sites[0]}' to have the same positions for every input.")
    else:
        places = list(range(mask.shape[1]))
    return grid.split(settings.by, places)


def _check_templates(settings: SweepSettings, model: Model, prompts: Sequence[Prompt], grid: Grid) -> None:
    pairs = [Pair(index, one, None, Answers([], [])) for index, one in enumerate(model.tokenize(prompts))]
    if settings.by == "position":
        check_roles(pairs, [place for place in grid.places if isinstance(place, int)])
    if settings.replacement == "mean" and len(template_sizes([pair.clean for pair in pairs])) > 1:
        raise InterpError(
            "With this model, a mean replacement needs inputs of one length, with their spans at the same positions."
        )


def _donor(model: Model, grid: Grid, inputs: list[Prompt]) -> Activations | dict[Site, Tensor]:
    """The silence that pads a clip attends to it, and carries it on. To patch every position is to patch that too."""
    if model.modality != "audio" or grid.places != [None]:
        return model.capture(inputs, grid.sites)
    seen: dict[Site, list[Tensor]] = {site: [] for site in grid.sites}

    def keep(site: Site, value: Tensor) -> Tensor:
        seen[site].append(value.cpu())
        return value

    with model.edit([Apply(site, partial(keep, site)) for site in seen]):
        model.capture(inputs, grid.sites)
    return {site: torch.cat(parts) for site, parts in seen.items()}


def _means(model: Model, grid: Grid, inputs: list[Prompt]) -> dict[Site, Tensor]:
    if len(inputs) == 1:
        raise InterpError("The mean over one input is that input, so nothing would be ablated. Give several.")
    sums: dict[Site, Tensor] = {}
    for rows in slices(len(inputs), _MOST_INPUTS):
        acts = _donor(model, grid, inputs[rows])
        ragged = isinstance(acts, Activations) and acts.mask is not None and not acts.mask.all()
        for site in grid.sites:
            total = acts[site].cpu().double().sum(0, keepdim=True)
            if ragged or sums.get(site, total).shape != total.shape:
                raise InterpError("With this model, a mean replacement needs inputs of one length.")
            sums[site] = sums.get(site, 0) + total
    return {site: (total / len(inputs)).float() for site, total in sums.items()}


def _patch(grid: Grid, cell: Cell, donor: Activations | dict[Site, Tensor]) -> Edit:
    at = grid.places[cell.place]
    if not donor:
        return Ablate(cell.sender, at=at)
    return Replace(cell.sender, donor if isinstance(donor, Activations) else cell.own(donor[cell.site]), at=at)


class _Score:
    """Scores some prompts' outputs. A function of the user's is given the whole output, positions and all."""

    def __init__(self, model: Model, metric: Metric, prompts: Sequence[Prompt], clean: list[Prompt]) -> None:
        self._model, self._whole = model, callable(metric)
        if not self._whole and model.classes is None:
            raise InterpError(f"{model.name} has no head, and so no logits. Give `metric` a function of its output.")
        logits = self._logits(clean)
        answers = [Answers(*(self._classes(given, logits) for given in (p.answer, p.contrast))) for p in prompts]
        self._scorer = MetricScorer(model, metric, answers, logits)

    def __call__(self, inputs: list[Prompt]) -> Any:
        return self._scorer.of_logits(self._logits(inputs)).cpu().numpy()

    def _logits(self, inputs: list[Prompt]) -> Tensor:
        acts = self._model.capture(inputs, "output")
        if self._whole or (output := acts["output"]).ndim == 2:
            return acts["output"]
        if output.ndim != 3 or acts.mask is None or len(acts.mask) != len(output):
            raise InterpError(
                f"The output has shape {list(output.shape)}, not [input, class]. Give `metric` a function."
            )
        if self._model.modality != "text":
            return output[range(len(output)), acts.mask.sum(1) - 1]
        blank = getattr(self._model.tokenizer, "mask_token_id", None)
        if any(ids.count(blank) != 1 for ids in acts.token_ids):  # type: ignore[arg-type]
            raise InterpError("A masked language model is scored at its mask token, so each prompt needs exactly one.")
        return output[range(len(output)), [ids.index(blank) for ids in acts.token_ids]]  # type: ignore[arg-type]

    def _classes(self, given: Any, logits: Tensor) -> list[list[int]]:
        options = [] if given is None else given if isinstance(given, list) else [given]
        classes = [option if isinstance(option, int) else self._named(option) for option in options]
        if not self._whole and (wrong := [index for index in classes if not 0 <= index < logits.shape[-1]]):
            raise InterpError(f"There is no class {wrong[0]}: the model has {logits.shape[-1]}, counted from 0.")
        return [[index] for index in classes]

    def _named(self, name: str) -> int:
        model = self._model
        if "logits" in model.sites:
            if len(ids := model.vocabulary.encode(name)) != 1:
                raise InterpError(f"The answer {name!r} is {len(ids)} tokens, and a mask is filled by one.")
            return ids[0]
        labels = model.classes or {}
        found = [index for index, label in labels.items() if name in (label, *label.split(", "))]
        if len(found) == 1 or (not found and name.isdecimal()):
            return found[0] if found else int(name)
        if found:
            raise InterpError(f"The classes {found} are all called {name!r}; give one's number.")
        raise InterpError(f"The model has no class {name!r}.{suggest(name, labels.values())} A number works too.")
