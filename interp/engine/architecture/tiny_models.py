"""Tiny models with random weights, whose settings are awkward on purpose."""

from typing import Any

import torch
from torch import nn

from interp.errors import InterpError, first_line

VOCABULARY = 97
_SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_TEXT = _SIZES | {"max_position_embeddings": 64, "vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
_GROUPED = _TEXT | {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": None}
_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GEMMA = _GROUPED | _WINDOW | {"head_dim": 6, "query_pre_attn_scalar": 5, "final_logit_softcapping": 4.0}
_IMAGE = _SIZES | {"image_size": 16, "patch_size": 4, "intermediate_size": 48}
_CODES = _TEXT | {"ffn_dim": 48, "num_codebooks": 2, "pad_token_id": VOCABULARY, "bos_token_id": VOCABULARY}
_HEADS = _GROUPED | {"head_dim": 8}
_FOUR = {"num_hidden_layers": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
_LINEAR = _FOUR | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
_MULTIPLIED = {"residual_multiplier": 0.4, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
_MULTIPLIED |= {"attention_multiplier": 0.2}
_BY_AXIS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_QWEN3_5 = _GROUPED | _LINEAR | {"head_dim": 32, "rope_parameters": _BY_AXIS | {"partial_rotary_factor": 0.25}}
_QWEN3_5 |= {"layer_types": ["linear_attention", "full_attention"] * 2}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 16}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_PER_LAYER: dict[str, Any] = _HEADS | {
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "pad_token_id": 0,
}
_PER_LAYER |= _FOUR | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = _PER_LAYER | {"global_head_dim": 16, "final_logit_softcapping": 4.0}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4}
_LATENT |= {"qk_nope_head_dim": 8, "v_head_dim": 8, "n_group": 1, "topk_group": 1}
# Windows, caps and head widths are set so that ignoring any of them would show on a short prompt.
_SETTINGS: dict[str, dict[str, Any]] = {
    "gpt2": _TEXT,
    "gpt_neox": _TEXT | {"intermediate_size": 48, "rotary_pct": 0.5},
    "gptj": _TEXT | {"rotary_dim": 4},
    "opt": _TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32, "pad_token_id": None},
    "llama": _GROUPED | {"attention_bias": True},
    "mistral": _GROUPED | {"sliding_window": 4},
    "qwen2": _GROUPED | _WINDOW | {"use_sliding_window": True},
    "qwen3": _GROUPED | {"head_dim": 12, "attention_bias": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "attention_bias": True},
    "gemma3_text": _GEMMA,
    "gemma3": {"text_config": _GEMMA, "vision_config": _IMAGE, "mm_tokens_per_image": 4},
    "phi3": _GROUPED | {"sliding_window": 5, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 64},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "qwen3_moe": _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": _GROUPED | _WINDOW | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "olmo2": _GROUPED,
    "olmo": _GROUPED,
    "olmo3": _GROUPED | _WINDOW,
    "olmoe": _GROUPED | _EXPERTS,
    "smollm3": _GROUPED | _FOUR,
    "gemma": _HEADS,
    "ministral": _HEADS | _WINDOW,
    "ministral3": _HEADS,
    "mistral3": {
        "text_config": _HEADS | {"model_type": "mistral"},
        "vision_config": _IMAGE | {"model_type": "pixtral", "head_dim": 8},
    },
    "qwen3_vl": {
        "text_config": _HEADS | {"rope_parameters": _BY_AXIS},
        "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    },
    "llama4_text": _HEADS | _FOUR | {"num_local_experts": 4, "intermediate_size_mlp": 48, "attention_chunk_size": 4},
    "phi": _GROUPED,
    "granite": _GROUPED | _MULTIPLIED,
    "cohere2": _GROUPED | _WINDOW,
    "glm4": _HEADS,
    "glm4_moe": _HEADS | _ROUTED,
    "deepseek_v3": _GROUPED | _ROUTED | _LATENT,
    "gpt_neo": _TEXT | _FOUR | {"num_layers": 4, "attention_types": [[["global", "local"], 2]], "window_size": 4},
    "bloom": _TEXT,
    "falcon": _TEXT,
    "qwen3_5": {"text_config": _QWEN3_5, "vision_config": _QWEN_VISION},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": {"text_config": _QWEN3_5 | _SHARED_EXPERT, "vision_config": _QWEN_VISION},
    "qwen3_next": _HEADS | _LINEAR | _SHARED_EXPERT,
    "olmo_hybrid": _GROUPED | _LINEAR | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": _GROUPED | _FOUR | {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": _GROUPED
    | _FOUR
    | _MAMBA
    | _MULTIPLIED
    | {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 4, "shared_intermediate_size": 16},
    "nemotron_h": {key: value for key, value in _HEADS.items() if key != "num_hidden_layers"}
    | {"layers_block_type": ["mamba", "attention", "mlp", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 8}
    | {"n_groups": 1, "ssm_state_size": 8, "chunk_size": 8},
    "falcon_h1": _HEADS | _MAMBA | {"mamba_d_ssm": 32, "key_multiplier": 0.5, "attention_out_multiplier": 0.7},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 3, "vocab_size": VOCABULARY, "state_size": 4}
    | {"bos_token_id": None, "eos_token_id": None},
    "gemma4": {"text_config": _GEMMA4, "vision_config": None, "audio_config": None},
    "gemma4_text": _GEMMA4 | {"num_kv_shared_layers": 2},
    "gemma3n_text": _PER_LAYER
    | {"num_kv_shared_layers": 0, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "musicgen_decoder": _CODES,
    "musicgen": {
        "decoder": _CODES,
        "text_encoder": {
            "model_type": "t5",
            "d_model": 16,
            "d_ff": 16,
            "num_layers": 1,
            "num_heads": 2,
            "vocab_size": 9,
        },
        "audio_encoder": {"model_type": "encodec", "hidden_size": 8, "num_filters": 2, "codebook_size": 128},
    },
    "bert": _TEXT | {"intermediate_size": 48},
    "roberta": _TEXT | {"intermediate_size": 48},
    "distilbert": _TEXT | {"hidden_dim": 48},
    "vit": _IMAGE,
    "dinov2": _IMAGE,
    "whisper": {
        "d_model": 32,
        "encoder_layers": 3,
        "encoder_attention_heads": 4,
        "encoder_ffn_dim": 48,
        "decoder_layers": 1,
        "decoder_attention_heads": 2,
        "decoder_ffn_dim": 8,
        "max_source_positions": 50,
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
    },
}
TINY_TYPES = tuple(_SETTINGS)
_CLASSES = {
    "musicgen_decoder": "MusicgenForCausalLM",
    "musicgen": "MusicgenForConditionalGeneration",
    "bert": "BertForMaskedLM",
    "roberta": "RobertaForMaskedLM",
    "distilbert": "DistilBertForMaskedLM",
    "vit": "ViTForImageClassification",
    "dinov2": "Dinov2Model",
    "whisper": "WhisperModel",
}


def tiny_module(family: str, seed: int = 0, attention: str | None = None, **overrides: Any) -> nn.Module:
    """A tiny model of a family. Every weight is random, and large enough for attention to be selective."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it remarks on special ids beyond so small a vocabulary
    try:
        settings = _SETTINGS.get(family, _GROUPED) | overrides
        config = transformers.AutoConfig.for_model(family, **settings)
        auto = (
            transformers.AutoModelForImageTextToText if "text_config" in settings else transformers.AutoModelForCausalLM
        )
        build = auto.from_config
        build = getattr(transformers, _CLASSES[family])._from_config if family in _CLASSES else build
        with torch.random.fork_rng(devices=[]):
            module = build(config, attn_implementation=attention)
    except (ValueError, TypeError, AttributeError) as error:
        raise InterpError(f"No tiny {family!r} model can be built: {first_line(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    return randomise(module, seed)


def randomise(module: nn.Module, seed: int) -> nn.Module:
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + 0.2 * noise if weight.ndim == 1 and name.endswith("weight") else 0.25 * noise)
        for name, scalar in module.named_buffers():
            if name.endswith("layer_scalar"):  # Gemma 4's checkpoints hold other numbers than 1
                scalar.uniform_(0.5, 1.0, generator=generator)
    return module.eval()


def tiny_processor(family: str) -> Any:
    """What prepares inputs of the size that the tiny model takes; None for one that reads ids."""
    import transformers

    if family == "whisper":
        return transformers.WhisperFeatureExtractor(chunk_length=1)
    return transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}) if family in ("vit", "dinov2") else None
