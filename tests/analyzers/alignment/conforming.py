import warnings
from functools import cache

import torch

import interp
from interp.analyzers.alignment import Alignment, Shadow
from interp.analyzers.conformance import sample_data, sample_model, sample_prompts


@cache
def other_model():
    return sample_model(seed=1)


@cache
def shadow():
    return interp.fit(other_model(), sample_data(), Shadow())


@cache
def into(target=None):
    settings = Alignment(target=target or sample_model(), target_site="resid_post.1", layers=False, permutations=0)
    with warnings.catch_warnings(action="ignore", category=interp.InterpWarning):
        return interp.fit(other_model(), sample_data(), settings)


def alignment(name, model=None):
    match name:
        case "alignment":
            return {"target": other_model(), "layers": ("resid_post.0",), "permutations": 19}
        case "joint-alignment":
            return {"targets": (other_model(), shadow())}
        case "hierarchy":
            rows = sample_data()[:12]
            tree = [{"label": f"c{i}", "parent": f"c{i % 3}" if i > 2 else None} for i in range(12)]
            return {"data": [row | own for row, own in zip(rows, tree, strict=True)]}
        case "carry":
            data = [{"text": p.text, "answer": p.answer, "contrast": p.contrast} for p in sample_prompts()]
            return {"alignment": into(model), "vector": torch.arange(32.0).sin(), "controls": 1, "data": data}
        case "cast":
            return {"shadow": shadow(), "steps": 4}
    return {}
