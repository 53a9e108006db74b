"""The page of fitted directions."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from interp.analyzers.steering.contrast.directions import TOP
from interp.analyzers.steering.contrast.findings import (
    ContrastFindings,
    ContrastMetrics,
    ContrastTrial,
    LevelRelations,
    StrengthShift,
)
from interp.analyzers.steering.evaluation import cost_table
from interp.report import Block, Curve, Curves, Fold, Heatmap, Note, Table, number, with_interval
from interp.stats import Estimate


def contrast_report(found: ContrastFindings, settings: Mapping[str, Any]) -> list[Block]:
    metrics, own_metric = found.metrics, bool(settings["metric"])
    return [
        metrics.verdict.comparing(
            "The shift toward the answer on held-out prompts",
            {"the fitted direction": metrics.test["fitted"].effect.shift},
            {
                f"the best of {len(metrics.random_shifts)} random ones": max(metrics.random_shifts),
                "the best refit with pairs swapped": max(metrics.flipped_shifts),
            },
            "+.2f",
        ),
        Note(_summary(metrics, found.answers_given or own_metric)),
        _effects(metrics, own_metric),
        _response(metrics),
        cost_table({name: scores.cost for name, scores in metrics.test.items()}),
        *_layers(metrics),
        *(_levels(found.levels, metrics.between_levels) if metrics.between_levels else []),
        Fold("Every validation trial", [_trials(found.trials)]),
    ]


def _summary(fitted: ContrastMetrics, gap_given: bool) -> str:
    pairs = fitted.sizes
    left_out = f" {fitted.left_out} were left out, their group and template being in different parts."
    derived = (
        " No answers were given, so each pair's are the tokens that its positive prompt raises and lowers most: the "
        "prompts' own effect is then positive by construction."
    )
    return (
        f"Fitted on {pairs['train']} pairs, validated on {pairs['validation']} and tested on {pairs['test']}."
        f"{left_out if fitted.left_out else ''} Chosen on validation data: resid_post.{fitted.layer}, strength "
        f"{fitted.strength:g}.{'' if gap_given else derived}"
    )


def _effects(fitted: ContrastMetrics, own_metric: bool) -> Table:
    def spread(values: Sequence[float]) -> str:
        return f"{fmean(values):+z.2f} (from {min(values):+z.2f} to {max(values):+z.2f})"

    shifts = {name: with_interval(outcome.effect.shift, "+.2f") for name, outcome in fitted.test.items()}
    count = len(fitted.random_shifts)
    gap = "the metric that was given" if own_metric else "log p(answer) - log p(contrast), in nats"
    rows = [
        ["steering the negative prompts", "fitted direction", shifts["fitted"]],
        ["", "opposite sign", shifts["opposite"]],
        ["", f"{count} random directions", spread(fitted.random_shifts)],
        ["", f"{count} refits with pairs swapped at random", spread(fitted.flipped_shifts)],
        ["positive minus negative prompts", "as they are", with_interval(fitted.prompt_effect, "+.2f")],
        ["", "with the direction ablated", with_interval(fitted.ablated_effect, "+.2f")],
        ["", f"with {count} random changes as large", spread(fitted.randomly_ablated_effects)],
    ]
    return Table(
        ["", "", "change in the gap"],
        rows,
        "Effect on held-out pairs",
        f"The gap is {gap}. Intervals are 95%, over groups; 'from' gives a range.",
        marked=[0],
    )


def _response(fitted: ContrastMetrics) -> Curves:
    points = sorted([StrengthShift(Estimate(0.0, 0.0, 0.0), 0.0), *fitted.curve], key=lambda point: point.strength)
    strengths = [point.strength for point in points]
    curves = [
        Curve.of("fitted direction", strengths, [point.shift for point in points]),
        Curve("the prompts' own effect", [strengths[0], strengths[-1]], [fitted.prompt_effect.value] * 2, control=True),
    ]
    return Curves(curves, "strength", "change in the gap", "Effect against strength, on held-out pairs")


def _layers(fitted: ContrastMetrics) -> list[Block]:
    layers, words = fitted.by_layer, fitted.bag_of_words
    numbers, chosen = list(range(len(layers))), layers[fitted.layer]

    shares = ", ".join("-" if share is None else f"{share:.0%}" for share in chosen.top_shares)
    return [
        Note(
            f"At layer {fitted.layer} the direction tells held-out positive from negative prompts with an AUROC of "
            f"{with_interval(chosen.auroc)}; counts of tokens alone reach {with_interval(words)}. The top 1, 2, "
            f"4 and 8 singular vectors hold {shares} of the {fitted.sizes['train']} differences' energy."
        ),
        Curves(
            [
                Curve.of("direction", numbers, [layer.auroc for layer in layers]),
                Curve("counts of tokens", [0, numbers[-1]], [words.value] * 2, control=True),
            ],
            "layer",
            "AUROC",
            "Decodability, on held-out pairs",
            y_range=(0.0, 1.03),
        ),
        Curves(
            [Curve(f"top {count}", numbers, [one.top_shares[i] for one in layers]) for i, count in enumerate(TOP)],
            "layer",
            "share of the energy",
            "Dimensionality of the paired differences",
            "They are not centred. Few templates give few dimensions, whatever the model does.",
            y_range=(0.0, 1.03),
        ),
    ]


def _levels(levels: Sequence[str], between: LevelRelations) -> list[Block]:
    rows, columns = [f"{level} [{index}]" for index, level in enumerate(levels)], [f"[{i}]" for i in range(len(levels))]
    factors = [
        [factor, number(found.gain, "+.2f"), number(found.p, ".3f")]
        for factor, found in between.organisation.items()
        if found is not None
    ]
    counts = ", ".join(map(str, between.test_pairs))
    transfer = f"Each level's direction, at the chosen layer and strength. Test pairs by column: {counts}."
    organised = (
        "The mean cosine of directions that share the factor, minus that of the others; p is from shuffling its levels."
    )
    return [
        Heatmap(between.transfer, rows, columns, "fitted on \\ applied to", "Transfer: change in the gap", transfer),
        Heatmap(between.cosines, rows, columns, "level\\level", "Cosines between the levels' directions", limit=1.0),
        *(
            [Table(["factor", "gain in cosine", "p"], factors, "What the directions group by", organised)]
            if factors
            else []
        ),
    ]


def _trials(trials: Sequence[ContrastTrial]) -> Table:
    return Table.of(
        {
            "layer": trial.layer,
            "strength": f"{trial.strength:g}",
            "change in the gap": with_interval(trial.effect.shift, "+.2f"),
            "rise in perplexity": f"{trial.rise:+.1%}",
        }
        for trial in trials
    )
