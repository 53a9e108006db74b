"""Self-checks: verify a family record against the model's own activations on a few tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from interp.engine.capture.fixed_input import capture_sample
from interp.engine.edits.applying import edit_hooks
from interp.engine.edits.edit import Replace
from interp.engine.runner import Runner
from interp.engine.runtime.activations import Activations
from interp.engine.runtime.passes import is_device_failure
from interp.engine.runtime.transfers import widest
from interp.engine.sites import PER_HEAD, Site
from interp.engine.weights.norms import read_head_norm
from interp.engine.weights.rotary import read_rotary
from interp.engine.weights.views import Weights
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

    def __str__(self) -> str:
        gap = "" if self.error is None else f"off by {self.error:.1e} of its size at "
        return f"the self-check that {self.claim} {'passed' if self.passed else 'failed'} ({gap}{self.detail})"


Gaps = Iterator[tuple[str, Float[Tensor, ""]]]
_LENGTH = 6


@dataclass(frozen=True)
class _Plan:
    """One self-check: its claim, the sites that it reads, and the function that measures its errors."""

    claim: str
    kinds: tuple[str, ...]
    """The kinds of site that it reads."""
    gaps: Callable[[Runner, Activations], Gaps]


def tolerance(dtype: torch.dtype) -> float:
    """The relative difference that rounding explains in a sum of this precision."""
    reduced = torch.get_float32_matmul_precision() != "highest"  # TF32 keeps 10 bits
    return max(4 * torch.finfo(dtype).eps, 4e-3 if reduced else 1e-4)


def relative_gap(ours: Tensor, theirs: Tensor, *parts: Tensor) -> float:
    """The largest difference, each vector judged against the largest entry that went into it."""
    return float(_gap(ours, theirs, *parts))


def _gap(ours: Tensor, theirs: Tensor, *parts: Tensor) -> Float[Tensor, ""]:
    """`relative_gap`, left on the device."""
    theirs = widest(theirs.detach())
    size = torch.stack([widest(part.detach().abs().amax(-1)).to(theirs) for part in (theirs, *parts)]).amax(0)
    difference = widest(ours.detach()).to(theirs) - theirs
    return (difference.abs().amax(-1) / size.clamp_min(1e-12)).nan_to_num(torch.inf).max()


def _residual(model: Runner, acts: Activations) -> Gaps:
    architecture, family, crossed = model.architecture, model.architecture.family, _cross_attention(model)

    def settled(path: str | None, layer: int, stream: Tensor) -> Tensor:
        return architecture.part(path, layer).forward(stream).to(stream) if family.norms_stream else stream

    if (embeddings := [acts[kind] for kind in ("embed", "pos_embed") if kind in acts]) and not family.norms_stream:
        yield "resid_pre.0", _gap(torch.stack(embeddings).sum(0), acts["resid_pre.0"], *embeddings)
    for layer in _layers(model):
        pre, attn, mlp = (acts[f"{kind}.{layer}"] for kind in ("resid_pre", "attn_out", "mlp_out"))
        middle = settled(family.attn_norm, layer, pre + attn + acts.get(crossed.get(layer, ""), 0))
        sums = {f"resid_mid.{layer}": middle, f"resid_post.{layer}": settled(family.mlp_norm, layer, middle + mlp)}
        sums[f"mlp_in.{layer}"] = pre if architecture.parallel else middle
        sums[f"resid_pre.{layer + 1}"] = acts[f"resid_post.{layer}"]
        yield from ((name, _gap(sums[name], acts[name], pre, attn, mlp)) for name in sums if name in acts)


def _gate(model: Runner, _: Activations) -> Gaps:
    """With the gate held at one number, the neurons are a multiple of the other branch. With the two swapped, not."""
    architecture, family = model.architecture, model.architecture.family
    seen: dict[str, Tensor] = {}
    branch, output = architecture.find(family.mlp_linear, 0), architecture.find(family.mlp_proj, 0)
    if branch is None or output is None:
        yield "no gate", torch.zeros(())
        return
    if architecture.bridged:
        branch, output = getattr(branch, "hook_out", branch), getattr(output, "hook_in", output)
    with (
        branch.register_forward_hook(lambda _, args, value: seen.update(linear=widest(value))),
        output.register_forward_pre_hook(lambda _, args: seen.update(neurons=widest(args[0])), prepend=True),
    ):
        held = edit_hooks(model, [Replace("mlp_pre.0", torch.tensor(1.0))])
        capture_sample(model, [Site("resid_post", 0)], _LENGTH, held)
    neurons = seen["neurons"]
    linear = seen["linear"][..., -neurons.shape[-1] :].to(neurons)
    yield (
        "mlp_post.0",
        _gap(linear * (linear * neurons).sum() / linear.square().sum().clamp_min(1e-300), neurons),
    )


def _attention(model: Runner, acts: Activations) -> Gaps:
    architecture = model.architecture
    for layer in _layers(model):
        pattern, scores = acts[f"pattern.{layer}"], acts[f"scores.{layer}"]
        rotary = read_rotary(architecture, layer, pattern.shape[-1], acts[f"q.{layer}"])
        for kind in "qk":
            plain = read_head_norm(architecture, kind, layer).apply(acts[f"{kind}.{layer}"]).transpose(1, 2)
            call = acts[f"rot_{kind}.{layer}"].transpose(1, 2)
            yield f"rot_{kind}.{layer}", _gap(rotary.rotate(plain) if rotary else plain, call)
        values = acts[f"v.{layer}"].to(pattern).repeat_interleave(model.n_heads // model.n_kv_heads, dim=2)
        pattern = pattern.tril() if architecture.causal else pattern
        mixed = einsum(pattern, values, "b head query key, b key head d -> b query head d")
        # Pythia's scores reach 1e5, where float32 rounding alone moves the pattern by a percent.
        noise = 4 * torch.finfo(scores.dtype).eps * widest(scores.masked_fill(pattern == 0, 0).abs().max())
        largest = widest(values).abs().cummax(1).values
        largest = largest if architecture.causal else largest[:, -1:].expand_as(largest)
        yield f"z.{layer}", (_gap(mixed, acts[f"z.{layer}"], largest) - noise).clamp(min=0)


def _weights(model: Runner, acts: Activations) -> Gaps:
    weights = Weights(model.architecture)
    for layer in range(model.n_layers):
        attention, z = weights.attention(layer), acts[f"z.{layer}"]
        entering = attention.norm.normalise(acts[f"resid_pre.{layer}"])
        for kind in "qkv":
            yield (
                f"{kind}.{layer}",
                _gap(attention.project(kind, entering).flatten(2), acts[f"{kind}.{layer}"].flatten(2)),
            )
        written, scale = attention.write(z), attention.output_scale(z)
        total, size = written.sum(-2) + attention.output_bias(folded=False), written.abs().amax(-2)
        total, size = (total, size) if scale is None else (total / scale[..., None], size / scale[..., None])
        yield f"attn_out.{layer}", _gap(total, acts[f"attn_out.{layer}"], size)

    yield from _gate(model, acts)
    last = model.n_layers - 1
    for layer in (0, last) if "mlp_pre.0" in acts else ():  # one record serves all layers
        mlp = weights.mlp(layer)
        stream = acts.get(f"resid_mid.{layer}", acts[f"resid_pre.{layer}"])
        yield f"mlp_pre.{layer}", _gap(mlp.project(mlp.norm.normalise(stream)), acts[f"mlp_pre.{layer}"])
        yield f"mlp_out.{layer}", _gap(mlp.write(acts[f"mlp_post.{layer}"]), acts[f"mlp_out.{layer}"])
    if "logits" in acts:
        yield "logits", _gap(weights.unembedding().logits(acts[f"resid_post.{last}"]), acts["logits"])


def _cross_attention(model: Runner) -> dict[int, str]:
    """The path of each layer's cross-attention, if the model has an encoder."""
    architecture, family = model.architecture, model.architecture.family
    if family.cross_attn is None or not getattr(architecture.module.config, "is_encoder_decoder", False):
        return {}
    paths = {part: path for path, part in architecture.module.named_modules()}
    return {layer: paths[architecture.part(family.cross_attn, layer)] for layer in _layers(model)}


