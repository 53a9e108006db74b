"""`interp fit probe-transfer`: moves a linear probe to another model, using paired texts and no labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from interp.analyzers.base.data import Data, require_model
from interp.analyzers.base.functions import Function
from interp.analyzers.base.resuming import depends_on
from interp.analyzers.base.settings import checked
from interp.analyzers.probes.data.examples import SPANS, Example, activations_of, choose_sites, digest, visible
from interp.analyzers.probes.data.labelling import COLUMNS, Label, Labelling
from interp.analyzers.probes.data.partition import Partition
from interp.analyzers.probes.evaluation.cross_validation import CrossValidation
from interp.analyzers.probes.probe.findings import ProbeFindings
from interp.analyzers.probes.probe.fitted import FittedProbe, has_seen
from interp.analyzers.probes.probe.polynomials import ProbeSearch
from interp.analyzers.probes.probe.readouts import Readout
from interp.analyzers.probes.probe.view import ProbeResult
from interp.analyzers.probes.transfer.fitted import (
    FittedTransfer,
    LabelledTransferMetrics,
    MapScore,
    PairsScore,
    ProbeOrigin,
    TransferFindings,
    TransferMetrics,
)
from interp.analyzers.probes.transfer.quotient import Affine, Ridge, r_squared, through, visible_basis
from interp.engine import Model, load
from interp.errors import InterpError
from interp.stats import Ints

_PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
_FEWEST_GROUPS = 12
_DRAWS = 10
"""Of each random control. They are cheap, and vary so much that the interval of three would span nearly everything."""
_LOW_COVERAGE, _LOW_R2 = 0.8, 0.5


@checked
@dataclass(frozen=True, kw_only=True)
class ProbeTransfer:
    """Moves a linear probe to this model through the part of the state that a bank of probes can see."""

    probe: FittedProbe | Path
    """The fitted probe to move, or its folder."""
    source: Model | str | None = None
    """The model that the probe was fitted on; by default loaded by the name that the probe records."""
    bank: tuple[FittedProbe | Path, ...] = ()
    """Linear probes on the same site, which span the quotient. By default the probe alone."""
    site: str | None = None
    """Of this model; by default the residual at the same relative depth."""
    penalty: PositiveFloat | None = None
    """Of the ridge map, relative; by default the best on the validation set from 1e-4 to 10."""
    positive: tuple[Label, ...] | Label | None = None
    """A column `label` is optional, and serves only to score the moved probe."""
    chat: bool | None = None
    """By default as the probe was fitted."""
    answer_from: Function | None = None
    """The function that the probe was fitted with, if it reads only until the answer: a function is not saved."""
    seed: NonNegativeInt = 0
    check_model: bool = True

    name: ClassVar[str] = "probe-transfer"
    artifact_type: ClassVar[type] = FittedTransfer
    result_type: ClassVar[type] = ProbeResult

    def fit(self, model: Model | None, data: Any) -> FittedTransfer:
        target, data = require_model(model, "as the target of the transfer"), Data.of(data)
        probe, bank = self._probes()
        origin = load(self.source or probe.model["name"], **({} if self.source else _as_fitted(probe)))
        depends_on(origin)
        for one in (probe, *bank):
            one.check_use(origin)
        rows = [row.cells for row in data.rows(COLUMNS)]
        if not all(isinstance(row["text"], str) for row in rows) and origin.tokenizer is not target.tokenizer:
            raise InterpError("Two models are paired on plain texts. Token ids mean nothing to another tokenizer.")
        labelled = any("label" in row for row in rows)
        labelling = self._labelling(probe, all(SPANS in row for row in rows))
        ours, theirs = (_examples(labelling, one, data, labelled) for one in (target, origin))
        partition = Partition.of(ours)
        if (count := len(set(partition.groups))) < _FEWEST_GROUPS:
            raise InterpError(f"Too few texts: there are {count} groups to pair, and a map needs hundreds.")
        training, validation, test = partition.three_ways(self.seed, labelled)
        site = self._site(target, origin, probe)
        states, wanted = _pooled(target, site, ours, probe), _pooled(origin, probe.scorer.sites[0], theirs, probe)

        fitted = np.concatenate([training, validation])
        weight, bias = probe.direction, float(probe.tensors["readout.bias"][0])
        basis, truth = visible_basis(torch.stack([one.direction for one in bank])), wanted @ weight + bias
        penalty = self.penalty or _best_penalty(states, wanted @ basis.T, training, validation)
        mover = _Mover(states, wanted, weight, bias, penalty)

        def figures(*moves: tuple[Affine, float]) -> MapScore:
            scores = [r_squared(truth[test], moved(states[test])[:, 0]) for moved, _ in moves]
            return MapScore(coverage=fmean(coverage for _, coverage in moves), r2=fmean(scores))

        random = np.random.default_rng(self.seed)
        moved, coverage = mover.move(basis, fitted)
        floors = {
            "shuffled_pairs": [mover.move(basis, fitted, random.permutation(fitted)) for _ in range(_DRAWS)],
            "random_basis": [
                mover.move(visible_basis(torch.from_numpy(random.normal(size=basis.shape))), fitted)
                for _ in range(_DRAWS)
            ],
        }
        others = [one.direction for one in bank if not torch.equal(one.direction, weight)]
        if 0 < len(others) < len(bank):
            floors["left_out"] = [mover.move(visible_basis(torch.stack(others)), fitted)]
        order, counts = random.permutation(fitted), [n for n in (16 * 4**i for i in range(8)) if n < len(fitted)]
        metrics = TransferMetrics(
            **vars(figures((moved, coverage))),
            rank=len(basis),
            penalty=mover.penalty,
            map_controls={name: figures(*floor) for name, floor in floors.items()},
            by_pairs=[PairsScore(n, figures(mover.move(basis, order[:n])).r2) for n in (*counts, len(fitted))],
            sizes={"train": len(training), "validation": len(validation), "test": len(test)},
        )
        cautions = [*partition.cautions, *_doubts(metrics)]
        if labelled:
            seen = has_seen(probe, "texts", [digest(ours[index].identity) for index in test])
            seen |= has_seen(probe, "groups", [digest(ours[index].group or "") for index in test])
            unseen = test[~seen.numpy()]
            if len(set(partition.labels[unseen])) < 2:
                cautions.append(
                    "The probe was fitted on these test texts, or on groups of their names, so there is no AUROC. Give "
                    "it other texts."
                )
            else:
                cross_validation = CrossValidation(partition, [(fitted, unseen)], self.seed)
                controls = {"source": truth[unseen], **_trained(cross_validation, states, training, validation)}
                controls |= {
                    name: torch.stack([one(states[unseen])[:, 0] for one, _ in floors[name]])
                    for name in ("shuffled_pairs", "random_basis")
                }
                ends = [_read(probe, example).stop for example in ours]
                controls["length"] = cross_validation.of_length(ends)
                controls["tfidf"] = cross_validation.of_text(visible(target, ours, ends))
                scores = moved(states[unseen])[:, 0].numpy()
                board, balance = (
                    cross_validation.board(scores, scores > 0, controls),
                    partition.counted(test=unseen).balance,
                )
                metrics = LabelledTransferMetrics(**vars(metrics), **vars(board), balance=balance)

        ones = weight.new_ones(1)
        readout = {"weight": moved.matrix.T, "bias": moved.shift, "mix": ones, "offset": ones.new_zeros(())}
        findings = TransferFindings(
            metrics=metrics,
            reads=replace(probe.found.reads, sites=[site], chat=labelling.chat),
            kind="linear",
            source=ProbeOrigin(origin.describe(), probe.scorer.sites[0]),
        )
        tensors = FittedProbe.named(Readout(readout, "last"))
        tensors |= {name: tensor for name, tensor in probe.tensors.items() if name.startswith("seen.")}
        return FittedTransfer.of(self, target, findings, sites=site, tensors=tensors, cautions=cautions)

    def _probes(self) -> tuple[FittedProbe, list[FittedProbe]]:
        probe: FittedProbe[ProbeFindings] = FittedProbe.given(self.probe, "probe", self.check_model)
        bank: list[FittedProbe[ProbeFindings]] = [FittedProbe.given(one, "bank", self.check_model) for one in self.bank]
        for one in (probe, *bank):
            one.direction  # noqa: B018  (refuses all but a linear probe)
            reads = [(p.scorer.sites[0], p.scorer.readout.pool) for p in (probe, one)]
            if reads[0] != reads[1]:
                raise InterpError(
                    "A bank's probes must read one site with one pool, and these read "
                    f"{' and '.join(f'{site} ({pool})' for site, pool in reads)}. Fit them with the same `layers`."
                )
        if probe.scorer.readout.pool == "max":
            raise InterpError("Two models are paired on last or mean states, and this probe takes the maximum.")
        return probe, bank or [probe]

    def _labelling(self, probe: FittedProbe, have_spans: bool) -> Labelling:
        """The texts are divided as the probe's own were."""
        reads = probe.found.reads
        if reads.until_answer and reads.answer_from and self.answer_from is None and not have_spans:
            raise InterpError(
                "This probe reads until the answer, which a function found, and a function is not saved. Give it "
                "again, as the setting `answer_from`."
            )
        return Labelling(
            positive=self.positive,
            chat=reads.chat if self.chat is None else self.chat,
            think_tags=reads.think_tags and tuple(reads.think_tags),
            answer_marker=None if self.answer_from else reads.answer_marker,
            answer_from=self.answer_from,
        )

    def _site(self, target: Model, origin: Model, probe: FittedProbe) -> str:
        site = origin.resolve(probe.scorer.sites[0])[0]
        depth = 1.0 if site.layer is None else (site.layer + 1) / origin.n_layers
        found = choose_sites(target, [self.site] if self.site else None, lambda n: [max(round(depth * n) - 1, 0)])
        if len(found) > 1:
            raise InterpError(f"`site` is one site of the target, and {self.site!r} is {len(found)}.")
        return found[0]


