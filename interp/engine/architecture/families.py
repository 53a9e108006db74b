"""The written records: for the models whose structure cannot be inferred, and those that other packages add."""

from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

from interp.engine.architecture.family import Family
from interp.errors import InterpError, first_line

GROUP = "interp.families"


def _each(template: str, names: Any = "qkv") -> Any:
    return tuple(template.format(name) for name in names)


# Its attention is a method of its own, and its rotation a table that no module returns.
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
WHISPER = Family(
    name="whisper",
    modality="audio",
    pooling="mean",
    norm="layer",
    blocks="layers",
    final_norm="layer_norm",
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
MUSICGEN_DECODER = replace(
    WHISPER, name="musicgen_decoder", modality="codes", trunk="decoder", scales_queries=False, cross_attn="encoder_attn"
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

_DECODERS = (GPTJ, MUSICGEN_DECODER, MUSICGEN)
_ENCODERS = (BERT, replace(BERT, name="roberta", positions_from_mask=True), DISTILBERT, VIT, DINOV2, WHISPER)
BUILT_IN = {family.name: family for family in (*_DECODERS, *_ENCODERS)}
_registered: dict[str, Family] = {}


def register_family(family: Family) -> None:
    """`interp.register_family(replace(interp.family("llama"), name="mine"))` is used in place of inference.

    A package can do the same for the command line, by an entry point of that name in the group `interp.families`.
    """
    if not isinstance(family, Family):
        raise InterpError(f"A family is an `interp.Family`, not a {type(family).__name__}.")
    if family != BUILT_IN.get(family.name, family):
        raise InterpError(f"{family.name!r} is built in. To use another record for one model, give `load` a `family`.")
    _registered[family.name] = family


def written_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *_registered, *entry_points(group=GROUP).names]))


def written_family(name: str) -> Family | None:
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
