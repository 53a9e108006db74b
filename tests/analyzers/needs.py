import interp
from interp.analyzers.conformance import sample_data, sample_model, sample_prompts
from tests.analyzers.acc.conforming import circuits
from tests.analyzers.alignment.conforming import alignment
from tests.analyzers.dc_sae.conforming import dc_sae
from tests.analyzers.probes.conforming import probes
from tests.analyzers.steering.conforming import steering
from tests.interop.peers import random_sae


def needs(name):
    """What a built-in analyzer needs beyond the samples, and smaller sizes where its own would be slow."""
    match name:
        case "faithfulness":
            return {"circuit": ["z.1.0", "z.2.3"], "controls": 2}
        case "second-opinion":
            return {"controls": 2, "steps": 2}
        case "scrubbing":
            return {"hypothesis": [{"site": "z.2.1", "agree": []}], "draws": 2}
        case "dash-attention":
            return {"sparsities": 0.3, "layers": [1], "chunk_size": 1, "steps": 2, "data": sample_data()[:4]}
        case "localisation":  # it studies only facts that the model knows
            model, texts = sample_model(), [f" met {subject}" for subject in "bcdefghijklmnopq"]
            guesses = model.vocabulary.tokens(model.capture(texts, "logits", at=-1)["logits"].argmax(-1).tolist())
            facts = [
                interp.Prompt(text, guess, spans={"subject": (5, 6)}, verbatim=True)
                for text, guess in zip(texts, guesses, strict=True)
                if guess.isascii()
            ]
            return {"prompts": facts, "min_facts": 4, "donors": 2}
        case "sae-features":
            return {
                "sae": random_sae(model_name=None),
                "check_model": False,
                "corpus": [p.text for p in sample_prompts()],
            }
    return probes(name) | steering(name) | dc_sae(name) | alignment(name) | circuits(name)
