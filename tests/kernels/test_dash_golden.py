import json
from pathlib import Path

import pytest
import torch
from interp_kernels import SummaryCache, dash_attention, dash_routing, last_backend
from safetensors import safe_open

FILES = sorted(Path(__file__).with_name("golden").glob("*.safetensors"))
each_case = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)


def read(path):
    with safe_open(path, "pt") as file:
        case = {name: file.get_tensor(name).to(torch.get_default_device()) for name in list(file.keys())}
        params = json.loads(file.metadata()["params"])
    settings = {name: params[name] for name in ("chunk_size", "gamma", "sigma", "alpha")}
    return case, settings | {"prior": params["prior_mode"], "valid": case.get("valid")}


def check_case(path, backend):
    case, settings = read(path)
    out = dash_attention(case["q"], case["k"], case["v"], case["summary_query"], **settings, backend=backend)
    assert last_backend() == backend
    routing = dash_routing(case["q"], case["k"], case["summary_query"], **settings, backend=backend)
    assert torch.equal(routing.selected, case["selected"])
    assert torch.equal(routing.active, case["active"].long())
    torch.testing.assert_close(routing.bias.exp(), case["prior"], atol=1e-4, rtol=0)
    torch.testing.assert_close(out, case["out"], atol=1e-5, rtol=0)


def test_all_six_cases_are_present():
    assert len(FILES) == 6


@each_case
def test_reference_matches_the_authors(path):
    check_case(path, "reference")


@each_case
def test_fast_paths_match_the_authors(path, backend):
    check_case(path, backend)


@pytest.mark.parametrize("path", FILES[4:], ids=lambda path: path.stem)
def test_decoding_step_by_step_matches_the_authors(path, backend):
    case, settings = read(path)
    cache, first = SummaryCache(), case["k"].shape[2] - case["q"].shape[2]
    cache.append(case["k"][:, :, :first], case["v"][:, :, :first])
    for step in range(case["q"].shape[2]):
        new = case["q"][:, :, step, None], case["k"][:, :, first + step, None], case["v"][:, :, first + step, None]
        out = dash_attention(*new, case["summary_query"], **settings, cache=cache, append=True, backend=backend)
        torch.testing.assert_close(out, case["out"][:, :, step, None], atol=1e-5, rtol=0)
    torch.testing.assert_close(cache.summaries, case["summaries"], atol=1e-6, rtol=0)


@each_case
def test_summaries_match_the_authors(path):
    case, settings = read(path)
    cache = SummaryCache()
    dash_attention(case["q"], case["k"], case["v"], case["summary_query"], **settings, cache=cache, append=True)
    torch.testing.assert_close(cache.summaries, case["summaries"].nan_to_num(0), atol=1e-6, rtol=0)
