"""What `interp.check_analyzer` needs, beyond its samples, for each analyzer of this folder."""

import interp
from interp.analyzers.conformance import sample_data, sample_model


def probes(name, model=None):
    def probe():
        quick = {"kind": "linear", "layers": 1, "penalty": 1, "permutations": 1}
        return interp.fit(model or sample_model(), sample_data(), "probe", **quick)

    unseen = [row | {"text": f" then{row['text']}"} for row in sample_data()[:24]]
    answered = [row | {"response": " a and to it"} for row in unseen]
    match name:
        case "probe":
            return {"widths": (4,), "epochs": 1, "permutations": 1}
        case "outcome":
            quick = {"trees": 2, "cuts": (), "percentages": (), "permutations": 1}
            return {"probe": probe(), "data": answered, "answer_marker": " it", **quick}
        case "first-token":
            return {"data": answered, "folds": 2, "permutations": 1}
        case "commitment":
            quick = {"percentages": (0, 50), "samples": 2, "first_samples": 2, "max_new_tokens": 4}
            return {"label": lambda reply: len(reply.text) % 2, **quick}
        case "probe-transfer":
            return {"probe": probe(), "source": model or sample_model(), "data": [row["text"] for row in unseen]}
        case "attention-profile":
            rows = [row | {"spans": {"subject": [0, 5]}} for row in unseen[:10]]
            return {"data": rows, "steps": 3, "clusters": 2, "folds": 2, "permutations": 1}
    return {}
