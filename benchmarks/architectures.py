"""Every causal model type of transformers, built tiny: `python -m benchmarks.architectures [TYPE ...]`.

Each is put to the tests' oracles. `load` times the loading of SmolLM2-135M, and `peer` compares with interp-engine.
"""

import argparse
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import interp
from benchmarks.timing import seconds
from interp.engine import relative_gap, tiny_module
from interp.engine.architecture.tiny_models import TINY_TYPES, VOCABULARY, randomise
from interp.errors import first_line
from tests.oracles import ORACLES, ROWS, own_pass

_LAYERS, _MOST_WEIGHTS = 4, 30e6
_PEER_NAMES = {name: name for name in ("resid_pre", "resid_mid", "resid_post", "z", "mlp_pre", "router_logits")}
_PEER_NAMES |= {"attn_out": "attn_out_post", "mlp_out": "mlp_out_post", "mlp_post": "mlp_act", "pattern": "attn_probs"}
# fmt: off
_SIZES = {
    32: ("hidden_size", "n_embd", "d_model", "emb_dim", "embed_dim", "embedding_size", "word_embed_proj_dim",
         "attention_hidden_size", "lru_width", "embedding_dim", "mamba_d_ssm", "input_embedding_size",
         "output_embedding_size"),
    48: ("intermediate_size", "ffn_dim", "n_inner", "d_ff", "dff", "d_inner", "decoder_ffn_dim", "ffn_hidden_size",
         "intermediate_size_mlp", "dense_intermediate_size", "dim_ff", "mlp_intermediate_size"),
    16: ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size", "q_lora_rank",
         "kv_lora_rank", "expert_ffn_hidden_size", "moe_shared_expert_intermediate_size", "o_lora_rank"),
    8: ("head_dim", "d_head", "dim_head", "v_head_dim", "kv_channels", "linear_key_head_dim", "linear_value_head_dim",
        "mamba_d_state", "mamba_chunk_size", "chunk_size", "state_size", "ssm_state_size", "mamba_head_dim",
        "index_head_dim", "hidden_size_per_layer_input", "global_head_dim", "qk_head_dim", "linear_head_dim"),
    4: ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads",
        "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "qk_rope_head_dim",
        "qk_nope_head_dim", "rotary_dim", "mamba_n_heads", "mamba_num_heads", "linear_num_value_heads",
        "sliding_window", "index_n_heads", "linear_num_heads",
        "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"),
    2: ("num_key_value_heads", "num_experts_per_tok", "moe_topk", "moe_k", "linear_num_key_heads"),
    1: ("n_group", "topk_group", "n_groups", "mamba_n_groups", "first_k_dense_replace"),
    VOCABULARY: ("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"),
}
# fmt: on
_ROUTED = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_EXTRAS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3], "mamba_d_head": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"head_dim": 16},
    "deepseek_v2": _ROUTED,
    "dots1": _ROUTED,
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "blenderbot": {"encoder_layers": _LAYERS},
}
"""What the usual names do not reach."""


def shrunk(config: Any) -> dict[str, Any]:
    """Settings that make a default configuration tiny, by the usual names of its fields."""
    fields, depth = vars(config), getattr(config, "num_hidden_layers", None)
    settings: dict[str, Any] = {name: size for size, names in _SIZES.items() for name in names if fields.get(name)}
    if "kv_lora_rank" in fields:  # latent attention has no groups, and calls its rotated part a head
        settings |= {name: 4 for name in ("num_key_value_heads", "head_dim") if name in fields}
    if config.to_dict().get("per_layer_config"):
        settings["per_layer_config"] = None
    for name, value in fields.items():
        if name.endswith("token_id") and value is not None:
            settings[name] = 1
        elif isinstance(value, list) and len(value) == depth:
            settings[name] = (list(dict.fromkeys(value)) * _LAYERS)[:_LAYERS]
        elif isinstance(value, transformers.PreTrainedConfig):
            settings[name] = value.to_dict() | shrunk(value) | {"depth": 1}
    return settings | ({"is_decoder": True} if "is_decoder" in fields else {})


