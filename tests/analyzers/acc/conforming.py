"""What `interp.check_analyzer` needs, beyond its samples, for each analyzer of this folder."""

from dataclasses import replace

from interp.analyzers.acc import ACC
from interp.analyzers.conformance import sample_data, sample_prompts


def circuits(name):
    # A random model does not favour the samples' answers, so only its own predictions have edges into heads.
    prompts = [replace(prompt, answer=None, contrast=None) for prompt in sample_prompts()]
    wide = {"circuit": ACC(top_k=3, tau=1.0, threshold_scale=1.5), "prompts": prompts[:1]}
    match name:
        case "signals":
            return wide | {"top": 1, "corpus": [row["text"] for row in sample_data()], "examples": 4}
        case "signal-edits":
            return wide | {"top": 1, "controls": 1}
        case "circuit-families":
            return wide | {"prompts": prompts, "members": 1, "permutations": 3, "labels": [0, 1, 0, 1]}
    return {}
