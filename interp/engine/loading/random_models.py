"""Models with random weights: a tiny one of each family for tests, and an untrained copy as a control."""

import copy
from typing import Any

import torch
from torch import nn

from interp.engine.model import Model
from interp.errors import InterpError, first_line

VOCABULARY = 97
_SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_TEXT = _SIZES | {"max_position_embeddings": 64, "vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}
_GROUPED = _TEXT | {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": None}
_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GEMMA = _GROUPED | _WINDOW | {"head_dim": 6, "query_pre_attn_scalar": 5, "final_logit_softcapping": 4.0}
_IMAGE = _SIZES | {"image_size": 16, "patch_size": 4, "intermediate_size": 48}
_CODES = _TEXT | {"ffn_dim": 48, "num_codebooks": 2, "pad_token_id": VOCABULARY, "bos_token_id": VOCABULARY}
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
_CLASSES = {
    "gemma3": "Gemma3ForConditionalGeneration",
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
        build = transformers.AutoModelForCausalLM.from_config
        build = getattr(transformers, _CLASSES[family])._from_config if family in _CLASSES else build
        with torch.random.fork_rng(devices=[]):
            module = build(config, attn_implementation=attention)
    except (ValueError, TypeError, AttributeError) as error:
        raise InterpError(f"No tiny {family!r} model can be built: {first_line(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + 0.2 * noise if weight.ndim == 1 and name.endswith("weight") else 0.25 * noise)
    return module.eval()


def tiny_processor(family: str) -> Any:
    """What prepares inputs of the size that the tiny model takes; None for one that reads ids."""
    import transformers

    if family == "whisper":
        return transformers.WhisperFeatureExtractor(chunk_length=1)
    return transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}) if family in ("vit", "dinov2") else None


def untrained_copy(model: Model, seed: int = 0) -> Model:
    """The model with fresh weights, as transformers initialises them: the control for what training added."""
    module = model.architecture.module
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            fresh = type(module)._from_config(copy.deepcopy(module.config))  # type: ignore[attr-defined]
    except (AttributeError, TypeError, ValueError) as error:
        raise InterpError(
            f"No untrained copy of {model.name} can be built from its configuration ({first_line(error)})."
        ) from error
    return Model(
        fresh.to(model.device, model.dtype).eval(),
        tokenizer=model.tokenizer,
        processor=model.processor,
        family=model.architecture.known_family,
        bos=model.vocabulary.bos,
        name=f"{model.name}, untrained",
    )
