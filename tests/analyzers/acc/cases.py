import torch

import interp
from tests.models import FAMILIES, LONG_ROW, tiny_module

WIDE = {"top_k": 3, "tau": 1.0}
"""Settings under which a random model has many seeds, and so some firings."""


def selective(family):
    """A tiny float64 model whose heads are selective and have a say in the output, and ids that give it firings."""
    if family in FAMILIES:
        module = tiny_module(family)
        with torch.no_grad():
            for name, weight in module.named_parameters():
                weight *= 1.6 if name.endswith(("ln_1.weight", "input_layernorm.weight")) else 1.0
    else:
        experts = {"experts_implementation": "eager"} if family in ("mixtral", "qwen3_moe", "gpt_oss") else {}
        module = tiny_module(family, attention="eager", **experts)
        with torch.no_grad():
            for name, weight in module.named_parameters():
                weight *= 2.0 if "q_proj" in name or "q_norm" in name else 1.0
                weight *= 0.1 if "down_proj" in name or "fc2" in name else 1.0
                if "post_feedforward" in name and "gemma" in family:
                    weight.fill_(-0.9)
    return interp.load(module.double()), LONG_ROW if family == "gemma3_text" else LONG_ROW[::-1]


def random_rows(count, length, seed=0):
    return torch.randint(97, (count, length), generator=torch.Generator().manual_seed(seed)).tolist()


def edges_into(circuit, node, side):
    return [i for i, edge in enumerate(circuit["edges"]) if (edge["downstream"], edge["side"]) == (node, side)]