@dataclass(frozen=True)
class _Mover:
    states: Tensor
    """The target's."""
    wanted: Tensor
    """The source's."""
    weight: Tensor
    bias: float
    penalty: float
    _ridges: dict[bytes, Ridge] = field(default_factory=dict)

    def _ridge(self, rows: Ints) -> Ridge:
        """The controls share one factorisation."""
        if (key := rows.tobytes()) not in self._ridges:
            self._ridges[key] = Ridge(self.states[rows])
        return self._ridges[key]

    def move(self, basis: Tensor, rows: Ints, partners: Ints | None = None) -> tuple[Affine, float]:
        """The probe as a function of the target's state, and its coverage."""
        wanted = self.wanted[rows if partners is None else partners]
        probe, coverage = through(basis, self.weight, self.bias, wanted)
        return self._ridge(rows).fit(wanted @ basis.T, self.penalty).then(probe), coverage


def _examples(labelling: Labelling, model: Model, data: Data, labelled: bool) -> list[Example]:
    if data.store is not None:
        raise InterpError("A transfer runs both models on the same texts, so give it those rather than a store.")
    if labelled:
        return labelling.examples(model, data)[0]
    return labelling.unlabelled(model, data, list(data.rows(COLUMNS)), generate=False)


def _read(probe: FittedProbe, example: Example) -> range:
    end = example.before_answer if probe.found.reads.until_answer else len(example.ids)
    return range(probe.scorer.first_read(len(example.spans.prompt)), end)


