"""The names of activation sites, ours and TransformerLens's."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

UNNUMBERED = ("embed", "pos_embed", "final_norm", "logits")
PROJECTED = ("q", "k", "v", "attn_gate")
"""Sites that are projections of attention's input."""
PER_HEAD = (*PROJECTED, "rot_q", "rot_k", "scores", "pattern", "z")
PER_KV_HEAD = ("k", "v", "rot_k")
MAPS = ("scores", "pattern")
"""Sites with a key axis as well as a position (query) axis."""
VALUES = "values"
"""The values as attention gets them. Only the self-checks read them."""
LINEAR = "mlp_linear"
"""The branch of a gated MLP that the activation multiplies. Only a frozen pass reads it."""
INSIDE_ATTENTION = ("rot_q", "rot_k", VALUES, *MAPS)
ROUTING = ("router_logits", "experts", "expert_weights", "expert_out")
PER_NEURON = ("mlp_pre", "mlp_post")
INSIDE_MLP = (*ROUTING, *PER_NEURON)
BRANCHES = ("attn_out", "mlp_out", "extra_out")
"""What a block adds to the stream."""
NUMBERED = (
    *("resid_pre", "attn_in", *PER_HEAD, "attn_out", "resid_mid"),
    *("mlp_in", *INSIDE_MLP, "mlp_out", "extra_in", "extra_out", "resid_post"),
)
"""In the order a block computes them."""
UNCOMMON = ("attn_in", "attn_gate", *ROUTING, "extra_in", "extra_out")
STREAM = ("embed", "pos_embed", "resid_pre", "resid_mid", "resid_post", "attn_in", "mlp_in", "extra_in", *BRANCHES)
"""Sites that are the residual stream, or are added to it."""

OUTPUT = "output"
"""The path of the model itself: the first tensor that it returns."""

_TOP_ALIASES = {
    "hook_embed": "embed",
    "embed.hook_out": "embed",
    "hook_pos_embed": "pos_embed",
    "pos_embed.hook_out": "pos_embed",
    "ln_final.hook_out": "final_norm",
    "unembed.hook_in": "final_norm",
    "hook_unembed": "logits",
    "unembed.hook_out": "logits",
}
_BLOCK_ALIASES = {
    "hook_resid_pre": "resid_pre",
    "hook_in": "resid_pre",
    "hook_resid_mid": "resid_mid",
    "hook_resid_post": "resid_post",
    "hook_out": "resid_post",
    "hook_attn_out": "attn_out",
    "attn.hook_out": "attn_out",
    "hook_mlp_out": "mlp_out",
    "mlp.hook_out": "mlp_out",
    "hook_mlp_in": "mlp_in",
    "ln2.hook_in": "mlp_in",
    "mlp.hook_pre": "mlp_pre",
    "mlp.hook_post": "mlp_post",
    "mlp.out.hook_in": "mlp_post",
    "attn.hook_attn_scores": "scores",
    "attn.o.hook_in": "z",
    **{f"attn.hook_{kind}": kind for kind in ("q", "k", "v", "rot_q", "rot_k", "pattern", "z")},
    **{f"attn.{kind}.hook_out": kind for kind in "qkv"},
}


@dataclass(frozen=True)
class Site:
    """One place in a model: `Site("z", 9, 6)` is `"z.9.6"`. A module's output has the kind `module`.

    In `mlp_pre` and `mlp_post`, `head` is the number of a neuron.
    """

    kind: str
    layer: int | None = None
    head: int | None = None
    path: str | None = None

    def __str__(self) -> str:
        if self.path is not None:
            return self.path
        return ".".join(str(part) for part in (self.kind, self.layer, self.head) if part is not None)

    @property
    def name(self) -> str:
        """A spelling that always resolves to it: a module's path could collide with a kind."""
        return str(self) if self.path is None else f"module:{self.path}"

    @property
    def has_head_axis(self) -> bool:
        """In `expert_out`, experts stand where heads do."""
        return self.kind in (*PER_HEAD, "expert_out") and self.head is None

    @property
    def whole(self) -> "Site":
        """With all its heads or neurons."""
        return Site(self.kind, self.layer, path=self.path)

    @property
    def unit(self) -> str:
        """What its `head` counts."""
        named = {"expert_out": "expert", "feature": "feature"} | dict.fromkeys(PER_NEURON, "neuron")
        return named.get(self.kind, "head")


def unalias(name: str) -> str:
    """Our name for a TransformerLens hook point, unless it is among `moved_aliases`. Other names are unchanged."""
    if (match := re.fullmatch(r"blocks\.([^.]+)\.(.+)", name)) and match[2] in _BLOCK_ALIASES:
        return f"{_BLOCK_ALIASES[match[2]]}.{match[1]}"
    return _TOP_ALIASES.get(name, name)


def split_alias(name: str) -> tuple[str | None, str]:
    """The layer of `blocks.N.rest`, and the rest."""
    match = re.fullmatch(r"blocks\.(-?[0-9]+|\*)\.(.+)", name)
    return (match[1], match[2]) if match else (None, name)


def usual_name(name: str, layers: int, moved: Mapping[str, str | None], known: Iterable[str]) -> str:
    """Our name for a site that is given by an alias, or with its layer counted from the end. A `moved` alias is
    looked for among the `known` names."""
    layer, alias = split_alias(name)
    if alias in moved and layer != "*":
        path = moved[alias] if layer is None else f"{int(layer) + layers * (int(layer) < 0)}.{moved[alias]}"
        return next((own for own in known if f".{own}".endswith(f".{path}")), name)
    name = unalias(name)
    if (match := re.fullmatch(r"(\w+)\.(-[0-9]+)(\..+)?", name)) and -layers <= int(match[2]) < 0:
        return f"{match[1]}.{layers + int(match[2])}{match[3] or ''}"
    return name


def aliases(layer: str) -> list[str]:
    """Every TransformerLens name that we accept, for one layer."""
    return [*_TOP_ALIASES, *(f"blocks.{layer}.{alias}" for alias in _BLOCK_ALIASES)]
