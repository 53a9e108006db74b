"""The two sweeps. They differ only in the reruns that one patch stands for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from interp.analyzers.base.guards import other_version
from interp.analyzers.base.parallel import ParallelMap
from interp.analyzers.base.settings import Names, checked
from interp.analyzers.counterfactual.units import UnitReader
from interp.analyzers.patching.grid import find_senders
from interp.analyzers.patching.outputs import patch_outputs
from interp.analyzers.patching.plan import SweepPlan
from interp.analyzers.patching.same_prompt import Noise, NoisePlan, SourcePlan
from interp.analyzers.patching.settings import SweepSettings, chosen_metric
from interp.analyzers.patching.sweep import Sweep
from interp.analyzers.patching.view import PatchingResult
from interp.engine import Model, Patch, Prompt, Replay, Site, Variant, checked_at
from interp.errors import InterpError


@checked
@dataclass(frozen=True, kw_only=True)
class ActivationPatching(SweepSettings):
    """Activation patching: the total effect of each head, MLP or residual layer, with everything after it rerun."""

    replacement: Literal["corrupt", "mean", "zero", "noise"] = "corrupt"  # type: ignore[assignment]
    """Mean and zero are ablations. Noise is causal tracing: by default of `resid_post`, by position."""
    window: PositiveInt = 1
    """Patch so many neighbouring layers together."""
    noise_at: int | str | list[int | str] | None = None
    """The tokens that get the noise: by default the span `subject`."""
    noise_scale: PositiveFloat = 3.0
    """In standard deviations of the embeddings."""
    draws: PositiveInt = 10
    """Of the noise."""
    sae: Any = None
    """An SAE, whose features are then the sites `feature` and `feature.123`."""
    sae_id: str | None = None
    source: Any = None
    """Another version of the model, whose activations on the same prompts are patched into this one."""

    name: ClassVar[str] = "activation-patching"
    result_type: ClassVar[type] = PatchingResult

    def __post_init__(self) -> None:
        noisy, compared = self.replacement == "noise", self.source is not None
        self._settle("denoising", "feature" if self.sae is not None else "resid_post" if noisy else "z")
        if noisy:
            object.__setattr__(self, "noise_at", checked_at("subject" if self.noise_at is None else self.noise_at))
        elif (self.noise_at, self.noise_scale, self.draws) != (None, 3, 10):
            raise InterpError(f"{self.name}: noise_at, noise_scale and draws need replacement='noise'.")
        if compared and (self.replacement != "corrupt" or self.sae is not None):
            raise InterpError(
                f"{self.name}: with a `source`, that gives the values, so there is no replacement or sae."
            )
        if (noisy or compared) and self.direction != "denoising":
            remedy = "Noise is what gets undone" if noisy else "For the other way, swap the two models"
            raise InterpError(f"{self.name}: this needs direction='denoising'. {remedy}.")

    def run(self, model: Model, prompts: Sequence[Prompt], spread: ParallelMap = map) -> PatchingResult:
        if self.source is not None and self.metric is None and all(prompt.answer is None for prompt in prompts):
            return replace(self, metric="kl").run(model, prompts, spread)
        own = replace(self, metric=chosen_metric(self.metric, prompts))
        if model.modality != "text" or not model.causal:
            return patch_outputs(own, model, prompts)
        reader = UnitReader.of(model, self.sae, self.sae_id)
        grid = find_senders(reader, self.site)
        if self.source is not None:
            source = other_version(model, self.source, "source")
            return Sweep(own, SourcePlan(own, model, grid, prompts, self.window, source)).run(spread)
        if self.noise_at is None:
            return Sweep(own, SweepPlan(own, reader, grid, prompts, self.window)).run(spread)
        own, noise = own._by_token(prompts), Noise(self.noise_at, self.noise_scale, self.draws)
        return Sweep(own, NoisePlan(own, reader, grid, prompts, self.window, noise)).run(spread)

    def _by_token(self, prompts: Sequence[Prompt]) -> "ActivationPatching":
        """The usual places of causal tracing: every position, or the roles that prompts of any wording share."""
        if self.at is not None or self.by is not None:
            return self
        if len(prompts) == 1 or not isinstance(span := self.noise_at, str) or "[" in span:
            return replace(self, by="position")
        return replace(self, by="position", at=[f"{span}[0]", f"{span}[-1]", -1])


@checked
@dataclass(frozen=True, kw_only=True)
class PathPatching(SweepSettings):
    """Path patching: the effect of each head or MLP along paths that reach the receivers through no other head."""

    receivers: Names = "logits"
    """`logits`, or inputs such as `["q.9.6", "v.8.10", "mlp_in.10"]`."""
    through_mlps: bool = True
    """Let the MLPs between sender and receivers respond, as Wang et al. do. If not, only the direct edge counts."""

    name: ClassVar[str] = "path-patching"
    result_type: ClassVar[type] = PatchingResult

    def __post_init__(self) -> None:
        self._settle("noising")

    def run(self, model: Model, prompts: Sequence[Prompt], spread: ParallelMap = map) -> PatchingResult:
        if model.modality != "text" or not model.causal:
            raise InterpError(
                f"Path patching needs a causal language model. Activation patching works on {model.name}."
            )
        receivers = self._receivers(model)
        frozen = ("attention",) if self.through_mlps else ("attention", "mlp")

        def variants(replay: Replay, patches: Iterable[list[Patch]]) -> Iterator[Variant]:
            first = (Variant(own, frozen) for own in patches)  # type: ignore[arg-type]
            return map(Variant, replay.arrivals(first, receivers)) if receivers else first

        own, reader = replace(self, metric=chosen_metric(self.metric, prompts)), UnitReader(model)
        plan = SweepPlan(own, reader, find_senders(reader, self.site), prompts)
        for kind in (site.kind for site in plan.sites if site.kind not in ("z", "attn_out", "mlp_out", "mlp_post")):
            raise InterpError(
                f"The senders of path patching are heads (site='z'), whole mixers (site='attn_out') or MLPs "
                f"(site='mlp_out') and their neurons, not {kind!r}."
            )
        weights = model.weights
        weights.require_sums()
        if not self.through_mlps and any(site.kind == "mlp_post" for site in plan.sites):
            raise InterpError("A neuron is inside an MLP, so as a sender it needs through_mlps=True.")
        for site in (site for site in plan.sites if site.kind == "z"):
            weights.attention(site.layer or 0)
        return Sweep(own, plan, variants, receivers, frozen).run(spread)

    def _receivers(self, model: Model) -> list[Site]:
        """Empty for the logits."""
        sites = model.resolve(self.receivers)
        if sites == [Site("logits")]:
            return []
        if wrong := [site for site in sites if site.kind not in ("q", "k", "v", "attn_in", "mlp_in")]:
            raise InterpError(
                f"'{wrong[0]}' cannot be a receiver. Give 'logits' alone, or any of q.L.H, k.L.H, v.L.H and mlp_in.L; "
                "or attn_in.L of a mixer without heads."
            )
        return sites
