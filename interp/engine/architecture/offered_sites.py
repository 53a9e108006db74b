"""Which sites a family record offers, and why it lacks the others."""

from interp.engine.architecture.family import Family
from interp.engine.sites import NUMBERED, PER_HEAD, PROJECTED, ROUTING, UNNUMBERED

_MLP = NUMBERED[NUMBERED.index("mlp_in") : NUMBERED.index("mlp_out") + 1]
HAS_HEADS = "its heads read 'q', 'k' and 'v'"


def absent_outside_blocks(family: Family) -> dict[str, str]:
    absent = {kind: "it has no such part" for kind in UNNUMBERED[:3] if getattr(family, kind) is None}
    if family.embed is None:
        absent |= dict.fromkeys(UNNUMBERED[:2], "all its embeddings together are 'resid_pre.0'")
    elif family.pos_embed is None and any(layer.rotary for layer in family.layers or [family]):
        absent["pos_embed"] = "it rotates queries and keys instead (see 'rot_q' and 'rot_k')"
    return absent | {kind: reason for kind, reason in family.missing if kind in UNNUMBERED}


def absent_in_block(block: Family, parallel: bool) -> dict[str, str]:
    """The first reason that applies stands."""
    mixes, has_mlp = bool(block.outputs("attn_out")), bool(block.outputs("mlp_out"))
    dense = "it has several experts in place of one MLP" if block.router else "its MLP is of another kind"
    rules: list[tuple[object, tuple[str, ...], str]] = [
        *((True, (kind,), reason) for kind, reason in block.missing if kind in NUMBERED),
        (not mixes, ("attn_in", *PER_HEAD, "attn_out", "resid_mid"), "the block has no attention or other mixer"),
        (not has_mlp, (*_MLP, "resid_mid"), "the block has no MLP"),
        (block.attn_proj is None, PER_HEAD, "its mixer has no attention heads; 'attn_out' is that mixer's output"),
        (block.shares_kv, PROJECTED, "it attends with an earlier layer's keys and values; see 'rot_q' and 'rot_k'"),
        (block.qkv is None, PROJECTED, "they are not projections of the stream; see 'rot_q' and 'rot_k'"),
        (block.attn_gate is None, ("attn_gate",), "its attention has no gate"),
        (block.shares_norm and block.outputs("attn_out")[1:], ("attn_in",), "its mixers share the MLP's norm"),
        (block.norms_stream, ("attn_in",), "it normalises the stream itself"),
        (parallel, ("resid_mid",), "its attention and MLP run in parallel, and both read 'resid_pre'"),
        (block.router is None, ROUTING, "it has no router of experts"),
        (block.experts is None, ROUTING[1:], "its experts are not called with a list of the chosen ones"),
        (block.mlp_pre is None, ("mlp_pre",), dense),
        (block.mlp_proj is None, ("mlp_post",), dense),
        (not block.extra_outputs, ("extra_in", "extra_out"), "its blocks add nothing after the MLP"),
        (block.extra_entry is None, ("extra_in",), "several modules read the stream after the MLP"),
    ]
    return {kind: reason for applies, kinds, reason in reversed(rules) if applies for kind in kinds}
