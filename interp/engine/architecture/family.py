"""`Family`: the module paths and conventions of one kind of transformer. The self-checks verify them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Outputs = tuple[tuple[str, float], ...]
"""Modules whose outputs are added to the stream, each with its multiplier, in the order in which they run."""


class HeadLayout(NamedTuple):
    """The sizes of one layer's attention."""

    queries: int
    keys: int
    width: int
    """Of a query or a key."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """Module paths and a few facts, such as `Family(name="llama", blocks="layers", final_norm="norm", ...)`.

    A path that is None is a part that the family does not have. `load` infers a record where none is written.
    """

    name: str
    """The `model_type` of the Hugging Face configurations that it describes."""
    modality: Literal["text", "image", "audio", "codes"] = "text"
    """`codes` are several streams of ids for each sequence, as MusicGen's codebooks are."""
    causal: bool = True
    """False if later tokens act on earlier ones, though the attention modules do not say so."""
    pooling: Literal["mean", "first", "last"] = "last"
    norm: Literal["layer", "rms", "rms_plus_one"] | None = None
    """`rms_plus_one` multiplies by one plus its weight, as Gemma does. By default each norm is probed."""
    norms_stream: bool = False
    """Whether `attn_norm` and `mlp_norm` act on the stream after each addition, as in BERT, not on what is read."""
    config: str | None = None
    """The field that holds the blocks' configuration, if it is nested."""
    trunk: str = ""
    """The module, below the base model, that each pass calls with its ids, mask and cache."""
    layers: tuple["Family", ...] = ()
    """A record for each block, where they differ. Its rotation and what lies below the block are read from that."""
    missing: tuple[tuple[str, str], ...] = ()
    """Kinds of site that are not offered, each with the reason."""

    # Below the trunk:
    embed: str | None = None
    embed_scale: float = 1.0
    pos_embed: str | None = None
    positions_from_mask: bool = False
    """Whether `pos_embed` skips padding by itself, without `position_ids`."""
    rotary: str | None = None
    rotary_style: Literal["halves", "half_tables", "interleaved", "complex", "by_layer_type", "pairs"] = "halves"
    """The module's tables hold each angle in both `halves`, once (`half_tables`), twice in a row (`interleaved`) or as
    `complex` numbers. With `by_layer_type` it also takes the layer's type. With `pairs`, neighbours turn together, and
    `rotary` is a table of sines and cosines in each attention module."""
    rotates_neighbours: bool = False
    """Otherwise dimension i turns with i + r/2."""
    position_axes: int = 0
    """How many kinds of position the rotary module takes, if it has an axis for them, as for time, height and width."""
    blocks: str
    final_norm: str | None
    final_scale: float = 1.0
    """What multiplies the final norm's output before the unembedding."""
    logit_scale: float = 1.0
    logit_cap: float | None = None
    """By default the configuration's `final_logit_softcapping`. Infinity is no cap."""

    # Below each block:
    parallel: bool | str = False
    """Whether attention and MLP both read the block's input, or the configuration field that says so."""
    attn_norm: str | None = None
    attn: str | None = None
    """The mixer: attention or, without `attn_proj`, whatever else moves information between positions."""
    attn_method: str | None = None
    """A method `(query, key, value, mask)` that an older attention module calls in place of `AttentionInterface`."""
    attn_inline: bool = False
    """Whether the module's `forward` computes attention itself, with torch's products and softmax or with SDPA."""
    heads: HeadLayout | None = None
    """By default those of the configuration."""
    qkv: tuple[str, str, str] | None = None
    """None where they are not projections of the mixer's input, as in latent attention."""
    qkv_layout: Literal["separate", "stacked", "per_head", "gated"] = "separate"
    """One fused projection gives all q, all k, all v (`stacked`), or q, k, v for each head in turn. With `gated`,
    the projections are separate, and the first gives each head's query and then its gate."""
    attn_gate: str | None = None
    """The projection whose sigmoid multiplies the heads' outputs."""
    qk_norms: tuple[str, str] | None = None
    """Norms between the projections and the rotation, over each head or over all of them."""
    v_norm: str | None = None
    qk_scales: tuple[float, float] = (1.0, 1.0)
    scales_queries: bool = False
    """Whether queries are scaled before attention, rather than scores within it."""
    attn_scale: float | None = None
    """Of the scores. By default the module's `scaling`, or one over the root of a head's width."""
    biased_scores: bool = False
    """Whether something is added to the scores besides the mask, as by ALiBi."""
    shares_kv: bool = False
    """Whether it attends with the keys and values of an earlier layer."""
    attn_proj: str | None = None
    attn_post_norm: str | None = None
    """What attention's output goes through before it is added: a norm, or a learned scale."""
    attn_outputs: Outputs = ()
    """By default `attn_post_norm`, or else `attn`."""
    cross_attn: str | None = None
    """Attention to an encoder's output, which is added to the stream before `resid_mid`."""
    mlp_norm: str | None = None
    mlp: str | tuple[str, ...] = ()
    """One module, or those that the block calls one after another. Empty if `mlp_outputs` run side by side."""
    mlp_pre: str | None = None
    """The projection that feeds the activation function: the gate, in a gated MLP. None with experts."""
    mlp_linear: str | None = None
    """The other branch of a gated MLP. If it is `mlp_pre` too, that gives the gate and then this."""
    mlp_proj: str | None = None
    router: str | None = None
    """The module whose first linear product scores the experts."""
    experts: str | None = None
    """The module that is called with the tokens, their chosen experts and those experts' weights."""
    mlp_post_norm: str | None = None
    mlp_outputs: Outputs = ()
    """By default `mlp_post_norm`, or else the last of `mlp`."""
    extra_outputs: Outputs = ()
    """A third branch, which is added after the MLP, such as Gemma 4's embedding for each layer."""
    extra_entry: str | None = None
    """The module through which that branch reads the stream."""
    stream_scale: float = 1.0
    """What multiplies the stream at the end of the block."""

    @property
    def mlp_chain(self) -> tuple[str, ...]:
        return (self.mlp,) if isinstance(self.mlp, str) else self.mlp

    @property
    def fuses_gate(self) -> bool:
        return self.mlp_pre is not None and self.mlp_pre == self.mlp_linear

    @property
    def shares_norm(self) -> bool:
        return self.mlp_norm is not None and self.mlp_norm == self.attn_norm

    def outputs(self, kind: str) -> Outputs:
        """Whose sum the site `attn_out`, `mlp_out` or `extra_out` is. Empty if the block has no such branch."""
        if kind == "extra_out":
            return self.extra_outputs
        if kind == "attn_out":
            stated, last = self.attn_outputs, self.attn_proj if self.norms_stream else self.attn_post_norm or self.attn
        else:
            stated, last = self.mlp_outputs, self.mlp_post_norm or next(reversed(self.mlp_chain), None)
        return stated or (() if last is None else ((last, 1.0),))

    def projection(self, kind: str) -> str | None:
        """The path of the projection that gives the site `q`, `k`, `v` or `attn_gate`."""
        return self.attn_gate if kind == "attn_gate" else self.qkv and self.qkv["qkv".index(kind)]
