"""Runs a prompt once, and gives each block as frozen maps, beside what cannot be made linear."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.capture.recording import CaptureOptions
from interp.engine.capture.text import capture_tokens
from interp.engine.frozen.maps import Chain, FrozenAttention, FrozenMap, FrozenMLP, FrozenNorm, Linear, Scaling
from interp.engine.prompts.tokenization import Tokenized
from interp.engine.runner import Runner
from interp.engine.runtime.matmul import OneDNNMatmul, product
from interp.engine.runtime.memory import require_memory, trim_heap
from interp.engine.sites import BRANCHES, LINEAR, Site
from interp.engine.weights.projections import upcast
from interp.engine.weights.views import AttentionWeights, MLPWeights, Unembedding, Weights

_LARGE = 250_000_000


@dataclass(frozen=True)
class FrozenBlock:
    """One block of a frozen pass."""

    attention: FrozenAttention | None
    mlp: FrozenMLP | None
    unexplained: dict[str, Float[Tensor, "position d_model"]]
    """What else is added, by the kind of site: the output of experts, say, or of a mixer without heads."""
    parallel: bool
    stream_scale: float
    mlp_input: Float[Tensor, "position d_model"] | None
    """Kept where the MLP is left for a transcoder to explain."""


@dataclass(frozen=True)
class FrozenPass:
    """A prompt's pass, in which the last residual is an affine function of the embeddings."""

    embed: Float[Tensor, "position d_model"]
    pos_embed: Float[Tensor, "position d_model"] | None
    blocks: Sequence[FrozenBlock]
    last: Float[Tensor, "d_model"]
    """The residual that the prediction is read from."""
    unembedding: Unembedding
    lengths: Float[Tensor, "layer position"]
    """The norm of the stream before each block."""
    held: int
    """In bytes."""

    def tidy(self) -> None:
        """Between the layers of a walk. Beside a large pass, the budget has no room for holes in the heap."""
        if self.held > _LARGE:
            trim_heap()


def freeze(model: Runner, weights: Weights, prompt: Tokenized, neurons: bool = True) -> FrozenPass:
    """Without `neurons`, every MLP is left unexplained."""
    architecture, unembedding, layers = model.architecture, weights.unembedding(), range(model.n_layers)
    attentions = [
        one if one and _is_linear(weights, i, one) else None for i, one in enumerate(weights.attention_layers())
    ]
    mlps = [weights.mlp(i) if neurons and not weights.why_not("mlp_pre", i) else None for i in layers]
    embeddings = [Site(kind) for kind in ("embed", "pos_embed") if architecture.has(kind)]
    sites = [*embeddings, Site("resid_post", layers[-1])]
    for layer in layers:
        kinds = _needed(attentions[layer], mlps[layer], neurons)
        sites += [Site(kind, layer) for kind in kinds if kind == LINEAR or architecture.has(kind, layer)]
    held = len(prompt) * sum(model.footprint.site(site, len(prompt)) for site in sites)
    require_memory(
        held, model.device, f"A graph of {len(prompt):,} tokens", "Shorten the prompt, or use `attribution`."
    )
    with OneDNNMatmul(model.device):
        acts = capture_tokens(model, [prompt], {site: str(site) for site in sites}, CaptureOptions(model.device))

    blocks = []
    for layer, attention, mlp in zip(layers, attentions, mlps, strict=True):
        seen = {site.kind: upcast(acts[site][0]) for site in sites if site.layer == layer}
        parallel = weights.parallel(layer)
        entering = seen.get("mlp_in", seen.get("resid_mid", seen["resid_pre"]))
        blocks.append(
            FrozenBlock(
                _attention(attention, seen) if attention else None,
                _mlp(mlp, entering, seen) if mlp else None,
                {kind: seen[kind] for kind in BRANCHES if kind in seen},
                parallel,
                weights.stream_scale(layer),
                None if neurons else entering,
            )
        )
    embed, *positional = (upcast(acts[site][0]) for site in embeddings or [Site("resid_pre", 0)])
    lengths = torch.stack([upcast(acts[Site("resid_pre", layer)][0]).norm(dim=-1) for layer in layers])
    last = upcast(acts[Site("resid_post", layers[-1])][0, -1])
    return FrozenPass(embed, next(iter(positional), None), blocks, last, unembedding, lengths, held)


def _is_linear(weights: Weights, layer: int, attention: AttentionWeights) -> bool:
    """Whether its values are an affine map of its own input."""
    return not weights.why_not("q", layer) and attention.head_norm("v").shift is None


def _needed(attention: AttentionWeights | None, mlp: MLPWeights | None, neurons: bool) -> list[str]:
    wanted = {
        "resid_pre": True,
        "pattern": attention,
        "attn_gate": attention,
        "v": attention and attention.head_norm("v").eps is not None,
        "z": attention and attention.post_norm,
        "attn_out": not attention,
        "mlp_in": mlp or not neurons,
        "mlp_pre": mlp,
        LINEAR: mlp and mlp.gated,
        "mlp_post": mlp,
        "mlp_out": not mlp,
        "extra_out": True,
    }
    return [kind for kind, needed in wanted.items() if needed]


def _attention(weights: AttentionWeights, seen: dict[str, Tensor]) -> FrozenAttention:
    """A gate is held fixed, as the pattern is."""
    reading: list[FrozenMap] = [FrozenNorm.of(weights.norm, seen["resid_pre"]), Linear(weights.own_value)]
    if "v" in seen:
        norm = weights.head_norm("v")
        reading.append(Scaling((norm.gain / norm.scale(seen["v"])[..., None]).flatten(1)))
    writing: list[FrozenMap] = []
    if (gate := seen.get("attn_gate")) is not None:  # it may be one number for a whole head
        d_head = len(weights.own_output().weight) // weights.heads.queries
        writing.append(Scaling(gate.sigmoid().expand(-1, -1, d_head).flatten(1)))
    writing += [Linear(weights.own_output), _after(weights, seen.get("z"))]
    return FrozenAttention(Chain(reading), seen["pattern"].unflatten(0, (-1, weights.group)), Chain(writing))


def _mlp(weights: MLPWeights, entering: Tensor, seen: dict[str, Tensor]) -> FrozenMLP:
    """An activation function is `x` times the constant `f(x) / x`, and each branch of a product gets half of it."""
    neurons, branches = seen["mlp_post"], [seen[kind] for kind in ("mlp_pre", LINEAR) if kind in seen]
    slopes = [torch.div(neurons, one, out=one).nan_to_num_(0, 0, 0).div_(len(branches)) for one in branches]
    inputs = [(Linear(partial(weights.own_input, bool(index))), own) for index, own in enumerate(slopes)]
    before = Chain([FrozenNorm.of(weights.norm, entering)])
    return FrozenMLP(before, inputs, neurons, Linear(weights.own_output), _after(weights, neurons))


def _after(weights: AttentionWeights | MLPWeights, inner: Tensor | None) -> Chain:
    """Any norm and multiplier behind a branch's output projection, whose input is `inner`."""
    maps: list[FrozenMap] = []
    if weights.post_norm is not None and inner is not None:
        output = weights.own_output()
        maps.append(FrozenNorm.of(weights.post_norm, product(inner.flatten(1), output.weight, output.bias)))
    return Chain([*maps, *[Scaling(weights.multiplier)] * (weights.multiplier != 1)])
