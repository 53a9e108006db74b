"""What `interp.check_analyzer` needs, beyond its samples, for each analyzer of this folder."""

from interp.analyzers.acc import ACC
from interp.analyzers.conformance import sample_data


def circuits(name):
    wide = ACC(seeding="prob", tau=1.0, threshold_scale=1.5)  # so that a random model has edges into heads
    match name:
        case "signals":
            return {"circuit": wide, "top": 1, "corpus": [row["text"] for row in sample_data()], "examples": 4}
        case "signal-edits":
            return {"circuit": wide, "top": 1, "controls": 1}
        case "circuit-families":
            return {"circuit": wide, "correct": "any", "labels": [0, 1, 0, 1], "members": 1, "permutations": 3}
    return {}
