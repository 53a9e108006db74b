"""The families that interp knows, and those that other packages add."""

from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

from interp.engine.architecture.family import Family
from interp.errors import InterpError, first_line, suggest

GROUP = "interp.families"


def _each(template: str, names: Any = "qkv") -> Any:
    return tuple(template.format(name) for name in names)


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
    mlp_pre="mlp.c_fc",
    mlp_proj="mlp.c_proj",
)
GPTJ = Family(
    name="gptj",
    norm="layer",
    parallel=True,
    embed="wte",
    rotary="embed_positions",
    rotary_style="pairs",
    blocks="h",
    final_norm="ln_f",
    attn_norm="ln_1",
    attn="attn",
    attn_method="_attn",
    qkv=_each("attn.{}_proj"),
    attn_proj="attn.out_proj",
    mlp_norm="ln_1",
    mlp="mlp",
    mlp_pre="mlp.fc_in",
    mlp_proj="mlp.fc_out",
)
GPT_NEOX = Family(
    name="gpt_neox",
    norm="layer",
    parallel="use_parallel_residual",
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
    mlp_pre="mlp.dense_h_to_4h",
    mlp_proj="mlp.dense_4h_to_h",
)
OPT = Family(
    name="opt",
    norm="layer",
    trunk="decoder",
    embed="embed_tokens",
    pos_embed="embed_positions",
    blocks="layers",
    final_norm="final_layer_norm",
    attn_norm="self_attn_layer_norm",
    attn="self_attn",
    qkv=_each("self_attn.{}_proj"),
    scales_queries=True,
    attn_proj="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    mlp=("fc1", "activation_fn", "fc2"),
    mlp_pre="fc1",
    mlp_proj="fc2",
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
    qkv=_each("self_attn.{}_proj"),
    attn_proj="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp="mlp",
    mlp_pre="mlp.gate_proj",
    mlp_linear="mlp.up_proj",
    mlp_proj="mlp.down_proj",
)
_QK_NORMS = _each("self_attn.{}_norm", "qk")
_EXPERTS: dict[str, Any] = {"mlp_pre": None, "mlp_linear": None, "mlp_proj": None}
_POST_NORMS: dict[str, Any] = {
    "attn_post_norm": "post_attention_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
GEMMA2 = replace(LLAMA, name="gemma2", norm="rms_plus_one", mlp_norm="pre_feedforward_layernorm", **_POST_NORMS)
GEMMA3 = replace(GEMMA2, name="gemma3_text", qk_norms=_QK_NORMS, rotary_style="by_layer_type")
_LIKE_LLAMA = (
    replace(LLAMA, name="mistral"),
    replace(LLAMA, name="qwen2"),
    replace(LLAMA, name="qwen3", qk_norms=_QK_NORMS),
    GEMMA2,
    GEMMA3,
    replace(
        GEMMA3,
        name="gemma3",
        config="text_config",
        embed="language_model.embed_tokens",
        rotary="language_model.rotary_emb",
        blocks="language_model.layers",
        final_norm="language_model.norm",
    ),
    replace(
        LLAMA,
        name="phi3",
        qkv=("self_attn.qkv_proj",) * 3,
        qkv_layout="stacked",
        mlp_pre="mlp.gate_up_proj",
        mlp_linear="mlp.gate_up_proj",
    ),
    replace(LLAMA, name="olmo2", attn_norm=None, mlp_norm=None, qk_norms=_QK_NORMS, **_POST_NORMS),
    replace(LLAMA, name="mixtral", **_EXPERTS),
    replace(LLAMA, name="qwen3_moe", qk_norms=_QK_NORMS, **_EXPERTS),
    replace(LLAMA, name="gpt_oss", rotary_style="half_tables", **_EXPERTS),
)

_LIKE_OPT = replace(OPT, embed=None, pos_embed=None, final_norm="layer_norm", pooling="mean")
WHISPER = replace(_LIKE_OPT, name="whisper", modality="audio", trunk="")
MUSICGEN_DECODER = replace(
    _LIKE_OPT, name="musicgen_decoder", modality="codes", scales_queries=False, cross_attn="encoder_attn"
)
MUSICGEN = replace(MUSICGEN_DECODER, name="musicgen", config="decoder", trunk="decoder.model.decoder")

BERT = Family(
    name="bert",
    pooling="first",
    norm="layer",
    norms_stream=True,
    embed="embeddings.word_embeddings",
    pos_embed="embeddings.position_embeddings",
    blocks="encoder.layer",
    final_norm=None,
    attn_norm="attention.output.LayerNorm",
    attn="attention.self",
    qkv=_each("attention.self.{}", ("query", "key", "value")),
    attn_proj="attention.output.dense",
    mlp_norm="output.LayerNorm",
    mlp=("intermediate", "output.dense"),
    mlp_pre="intermediate.dense",
    mlp_proj="output.dense",
)
DISTILBERT = replace(
    BERT,
    name="distilbert",
    blocks="transformer.layer",
    attn_norm="sa_layer_norm",
    attn="attention",
    qkv=_each("attention.{}_lin"),
    attn_proj="attention.out_lin",
    mlp_norm="output_layer_norm",
    mlp="ffn",
    mlp_pre="ffn.lin1",
    mlp_proj="ffn.lin2",
)
VIT = Family(
    name="vit",
    modality="image",
    pooling="first",
    norm="layer",
    blocks="layers",
    final_norm="layernorm",
    attn_norm="layernorm_before",
    attn="attention",
    qkv=_each("attention.{}_proj"),
    attn_proj="attention.o_proj",
    mlp_norm="layernorm_after",
    mlp="mlp",
    mlp_pre="mlp.fc1",
    mlp_proj="mlp.fc2",
)
DINOV2 = replace(
    VIT,
    name="dinov2",
    blocks="encoder.layer",
    attn_norm="norm1",
    attn_post_norm="layer_scale1",
    mlp_norm="norm2",
    mlp_post_norm="layer_scale2",
)

_DECODERS = (GPT2, GPT_NEOX, GPTJ, OPT, LLAMA, *_LIKE_LLAMA, MUSICGEN_DECODER, MUSICGEN)
_ENCODERS = (BERT, replace(BERT, name="roberta"), DISTILBERT, VIT, DINOV2, WHISPER)
BUILT_IN = {family.name: family for family in (*_DECODERS, *_ENCODERS)}
_registered: dict[str, Family] = {}


def register_family(family: Family) -> None:
    """`interp.register_family(replace(interp.family("llama"), name="mine"))` teaches `load` a `model_type`.

    A package can do the same for the command line, by an entry point of that name in the group `interp.families`.
    """
    if not isinstance(family, Family):
        raise InterpError(f"A family is an `interp.Family`, not a {type(family).__name__}.")
    if family != BUILT_IN.get(family.name, family):
        raise InterpError(f"{family.name!r} is built in. To use another record for one model, give `load` a `family`.")
    _registered[family.name] = family


def family_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *_registered, *entry_points(group=GROUP).names]))


def family(name: str) -> Family:
    """`interp.family("llama")` is the record of that name, to read or to derive another from."""
    if (found := _lookup(name)) is None:
        names = family_names()
        raise InterpError(f"There is no family {name!r}.{suggest(str(name), names)} Families: {', '.join(names)}.")
    return found


def find_family(given: str | Family | None, model_type: str | None) -> Family | None:
    """The family that the user named, or else the one for this `model_type`, if we know it."""
    if given is None:
        return _lookup(model_type) if model_type else None
    return given if isinstance(given, Family) else family(given)


def _lookup(name: str) -> Family | None:
    if found := BUILT_IN.get(name) or _registered.get(name):
        return found
    for point in entry_points(group=GROUP, name=name):
        try:
            found = point.load()
        except Exception as error:  # a plug-in's import can fail in any way
            raise InterpError(f"The family {name!r} ({point.value}) failed to import: {first_line(error)}") from error
        if not isinstance(found, Family):
            raise InterpError(f"The family {name!r} ({point.value}) is not an `interp.Family`.")
    return found
