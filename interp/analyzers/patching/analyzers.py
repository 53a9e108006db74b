"""The two sweeps. They differ only in the reruns that one patch stands for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from interp.analyzers.base.parallel import ParallelMap
from interp.analyzers.base.settings import Names, checked
from interp.analyzers.patching.outputs import patch_outputs
from interp.analyzers.patching.settings import SweepSettings
from interp.analyzers.patching.sweep import Sweep
from interp.analyzers.patching.view import PatchingResult
from interp.engine import Model, Patch, Prompt, Replay, Site, Variant
from interp.errors import InterpError


@checked
@dataclass(frozen=True, kw_only=True)
class ActivationPatching(SweepSettings):
    """Activation patching: the total effect of each head, MLP or residual layer, with everything after it rerun."""

    name: ClassVar[str] = "activation-patching"
    result_type: ClassVar[type] = PatchingResult

    def __post_init__(self) -> None:
        self._settle("denoising")

    def run(self, model: Model, prompts: Sequence[Prompt], spread: ParallelMap = map) -> PatchingResult:
        def variants(_: Replay, patches: Iterable[Patch]) -> Iterator[Variant]:
            return (Variant([patch]) for patch in patches)

        if model.modality != "text" or not model.causal:
            return patch_outputs(self, model, prompts)
        return Sweep(self, model, prompts).run(variants, receivers=[], frozen=(), spread=spread)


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

        def variants(replay: Replay, patches: Iterable[Patch]) -> Iterator[Variant]:
            first = (Variant([patch], frozen) for patch in patches)  # type: ignore[arg-type]
            return map(Variant, replay.arrivals(first, receivers)) if receivers else first

        sweep = Sweep(self, model, prompts)
        if (kind := sweep.grid.sites[0].kind) not in ("z", "attn_out", "mlp_out"):
            raise InterpError(
                f"The senders of path patching are heads (site='z'), whole mixers (site='attn_out') or MLPs "
                f"(site='mlp_out'), not {kind!r}."
            )
        weights = model.weights
        weights.require_sums()
        for site in sweep.grid.sites if kind == "z" else ():
            weights.attention(site.layer or 0)
        return sweep.run(variants, receivers, frozen, spread)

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
