"""Runs the self-checks, and takes away whatever rests on one that fails."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from interp.engine.architecture.architecture import Architecture
from interp.engine.checks.attention import attention_gaps
from interp.engine.checks.gaps import Gaps, tolerance
from interp.engine.checks.mlp import neuron_gaps, routing_gaps
from interp.engine.checks.stream import stream_gaps
from interp.engine.checks.weights import weight_gaps
from interp.engine.runner import Runner
from interp.engine.runtime.passes import is_device_failure
from interp.engine.sites import BRANCHES, PER_HEAD, PROJECTED, ROUTING, Site
from interp.errors import first_line


@dataclass(frozen=True)
class Check:
    """The outcome of one self-check."""

    name: str
    claim: str
    passed: bool
    error: float | None
    """The largest difference, relative to the size of what was compared; None if the check could not run."""
    tolerance: float
    detail: str
    """Where the largest difference was, or why the check could not run."""
    failed_at: tuple[Site, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        gap = "" if self.error is None else f"off by {self.error:.1e} of its size at "
        return f"the self-check that {self.claim} {'passed' if self.passed else 'failed'} ({gap}{self.detail})"


@dataclass(frozen=True)
class _Plan:
    """One self-check. A failure at a kind of site takes away the kinds that it maps to; `None` is any other."""

    claim: str
    gaps: Callable[[Runner], Gaps]
    sites: dict[str | None, tuple[str, ...]]
    views: dict[str | None, str]
    """The same for the weights' views, by the kinds that `Weights.why_not` takes."""


_IN_A_SUM = ("attn_in", "resid_mid", "mlp_in", "extra_in", *BRANCHES)
_PLANS = {
    "attention": _Plan(
        "q, k and v reproduce each head's pattern and output",
        attention_gaps,
        {"z": PER_HEAD, None: PROJECTED},
        {"z": "z", None: "q"},
    ),
    "residual": _Plan(
        "embeddings, attention and MLP outputs add up to the residual stream",
        stream_gaps,
        {"embed": ("embed", "pos_embed"), "attn_in": ("attn_in",), "final_norm": ("final_norm",), None: _IN_A_SUM},
        {"embed": "embed", "attn_in": "attn_in", "final_norm": "logits", None: "resid_post"},
    ),
    "neurons": _Plan(
        "`mlp_pre` is the branch of the MLP that goes through the activation, and `mlp_post` what it writes from",
        neuron_gaps,
        {"mlp_pre": ("mlp_pre",), None: ("mlp_pre", "mlp_post")},
        {None: "mlp_pre"},
    ),
    "routing": _Plan(
        "the router's logits choose the experts, whose outputs add up",
        routing_gaps,
        {"expert_out": ("expert_out",), None: ROUTING},
        {None: "router_logits"},
    ),
    "weights": _Plan(
        "the folded weights reproduce the activations and logits",
        weight_gaps,
        {},
        {
            "attn_out": "z",
            "pattern": "scores",
            "logits": "logits",
            "mlp_pre": "mlp_pre",
            "mlp_out": "mlp_pre",
            None: "q",
        },
    ),
}
_BY_KIND_OF_BLOCK = ("attn_in", "mlp_in", "mlp_pre", "mlp_post", "mlp_out", *ROUTING)
"""Where only one block of each kind is checked."""


def check_names(model: Runner) -> list[str]:
    """The checks that apply, in the order in which they must run. All but `weights` run when a model is loaded."""
    architecture = model.architecture
    if architecture.known_family is None:
        return []
    applies = {
        "attention": any(block.attn_proj for block in architecture.layers),
        "neurons": any(architecture.offers("mlp_pre", layer) for layer in architecture.distinct_layers()),
        "routing": any(block.router for block in architecture.layers),
        "weights": architecture.reads_tokens and architecture.causal and not architecture.family.norms_stream,
    }
    return [name for name in _PLANS if applies.get(name, True)]


def run_check(model: Runner, name: str) -> Check:
    plan, allowed = _PLANS[name], tolerance(model.precision if model.in_float32 else model.dtype)
    with model.hook_set.suspended():
        try:
            with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
                gaps = list(plan.gaps(model))
            errors = torch.stack([gap.to(gaps[0][1]) for _, gap in gaps]).tolist() if gaps else []
        except Exception as failure:  # a wrong record can break in any way, and the model must still load
            if is_device_failure(failure):
                raise
            return Check(name, plan.claim, False, None, allowed, first_line(failure))
    found = [(error, site) for (site, _), error in zip(gaps, errors, strict=True)]
    error, where = max(found, key=lambda gap: gap[0], default=(0.0, "nothing to check"))
    failed = tuple(site for error, site in found if error > allowed)
    return Check(name, plan.claim, not failed, error, allowed, str(where), failed)


def refuse_failed(architecture: Architecture, check: Check) -> None:
    """Takes away the sites that rest on it."""
    plan = _PLANS[check.name]
    for kind, layer in _failures(architecture, check, plan.sites):
        architecture.refuse(plan.sites.get(kind) or plan.sites.get(None, ()), layer, str(check))


def failed_views(architecture: Architecture, checks: Iterable[Check], hint: str) -> dict[Site, str]:
    failed: dict[Site, str] = {}
    for check in checks:
        views = _PLANS[check.name].views
        for kind, layer in _failures(architecture, check, views):
            failed.setdefault(Site(views.get(kind) or views[None], layer), f"{check}{hint}")
    return failed


def _failures(
    architecture: Architecture, check: Check, kinds: Iterable[str | None]
) -> Iterator[tuple[str | None, int | None]]:
    """A check that could not run has failed everywhere."""
    layers = range(len(architecture.blocks))
    if check.error is None:
        yield from ((kind, layer) for kind in kinds for layer in (None, *layers))
    for site in check.failed_at:
        if site.layer is None:
            yield site.kind, None
        elif site.kind in _BY_KIND_OF_BLOCK or check.name == "residual" or not architecture.follows_calls:
            alike = (layer for layer in layers if architecture.layers[layer] == architecture.layers[site.layer])
            yield from ((site.kind, layer) for layer in alike)
        else:
            yield site.kind, site.layer
