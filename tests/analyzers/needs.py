import copy

import torch

import interp
from interp.analyzers.base.registry import find_analyzer
from interp.analyzers.conformance import sample_data, sample_model, sample_prompts
from tests.analyzers.acc.conforming import circuits
from tests.analyzers.alignment.conforming import alignment
from tests.analyzers.dc_sae.conforming import dc_sae
from tests.analyzers.probes.conforming import probes
from tests.analyzers.steering.conforming import steering


def needs(name, model=None):
    """What a built-in analyzer needs beyond the samples, and smaller sizes where its own would be slow.

    It is to run on `model`, or on the sample model.
    """
    match name:
        case "faithfulness":
            return {"circuit": ["z.1.0", "z.2.3"], "controls": 2}
        case "attention-knockout":
            return {"keys": "subject", "window": 2}
        case "attribution-patching":
            return {"site": "mlp_post", "verify": 2}
        case "diff":
            return {"base": sample_model(1) if model is None else _with_last_block_halved(model), "controls": 1}
        case "heads":
            return {"length": 6, "draws": 1}
        case "neurons":
            return {"top": 2, "corpus": [p.text for p in sample_prompts()]}
        case "jacobian-lens":
            return {"texts": 2, "skip": 1, "test_windows": 3}
        case "tuned-lens":
            return {"steps": 3, "test_windows": 3}
        case "patchscopes":
            return {"target": " a a it it to", "max_new_tokens": 2}
        case "second-opinion":
            return {"controls": 2, "steps": 2}
        case "scrubbing":
            return {"hypothesis": [{"site": "z.2.1", "agree": []}], "draws": 2}
        case "dash-attention":
            return {"sparsities": 0.3, "layers": [1], "chunk_size": 1, "steps": 2, "data": sample_data()[:4]}
        case "localisation":  # it studies only facts that the model knows
            model, texts = model or sample_model(), [f" met {subject}" for subject in "bcdefghijklmnopq"]
            guesses = model.vocabulary.tokens(model.capture(texts, "logits", at=-1)["logits"].argmax(-1).tolist())
            facts = [
                interp.Prompt(text, guess, spans={"subject": (5, 6)}, verbatim=True)
                for text, guess in zip(texts, guesses, strict=True)
                if guess.isascii()
            ]
            return {"prompts": facts, "min_facts": 4, "donors": 2}
        case "sae-features":
            from tests.interop.peers import random_sae

            return {
                "sae": random_sae(model_name=None),
                "check_model": False,
                "corpus": [p.text for p in sample_prompts()],
            }
    return probes(name, model) | steering(name, model) | dc_sae(name, model) | alignment(name, model) | circuits(name)


def _with_last_block_halved(model):
    """Halving is exact in any precision. The other weights are shared, so a large model is not held twice."""
    last = {id(one): torch.nn.Parameter(one.detach() / 2) for one in model.architecture.blocks[-1].parameters()}
    return copy.deepcopy(model.module, {id(one): one for one in model.module.parameters()} | last)


def run_small(name, model, settings=None):
    """What the analyzer finds on the samples. What it fits is then used, as an edit or to trace."""
    settings = dict(needs(name) if settings is None else settings)
    prompts = settings.pop("prompts", sample_prompts())
    if not hasattr(find_analyzer(name), "fit"):
        return interp.trace(model, prompts, name, **settings)
    fitted = interp.fit(model, settings.pop("data", sample_data()), name, **settings)
    if hasattr(fitted, "edits"):
        with model.edit(fitted):
            return interp.trace(model, prompts, "lens")
    return interp.trace(model, prompts, fitted) if hasattr(fitted, "run") else fitted
