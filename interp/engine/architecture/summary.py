"""An architecture in words, for `interp check`."""

from collections import defaultdict

from interp.engine.architecture.architecture import Architecture
from interp.engine.architecture.family import Family, Outputs
from interp.engine.sites import Site


def outline(architecture: Architecture) -> str:
    family = architecture.family
    facts = [f"{len(architecture.blocks)} layers in {family.blocks!r}", f"residual width {architecture.d_model}"]
    scales = {"embeddings": family.embed_scale, "logits": family.logit_scale * family.final_scale}
    facts += [f"{name} times {scale:g}" for name, scale in scales.items() if scale != 1]
    return f"{', '.join(facts)}."


def block_rows(architecture: Architecture) -> list[list[str]]:
    """For each kind of block: its layers, its mixer, its MLP and its norms."""
    layers = defaultdict(list)
    for layer, block in enumerate(architecture.layers):
        norms = (block.attn_norm, block.attn_post_norm, block.mlp_norm, block.mlp_post_norm)
        named = ", ".join(dict.fromkeys(filter(None, norms)))
        layers[_mixer(architecture, layer, block), _mlp(architecture, layer, block), named].append(layer)
    return [[_ranges(own), *facts] for facts, own in layers.items()]


def _mixer(architecture: Architecture, layer: int, block: Family) -> str:
    if block.attn is None:
        return "none" if block.outputs("mlp_out") else "not understood"
    if block.attn_proj is None:
        return f"{block.attn}: no heads{_multipliers(block.attn_outputs)}"
    heads, window, chunk = architecture.heads(layer), architecture.window(layer), architecture.chunk(layer)
    pairs = block.rotates_neighbours or block.rotary_style == "pairs"
    facts = {
        f"{heads.queries} heads of width {heads.width} ({heads.keys} for keys and values)": True,
        f"rotation in {'pairs' if pairs else 'halves'}" if block.rotary else "no rotation": block.qkv,
        "an earlier layer's keys and values" if block.shares_kv else "latent or fused projections": not block.qkv,
        "normalised queries and keys": block.qk_norms,
        "gated": block.attn_gate,
        "biased scores": block.biased_scores,
        f"window {window}": window,
        f"chunks of {chunk}": chunk,
    }
    return (
        f"{block.attn}: {', '.join(fact for fact, holds in facts.items() if holds)}{_multipliers(block.attn_outputs)}"
    )


def _mlp(architecture: Architecture, layer: int, block: Family) -> str:
    if not block.outputs("mlp_out"):
        return "none" if block.attn else "not understood"
    experts = f"{architecture.head_count(Site('expert_out', layer))} experts" if block.experts else "experts"
    kind = experts if block.router else "gated" if block.mlp_linear else "plain" if block.mlp_pre else "of its own kind"
    facts = [
        kind,
        *["beside the mixer"] * architecture.parallel(layer),
        *["then a third branch"] * bool(block.extra_outputs),
    ]
    modules = block.mlp_chain or [path for path, _ in block.mlp_outputs]
    scaled = "; then the stream is scaled" * (block.stream_scale != 1)
    return f"{', '.join(modules)}: {', '.join(facts)}{_multipliers(block.mlp_outputs)}{scaled}"


def _multipliers(outputs: Outputs) -> str:
    """Empty where one module's output is added as it is."""
    if [scale for _, scale in outputs] in ([], [1]):
        return ""
    return "; adds " + " + ".join(path if scale == 1 else f"{scale:g} {path}" for path, scale in outputs)


def _ranges(layers: list[int]) -> str:
    starts, ends = ([layer for layer in layers if layer + step not in layers] for step in (-1, 1))
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
