"""Where each family of transformers keeps its parts. A family is data; `checks` verifies it on the model."""

from dataclasses import dataclass
from typing import Literal

from interp.errors import InterpError, suggest


@dataclass(frozen=True, kw_only=True)
class Family:
    """The module paths of a pre-norm decoder, such as `Family(name="llama", blocks="layers", ...)`."""

    name: str
    """The `model_type` of the Hugging Face configurations that it describes."""
    norm: Literal["layer", "rms"]
    parallel_flag: str | None = None
    """The configuration field that is true when attention and MLP both read the block's input."""

    pooling: Literal["mean", "first", "last"] = "last"

    # Below the base model:
    embed: str
    pos_embed: str | None = None
    rotary: str | None = None
    blocks: str
    final_norm: str

    # Below each block:
    attn_norm: str
    attn: str
    qkv: tuple[str, str, str]
    qkv_layout: Literal["separate", "stacked", "per_head"] = "separate"
    """One fused projection gives all q, all k, all v (`stacked`), or q, k, v for each head in turn."""
    attn_proj: str
    mlp_norm: str
    mlp: str
    mlp_in: str
    """The projection that feeds the activation function: the gate, in a gated MLP."""
    mlp_linear: str | None = None
    """The other branch of a gated MLP."""
    mlp_proj: str


GPT2 = Family(
    name="gpt2",
    norm="layer",
    embed="wte",
    pos_embed="wpe",
    blocks="h",
    final_norm="ln_f",
    attn_norm="ln_1",
    attn="attn",
    qkv=("attn.c_attn",) * 3,
    qkv_layout="stacked",
    attn_proj="attn.c_proj",
    mlp_norm="ln_2",
    mlp="mlp",
    mlp_in="mlp.c_fc",
    mlp_proj="mlp.c_proj",
)

GPT_NEOX = Family(
    name="gpt_neox",
    norm="layer",
    parallel_flag="use_parallel_residual",
    embed="embed_in",
    rotary="rotary_emb",
    blocks="layers",
    final_norm="final_layer_norm",
    attn_norm="input_layernorm",
    attn="attention",
    qkv=("attention.query_key_value",) * 3,
    qkv_layout="per_head",
    attn_proj="attention.dense",
    mlp_norm="post_attention_layernorm",
    mlp="mlp",
    mlp_in="mlp.dense_h_to_4h",
    mlp_proj="mlp.dense_4h_to_h",
)

LLAMA = Family(
    name="llama",
    norm="rms",
    embed="embed_tokens",
    rotary="rotary_emb",
    blocks="layers",
    final_norm="norm",
    attn_norm="input_layernorm",
    attn="self_attn",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attn_proj="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp="mlp",
    mlp_in="mlp.gate_proj",
    mlp_linear="mlp.up_proj",
    mlp_proj="mlp.down_proj",
)

FAMILIES = {family.name: family for family in (GPT2, GPT_NEOX, LLAMA)}


def find_family(given: "str | Family | None", model_type: str | None) -> Family | None:
    """The family that the user named, or else the one for this `model_type`, if we know it."""
    if given is None:
        return FAMILIES.get(model_type or "")
    if isinstance(given, Family):
        return given
    if given not in FAMILIES:
        raise InterpError(
            f"There is no family {given!r}.{suggest(str(given), FAMILIES)} Families: {', '.join(FAMILIES)}."
        )
    return FAMILIES[given]
