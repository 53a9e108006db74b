"""`Family`: the module paths and conventions of one kind of transformer. The self-checks verify them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Family:
    """Module paths and a few facts, such as `Family(name="llama", norm="rms", blocks="layers", ...)`.

    A path that is None is a part that the family does not have.
    """

    name: str
    """The `model_type` of the Hugging Face configurations that it describes."""
    modality: Literal["text", "image", "audio", "codes"] = "text"
    """`codes` are several streams of ids for each sequence, as MusicGen's codebooks are."""
    pooling: Literal["mean", "first", "last"] = "last"
    norm: Literal["layer", "rms", "rms_plus_one"]
    """`rms_plus_one` multiplies by one plus its weight, as Gemma does."""
    norms_stream: bool = False
    """Whether `attn_norm` and `mlp_norm` act on the stream after each addition, as in BERT, not on what is read."""
    parallel: bool | str = False
    """Whether attention and MLP both read the block's input, or the configuration field that says so."""
    config: str | None = None
    """The field that holds the blocks' configuration, if it is nested."""
    trunk: str = ""
    """The module, below the base model, that each pass calls with its ids, mask and cache."""

    # Below the trunk:
    embed: str | None = None
    pos_embed: str | None = None
    rotary: str | None = None
    rotary_style: Literal["halves", "half_tables", "by_layer_type", "pairs"] = "halves"
    """Dimension i turns with i + r/2. The module may give each angle once (`half_tables`), or take the layer's type.
    With `pairs`, neighbours turn together, and `rotary` is a table of sines and cosines in each attention module."""
    blocks: str
    final_norm: str | None

    # Below each block:
    attn_norm: str | None
    attn: str
    attn_method: str | None = None
    """A method `(query, key, value, mask)` that an older attention module calls in place of `AttentionInterface`."""
    qkv: tuple[str, str, str]
    qkv_layout: Literal["separate", "stacked", "per_head"] = "separate"
    """One fused projection gives all q, all k, all v (`stacked`), or q, k, v for each head in turn."""
    qk_norms: tuple[str, str] | None = None
    """RMS norms between the projections and the rotation, over each head or over all of them."""
    scales_queries: bool = False
    """Whether queries are scaled before attention, rather than scores within it."""
    attn_proj: str
    attn_post_norm: str | None = None
    """What attention's output goes through before it is added: a norm, or a learned scale."""
    cross_attn: str | None = None
    """Attention to an encoder's output, which is added to the stream before `resid_mid`."""
    mlp_norm: str | None
    mlp: str | tuple[str, ...]
    """One module, or those that the block calls one after another."""
    mlp_pre: str | None
    """The projection that feeds the activation function: the gate, in a gated MLP. None with experts."""
    mlp_linear: str | None = None
    """The other branch of a gated MLP. If it is `mlp_pre` too, that gives the gate and then this."""
    mlp_proj: str | None
    mlp_post_norm: str | None = None

    @property
    def mlp_chain(self) -> tuple[str, ...]:
        return (self.mlp,) if isinstance(self.mlp, str) else self.mlp

    @property
    def fuses_gate(self) -> bool:
        return self.mlp_pre is not None and self.mlp_pre == self.mlp_linear