def _best_penalty(states: Tensor, z: Tensor, training: Ints, validation: Ints) -> float:
    ridge = Ridge(states[training])
    return min(_PENALTIES, key=lambda p: float((ridge.fit(z[training], p)(states[validation]) - z[validation]).norm()))


def _as_fitted(probe: FittedProbe) -> dict[str, Any]:
    return {key: probe.model[key] for key in ("revision", "bos") if probe.model.get(key) is not None}


def _pooled(model: Model, site: str, examples: Sequence[Example], probe: FittedProbe) -> Tensor:
    spans = [_read(probe, example) for example in examples]
    if empty := next((example for example, span in zip(examples, spans, strict=True) if not span), None):
        raise InterpError(f"{empty.where} leaves the probe no token to read in {model.name}. Remove it.")
    last = probe.scorer.readout.pool == "last"
    states = activations_of(model, [site], examples, spans)
    return states.reduced(lambda own: own[-1, 0] if last else own.mean(0)[0]).double()


def _trained(cross_validation: CrossValidation, states: Tensor, training: Ints, validation: Ints) -> dict[str, Any]:
    """A linear probe given the target's labels, and the same with the labels permuted."""
    labels, scores = cross_validation.partition.labels, []
    for given in (labels, *cross_validation.shuffled_labels(_DRAWS, training, validation)):
        found = ProbeSearch().best(states, torch.from_numpy(given), training, validation)
        scores.append(
            np.zeros(len(cross_validation.held)) if found is None else found(states[cross_validation.held]).numpy()
        )
    return {"ceiling": scores[0], "permuted": np.stack(scores[1:])}


def _doubts(metrics: TransferMetrics) -> list[str]:
    doubts = []
    if metrics.coverage < _LOW_COVERAGE:
        doubts.append(f"The bank covers only {metrics.coverage:.0%} of this probe. Add the probe itself to `bank`.")
    if not metrics.r2 >= _LOW_R2:
        doubts.append(
            f"The moved probe's held-out R² against the source's scores is only {metrics.r2:.2f}: this model may "
            "not hold the concept at that site, or there are too few paired texts."
        )
    return doubts
