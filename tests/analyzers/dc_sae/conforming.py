"""What `interp.check_analyzer` needs, beyond its samples, for each analyzer of this folder."""

from interp.analyzers.conformance import sample_model
from tests.analyzers.dc_sae.cases import QUICK, fit, worded_rows


def dc_sae(name, model=None):
    match name:
        case "dc-sae":
            return QUICK | {"data": worded_rows()[:30:2], "steps": 3}
        case "dc-sae-steering":
            quick = {"passages": 3, "max_new_tokens": 3, "prompt_tokens": 4, "top": 2, "temperature": 0.0}
            return {"sae": fit(model or sample_model(), worded_rows()), "toward": "Ann", "data": worded_rows(), **quick}
    return {}
