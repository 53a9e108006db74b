"""Every site of one unpadded input for the further families, by ordinary hooks on an eager model.

The paths are written out from transformers' modelling files, and attention is read from the model's own function.
"""

import sys
from unittest import mock

import torch

_LLAMA = {
    "blocks": "model.layers", "attn": "self_attn", "q": "self_attn.q_proj", "k": "self_attn.k_proj",
    "v": "self_attn.v_proj", "z": "<self_attn.o_proj", "attn_out": "self_attn", "mlp_out": "mlp",
    "resid_mid": "<post_attention_layernorm", "mlp_pre": "mlp.gate_proj", "mlp_post": "<mlp.down_proj",
}  # fmt: skip
"""A path means a module's output, and with `<` its input."""
_EXPERTS = {kind: path for kind, path in _LLAMA.items() if kind not in ("mlp_pre", "mlp_post")}
_POST = {"attn_out": "post_attention_layernorm", "mlp_out": "post_feedforward_layernorm"}
_GEMMA = _LLAMA | _POST | {"resid_mid": "<pre_feedforward_layernorm"}
_OPT = _LLAMA | {
    "blocks": "model.decoder.layers", "z": "<self_attn.out_proj", "resid_mid": "<final_layer_norm", "mlp_pre": "fc1",
    "mlp_post": "<fc2", "mlp_out": "fc2",
}  # fmt: skip
_BERT = {
    "blocks": "bert.encoder.layer", "attn": "attention.self", "q": "attention.self.query", "k": "attention.self.key",
    "v": "attention.self.value", "z": "<attention.output.dense", "attn_out": "attention.output.dense",
    "resid_mid": "attention", "mlp_pre": "intermediate.dense", "mlp_post": "intermediate", "mlp_out": "output.dense",
}  # fmt: skip
_VIT = {
    "blocks": "vit.layers", "attn": "attention", "q": "attention.q_proj", "k": "attention.k_proj",
    "v": "attention.v_proj", "z": "<attention.o_proj", "attn_out": "attention", "resid_mid": "<layernorm_after",
    "mlp_pre": "mlp.fc1", "mlp_post": "<mlp.fc2", "mlp_out": "mlp",
}  # fmt: skip
PATHS = {
    **dict.fromkeys(("mistral", "qwen2", "qwen3"), _LLAMA),
    **dict.fromkeys(("mixtral", "qwen3_moe", "gpt_oss"), _EXPERTS),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA),
    "gemma3": _GEMMA | {"blocks": "model.language_model.layers"},
    "olmo2": _LLAMA | _POST | {"resid_mid": "<mlp"},
    "phi3": _LLAMA | dict.fromkeys("qkv", "self_attn.qkv_proj") | {"mlp_pre": "mlp.gate_up_proj"},
    "gptj": {
        "blocks": "transformer.h", "attn": "attn", "q": "attn.q_proj", "k": "attn.k_proj", "v": "attn.v_proj",
        "z": "<attn.out_proj", "attn_out": "attn", "mlp_pre": "mlp.fc_in", "mlp_post": "<mlp.fc_out", "mlp_out": "mlp",
    },
    "opt": _OPT,
    "musicgen_decoder": _OPT,
    "musicgen": _OPT | {"blocks": "decoder.model.decoder.layers"},
    "whisper": _OPT | {"blocks": "encoder.layers"},
    "bert": _BERT,
    "roberta": _BERT | {"blocks": "roberta.encoder.layer"},
    "distilbert": {
        "blocks": "distilbert.transformer.layer", "attn": "attention", "q": "attention.q_lin", "k": "attention.k_lin",
        "v": "attention.v_lin", "z": "<attention.out_lin", "attn_out": "attention", "resid_mid": "sa_layer_norm",
        "mlp_pre": "ffn.lin1", "mlp_post": "<ffn.lin2", "mlp_out": "ffn",
    },
    "vit": _VIT,
    "dinov2": _VIT | {
        "blocks": "encoder.layer", "attn_out": "layer_scale1", "resid_mid": "<norm2", "mlp_out": "layer_scale2"
    },
}  # fmt: skip


def family_sites(module, call):
    """`call(module)` runs one input."""
    family = module.config.model_type
    paths = PATHS[family]
    blocks, inputs, outputs, attended = module.get_submodule(paths["blocks"]), {}, {}, {}

    def keep(part, args, output):
        inputs[part], outputs[part] = args[0] if args else None, output[0] if isinstance(output, tuple) else output

    first = blocks[0].get_submodule(paths["attn"])
    home, name = (type(first), "_attn") if family == "gptj" else (sys.modules[type(first).__module__], _EAGER)
    own = getattr(home, name)

    def spy(part, query, key, *args, **options):
        z, pattern = own(part, query, key, *args, **options)
        attended[part] = {"rot_q": query.transpose(1, 2), "rot_k": key.transpose(1, 2), "pattern": pattern}
        return z, pattern

    handles = [part.register_forward_hook(keep) for part in blocks.modules()]
    with torch.no_grad(), mock.patch.object(home, name, spy):
        sites = {"output": call(module)[0]}
    for handle in handles:
        handle.remove()

    for layer, block in enumerate(blocks):
        found = {
            "resid_pre": inputs[block],
            "resid_post": outputs[block],
            **attended[block.get_submodule(paths["attn"])],
        }
        for kind in paths.keys() - {"blocks", "attn"}:
            value = (inputs if paths[kind][0] == "<" else outputs)[block.get_submodule(paths[kind].lstrip("<"))]
            found[kind] = value.reshape(*inputs[block].shape[:2], -1)
        width = found["rot_q"].shape[-1]
        if family == "phi3":
            found["q"], found["k"], found["v"] = found["q"].split([4 * width, 2 * width, 2 * width], dim=-1)
            found["mlp_pre"] = found["mlp_pre"].chunk(2, dim=-1)[0]
        found |= {kind: found[kind].unflatten(-1, (-1, width)) for kind in "qkvz"}
        sites |= {f"{kind}.{layer}": value for kind, value in found.items()}
    return sites


_EAGER = "eager_attention_forward"
