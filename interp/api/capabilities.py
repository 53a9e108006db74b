"""Finds which capabilities work on a model, by running each on a few tokens and checking an identity."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from interp.analyzers.dash_attention import DashAttention
from interp.analyzers.edges import AblateEdges, EdgeGraph
from interp.api.tracing import trace
from interp.engine import Ablate, Audio, Model, Prompt, relative_gap, tolerance
from interp.engine.capture.fixed_input import has_sample, sample_input
from interp.errors import InterpError, InterpWarning

_LENGTH = 8


@dataclass(frozen=True)
class Capability:
    """Whether one capability works on a model, and if not, why."""

    name: str
    verdict: str
    """`yes`, `no`, `WRONG` if it ran and broke its identity, or how it works in part."""
    reason: str = ""


class _Wrong(Exception):
    pass


def capabilities(model: Model) -> list[Capability]:
    """Empty for a module of one's own, whose input is not known."""
    found = []
    for name, attempt in _TRIALS.items() if has_sample(model) else ():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", InterpWarning)  # the tokens are nonsense
                found.append(Capability(name, *(attempt(model) or ["yes"])))
        except InterpError as error:
            found.append(Capability(name, "no", str(error)))
        except _Wrong as error:
            found.append(Capability(name, "WRONG", str(error)))
    return found


def _same(model: Model, ours: Any, theirs: Tensor, claim: str) -> None:
    # Whole passes in different orders gather more rounding than the single layers of a self-check.
    if (gap := relative_gap(torch.as_tensor(ours), theirs)) > min(100 * tolerance(model.dtype), 0.2):
        raise _Wrong(f"{claim}, but is off by {gap:.1e} of its size.")


def _pair(model: Model) -> Prompt:
    """Two inputs of one length, which differ from the start."""
    if model.modality == "audio" and not model.architecture.reads_codes:
        tones = [Audio(np.sin(np.arange(4000) / period) / 2, 16000) for period in (3, 7)]
        return Prompt(tones[0], corrupt=tones[1])
    sample = sample_input(model, _LENGTH)
    if model.modality == "text":
        return Prompt(sample, sample[0], sample[1], sample[::-1])
    if model.modality == "image":
        return Prompt(sample["pixel_values"][0], corrupt=-sample["pixel_values"][0])
    raise InterpError("It reads several streams of codes for each sequence. Use `capture` and `Replace`.")


def _logits(model: Model, ids: Any) -> Tensor:
    return model.capture(ids, "logits", at=-1)["logits"][0]


def _sites(model: Model) -> tuple[str, str] | None:
    architecture = model.architecture
    if architecture.known_family is None:
        return "blocks" if architecture.blocks else "paths", architecture.refused["z"]
    if whole := [
        i for i in range(model.n_layers) if not (architecture.has("attn_out", i) or architecture.has("mlp_out", i))
    ]:
        return "blocks", f"Layer {whole[0]}: {architecture.why_not('attn_out', whole[0])}."
    return next((("some", f"No '{site}': {reason}.") for site, reason in architecture.failed.items()), None)


def _lens(model: Model) -> None:
    pair = _pair(model)
    trace(model, pair, "lens")
    last = model.capture(pair, "resid_post.-1", at=-1)["resid_post.-1"][0]
    _same(model, model.weights.unembedding().logits(last), _logits(model, pair), "The last lens should be the logits")


def _heads(model: Model) -> None:
    pair = _pair(model)
    site, *_ = model.resolve("pattern.*")
    with model.edit(Ablate(site)):
        z = model.capture(pair, f"z.{site.layer}")[f"z.{site.layer}"]
    _same(model, z + 1, torch.ones_like(z), "Heads that attend to nothing should give nothing")


def _generate(model: Model) -> None:
    ids = model.tokenize(_pair(model))[0].ids
    out = model.generate(ids, max_new_tokens=2, capture="logits", stop_ids=[])
    cached = out.activations["logits"][0, -1]
    _same(model, cached, _logits(model, ids + out.token_ids[0]), "Generating with a cache should equal one pass")


def _attribution(model: Model) -> None:
    pair = _pair(model)
    total, logits = sum(trace(model, pair, "attribution")["values"][0]), _logits(model, pair)
    (answer, contrast), with_sum = sample_input(model, 2), logits.clone()
    with_sum[answer] = logits[contrast] + total
    _same(model, with_sum, logits, "Attributions should add up to the logit difference")


def _graph(model: Model) -> tuple[str, str] | None:
    """It refuses by itself what does not add up."""
    (graph,) = trace(model, _pair(model), "graph", edges=False, verify=0)["graphs"]
    whole = sorted({node["site"] for node in graph["nodes"] if node["kind"] == "error"})
    return ("some", f"In some layers {' and '.join(whole)} cannot be made linear, and is one node.") if whole else None


def _acc(model: Model) -> None:
    trace(model, _pair(model), "acc")


def _patching(model: Model) -> tuple[str, str] | None:
    if not model.n_layers:
        return "paths", "It has no blocks that interp knows, so `site` must name modules."
    causal = model.modality == "text" and model.causal
    metric = "logit_diff" if causal else lambda output, *_: output.flatten(1)[:, :5].sum(1)
    # Some blocks read the tokens themselves, as Gemma 4's do. Then only the last layer holds all that follows.
    site = "resid_post.0" if model.layers_with("attn_out") and not model.layers_with("extra_out") else "resid_post.-1"
    result = trace(model, _pair(model), "activation-patching", site=site, metric=metric)
    ends = [result["clean"], result["corrupt"]]
    _same(model, [*result["values"], ends[1]], torch.tensor(ends), "Patching a whole layer should give the clean run")
    return ("plain", f"One pass for each patch: {result['why_plain']}.") if result["why_plain"] else None


def _edges(model: Model) -> None:
    pair = _pair(model)
    graph = EdgeGraph.of(model)
    for edges in ([f"{sender}->logits" for sender in graph.senders], graph.exists & graph.sources[:, None]):
        with model.edit(AblateEdges(edges, pair.corrupt)):
            ablated = _logits(model, pair)
        claim = "Ablating every edge to the logits, or from the embedding, should give the corrupt run"
        _same(model, ablated, _logits(model, pair.corrupt), claim)


def _dash_attention(model: Model) -> None:
    pair = _pair(model)
    dense = _logits(model, pair)
    with model.edit(DashAttention(gamma=0.0, chunk_size=2)):
        _same(model, _logits(model, pair), dense, "DashAttention that skips nothing should equal dense attention")


_TRIALS: dict[str, Callable[[Model], tuple[str, str] | None]] = {
    "sites": _sites,
    "generate": _generate,
    "lens": _lens,
    "heads": _heads,
    "patching": _patching,
    "attribution": _attribution,
    "graph": _graph,
    "acc": _acc,
    "edges": _edges,
    "dash-attention": _dash_attention,
}