def _layers(model: Runner) -> range:
    """The layers to check. Images and sounds have so many positions that only the first is."""
    return range(model.n_layers if model.architecture.follows_calls else 1)


_PLANS = {
    "residual": _Plan(
        "embeddings, attention and MLP outputs add up to the residual stream",
        ("embed", "pos_embed", "resid_pre", "attn_out", "resid_mid", "mlp_in", "mlp_out", "resid_post"),
        _residual,
    ),
    "attention": _Plan("q, k and v reproduce each head's pattern and output", PER_HEAD, _attention),
    "gate": _Plan("`mlp_pre` is the branch of the MLP that goes through the activation", (), _gate),
    "weights": _Plan(
        "the folded weights reproduce the activations and logits",
        (
            "resid_pre",
            "q",
            "k",
            "v",
            "z",
            "attn_out",
            "resid_mid",
            "mlp_pre",
            "mlp_post",
            "mlp_out",
            "resid_post",
            "logits",
        ),
        _weights,
    ),
}
GUARDED_SITES = {
    "residual": ("embed", "pos_embed", "attn_out", "resid_mid", "mlp_in", "mlp_out"),
    "attention": PER_HEAD,
    "gate": ("mlp_pre",),
}
"""The kinds of site whose documented meaning rests on each check."""


def check_names(model: Runner) -> list[str]:
    """The checks that `model.check()` lists. Only causal language models get `weights`, which includes `gate`."""
    architecture = model.architecture
    if architecture.known_family is None:
        return []
    foldable = architecture.reads_tokens and architecture.causal and not architecture.family.norms_stream
    return ["residual", "attention", *(["weights"] if foldable else [])]


def run_check(model: Runner, name: str) -> Check:
    plan, allowed = _PLANS[name], tolerance(model.precision if model.in_float32 else model.dtype)
    with model.hook_set.suspended():
        try:
            sites = [site for site in model.architecture.all_sites() if site.kind in plan.kinds]
            sites += [Site("module", path=path) for path in _cross_attention(model).values()]
            sites = [site for site in sites if (site.layer or 0) in _layers(model)]
            acts = capture_sample(model, sites, _LENGTH) if sites else Activations({}, {})
            with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
                places, gaps = zip(*plan.gaps(model, acts), strict=True)
                errors = torch.stack([gap.to(gaps[0]) for gap in gaps]).tolist()
            where, error = max(zip(places, errors, strict=True), key=lambda gap: gap[1])
        except Exception as failure:  # a wrong record can break in any way, and the model must still load
            if is_device_failure(failure):
                raise
            return Check(name, plan.claim, False, None, allowed, first_line(failure))
    return Check(name, plan.claim, error <= allowed, error, allowed, where)
