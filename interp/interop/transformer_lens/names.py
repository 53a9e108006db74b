"""TransformerLens's name for each of our sites."""

from interp.engine import Site

_IN_BLOCK = {
    "scores": "attn.hook_attn_scores",
    "mlp_pre": "mlp.hook_pre",
    "mlp_post": "mlp.hook_post",
    **{kind: f"attn.hook_{kind}" for kind in ("q", "k", "v", "rot_q", "rot_k", "pattern", "z")},
}
_OUTSIDE = {"final_norm": "ln_final.hook_out", "logits": "unembed.hook_out"}


def hook_name(site: Site) -> str:
    """Of the whole layer, for a site that names a head. A module path stays as it is."""
    if site.path is not None:
        return site.path
    if site.layer is None:
        return _OUTSIDE.get(site.kind, f"hook_{site.kind}")
    return f"blocks.{site.layer}.{_IN_BLOCK.get(site.kind, f'hook_{site.kind}')}"