def build(kind: str) -> torch.nn.Module:
    if kind in TINY_TYPES and kind not in ("bert", "roberta", "whisper"):
        return tiny_module(kind)
    settings, failure = shrunk(transformers.AutoConfig.for_model(kind)) | _EXTRAS.get(kind, {}), None
    for more in ({}, {"head_dim": 8}, {"num_key_value_heads": 4}, {"mamba_d_head": 16, "mamba_expand": 2}):
        try:
            config = transformers.AutoConfig.for_model(kind, **settings | more)
            with torch.device("meta"):
                size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
            if size > _MOST_WEIGHTS:
                raise MemoryError(f"{size:,} weights are left")
            module = randomise(transformers.AutoModelForCausalLM.from_config(config), 0)
            assert own_pass(module, ROWS[0]).logits.isfinite().all()
            return module
        except Exception as error:  # no size suits every type
            failure = failure or error
    raise ValueError(first_line(failure or ValueError()))


def judge(module: torch.nn.Module) -> dict[str, str]:
    """For each oracle `pass`, or `refused`, `WRONG` or `CRASH` with the reason."""
    model, verdicts = interp.load(module), {}
    for oracle in ORACLES:
        try:
            oracle(model, module)
            verdicts[oracle.__name__] = "pass"
        except Exception as error:
            kind = {AssertionError: "WRONG"}.get(
                type(error), "refused" if isinstance(error, interp.InterpError) else "CRASH"
            )
            verdicts[oracle.__name__] = f"{kind}: {' '.join(str(error).split())[:200]}"
    return verdicts


def sweep(kinds: list[str]) -> None:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for kind in kinds or [kind for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if "musicgen" not in kind]:
        try:
            module = build(kind)
        except Exception as error:
            counts["types"]["not built"] += 1
            print(f"{kind}: not built: {first_line(error)}", flush=True)
            continue
        verdicts = judge(module)
        outcomes = {name: verdict.partition(":")[0] for name, verdict in verdicts.items()}
        for name, outcome in outcomes.items():
            counts[name][outcome] += 1
        needed = {outcomes[name] for name in ("residual", "generation", "lens", "attribution", "patching")}
        overall = next((bad for bad in ("WRONG", "CRASH") if bad in outcomes.values()), max(needed))
        counts["types"][overall] += 1
        print(f"{kind}: {overall}", *(f"  {n} {v}" for n, v in verdicts.items() if v != "pass"), sep="\n", flush=True)
    for name, own in counts.items():
        print(f"{name}: {dict(own)}")


def load() -> None:
    module = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    times = [seconds(lambda: interp.load(module, tokenizer=tokenizer)) for _ in range(8)]
    print(f"loading a ready module: {times[0]:.2f} s at first, then a median of {sorted(times[1:])[3]:.2f} s")


def peer() -> None:
    """Needs `pip install --no-deps interp-engine`."""
    from interp_engine import EagerModel, run_with_cache

    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    for kind in ("olmo3", "smollm3", "granite", "glm4", "qwen3_5_text", "olmoe", "gemma4_text"):
        module, gaps = tiny_module(kind, attention="eager"), {}
        ours, theirs = interp.load(module), EagerModel(kind, hf_model=module, tokenizer=tokenizer, device="cpu")
        for site, point in _PEER_NAMES.items():
            for layer in ours.layers_with(site):
                value = ours.capture(ROWS[0], f"{site}.{layer}")[f"{site}.{layer}"]
                try:
                    other = run_with_cache(theirs, torch.tensor(ROWS[:1]), [(point, layer)]).get(point, layer)
                except ValueError:  # it does not offer this point here
                    continue
                gaps[site] = max(gaps.get(site, 0.0), relative_gap(value.flatten(), other.flatten()))
        print(f"{kind}: " + ", ".join(f"{site} {gap:.0e}" for site, gap in gaps.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    kinds = parser.parse_args().types
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    {"load": load, "peer": peer}.get(" ".join(kinds), lambda: sweep(kinds))()


if __name__ == "__main__":
    main()
