"""A fit's report."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from interp.analyzers.dc_sae.evaluation import BranchScores, CodeScores, DCSAEMetrics, MetricsBesidePlain, PlainScores
from interp.analyzers.dc_sae.findings import BranchGallery, DCSAEFindings, FeatureSpread
from interp.analyzers.dc_sae.gallery_view import gallery_blocks
from interp.analyzers.dc_sae.scores import FIGURES
from interp.analyzers.dc_sae.settings import BRANCHES
from interp.analyzers.dc_sae.training import HISTORY
from interp.report import Block, Curve, Curves, Fold, Note, Table, Verdict, number, with_interval

_NAMES = {"plain": "plain TopK", "alpha-0": "no contrastive loss", "shuffled": "shuffled works"}
_POINTS = 60


def report(found: DCSAEFindings, history: Tensor) -> list[Block]:
    metrics = found.metrics
    models = {"DC-SAE": metrics, **{_NAMES[name]: one for name, one in metrics.controls.items()}}
    galleries = [
        Fold(
            f"{branch.capitalize()} features",
            [block for one in found.galleries if one.branch == branch for block in gallery_blocks(one)],
        )
        for branch in BRANCHES
    ]
    return [
        verdict(metrics).comparing(
            "The identity branch's lead over the variation branch in telling works apart (AUROC)",
            {"the DC-SAE": metrics.work_gap},
            {_NAMES[name]: getattr(one, "work_gap", None) for name, one in metrics.controls.items()}
            or {"no lead": 0.0},
            "+.2f",
        ),
        _introduction(found),
        _separation(models, metrics),
        _codes(models, metrics),
        _curves(history),
        _showcase(found.galleries),
        *galleries,
    ]


def verdict(metrics: DCSAEMetrics) -> Verdict:
    """By how much better the identity branch tells works apart than the variation branch does."""
    gap = metrics.work_gap
    if gap and gap.at_least <= 0:
        return Verdict(
            False, "The identity branch does not tell works apart clearly better than the variation branch does."
        )
    controls = {
        _NAMES[name]: one.work_gap
        for name, one in metrics.controls.items()
        if isinstance(one, BranchScores) and one.work_gap
    }
    if not gap or not controls:
        return Verdict(None, "The branches' gap in telling works apart has no control with two branches beside it.")
    beaten = {name: gap.at_least > control.value for name, control in controls.items()}
    return Verdict.over("the branches' gap in telling works apart", beaten)


def _introduction(found: DCSAEFindings) -> Note:
    metrics, counts, latents = found.metrics, found.metrics.counts, found.latents
    return Note(
        f"Identity features 0 to {latents - 1} and variation features {latents} to {2 * latents - 1} on "
        f"{found.site}, with {found.k} of each active. Trained on {metrics.sizes['train']:,} renditions of "
        f"{counts['works']:,} works, with view={found.view}. "
        f"Scored on {metrics.sizes['test']:,} held-out renditions."
        + ("" if counts["performers"] else " Without a column 'performer', nothing shows what the variation is of.")
    )


def _separation(models: Mapping[str, BranchScores | PlainScores], metrics: DCSAEMetrics) -> Table:
    rows = [
        {
            "": name,
            "FVU": with_interval(one.fvu, ".3f"),
            "performer probe: variation - identity": with_interval(getattr(one, "performer_gap", None)),
            "work AUC: identity - variation": with_interval(getattr(one, "work_gap", None)),
        }
        for name, one in models.items()
    ]
    caption = (
        "FVU is the share of variance that is not reconstructed. Intervals are 95%, over works, for this one seed."
    )
    if isinstance(metrics, MetricsBesidePlain) and metrics.fvu_ratio:
        caption += f" The FVU is {with_interval(metrics.fvu_ratio)} times the plain SAE's."
    if isinstance(metrics, MetricsBesidePlain) and metrics.performer_auc_gain:
        gain = with_interval(metrics.performer_auc_gain, "+.2f")
        caption += f" The variation branch's performer AUC differs from the plain SAE's by {gain}."
    return Table.of(rows, "How far the branches differ", caption, marked=[0])


def _codes(models: Mapping[str, BranchScores | PlainScores], metrics: DCSAEMetrics) -> Table:
    def rows() -> Iterator[list[str]]:
        for name, one in models.items():
            branches = [(key, own) for key, own in vars(one).items() if key in (*BRANCHES, "all")]
            for place, (branch, scores) in enumerate(branches):
                yield [name * (not place), branch, f"{scores.dead:.1%}", *_values(scores)]
        yield ["activations", "", "", *_values(metrics.raw)]
        yield ["chance", "", "", *(number(metrics.chance[key]) for key in FIGURES)]

    caption = (
        "From each rendition's mean code. The probes give balanced accuracy: of the work on unseen renditions, and of "
        "the performer on unseen works. An AUC says how well cosines tell pairs of one work (or performer) from other "
        "pairs, where the performers (or works) differ. A dash is a value that the labels do not allow."
    )
    columns = ["", "branch", "dead", "work probe", "performer probe", "work AUC", "performer AUC"]
    return Table(columns, list(rows()), "What each code reveals", caption)


def _values(scores: CodeScores) -> list[str]:
    return [number((figure := getattr(scores, key)) and figure.value) for key in FIGURES]


def _curves(history: Tensor) -> Fold:
    parts = history.tensor_split(min(_POINTS, len(history)))
    steps = [sum(map(len, parts[: index + 1])) for index in range(len(parts))]
    means = [part.nanmean(0).tolist() for part in parts]
    curves = {name: Curve(name, steps, [mean[index] for mean in means]) for index, name in enumerate(HISTORY)}
    return Fold(
        "Training",
        [
            Curves([curves["reconstruction"], curves["dead"]], "step", "squared error; dead share"),
            Curves([curves["identity"], curves["variation"]], "step", "contrastive loss"),
        ],
    )


def _showcase(galleries: list[BranchGallery]) -> Table:
    def cells(spread: FeatureSpread | None) -> list[str]:
        if not spread:
            return ["-", "-"]
        return [number(spread.explained), spread.strongest[0][0] if spread.explained > spread.chance else ""]

    rows = [
        [
            str(one.feature),
            one.branch,
            f"{one.density:.1%}",
            *cells(one.spread["work"]),
            *cells(one.spread["performer"]),
        ]
        for one in galleries
    ]
    caption = (
        "Chosen as each branch's clearest, so they are not typical. 'By' is the share of variance between renditions "
        "that the label explains. The page has their examples; open any other with artifact.feature(N), or trace with "
        "--set features=N."
    )
    columns = ["feature", "branch", "active", "by work", "top work", "by performer", "top performer"]
    return Table(columns, rows, "Features", caption)
