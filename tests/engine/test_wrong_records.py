"""Right records are mutated one field at a time. Whatever the self-checks then leave must still be right."""

import dataclasses
import typing
from contextlib import suppress
from dataclasses import replace

import pytest

import interp
from interp.engine.architecture.family import Family, HeadLayout
from tests.models import LONG_ROW, random_vector, tiny_module

_HINTS = typing.get_type_hints(Family)
_IN_TRUNK = ("embed", "pos_embed", "final_norm", "rotary")
_IN_BLOCK = (
    "attn_norm", "attn", "attn_gate", "v_norm", "attn_proj", "attn_post_norm", "mlp_norm", "mlp", "mlp_pre",
    "mlp_linear", "mlp_proj", "router", "experts", "mlp_post_norm", "extra_entry",
)  # fmt: skip
_OUTSIDE_BLOCKS = (*_IN_TRUNK[:3], "embed_scale", "final_scale", "logit_scale", "logit_cap", "positions_from_mask")
_NOT_DESCRIPTIONS = ("name", "modality", "pooling", "config", "trunk", "blocks", "layers", "missing", "causal")


def _alike(paths, own):
    """The modules that a careless record could name in its place: those of the same class, or none."""
    if own not in paths:
        return [path for path, part in paths.items() if "Norm" in type(part).__name__ and "." not in path]
    return [None, *(path for path, part in paths.items() if path != own and type(part) is type(paths[own]))]


def _other_values(name, value, block, trunk):
    if name in _IN_TRUNK:
        return _alike(trunk, value) if value else []
    if name in _IN_BLOCK:
        return _alike(block, value) if value or "norm" in name else []
    if isinstance(value, bool):
        return [not value]
    if name in ("qkv", "qk_norms") and value:
        return [None, value[::-1], (*value[1:], value[0]), (value[0], *value[:0:-1])]
    if name.endswith("_outputs") and value:
        return [(), value[1:], tuple((path, scale * 1.1) for path, scale in value)]
    if name == "heads":
        return [HeadLayout(2, 1, 16)]
    if name == "qk_scales":
        return [(value[0] * 1.1, value[1]), (value[0], value[1] * 1.1)]
    if name.endswith(("_scale", "_cap")):
        return [1.1 * (value or 3.0)]
    literals = [arg for hint in (_HINTS[name], *typing.get_args(_HINTS[name])) for arg in typing.get_args(hint)]
    return [one for one in literals if isinstance(one, str)]


def mutants(model):
    """A label and a record for each change, made in one kind of block at a time."""
    architecture = model.architecture
    trunk = {path: part for path, part in architecture.trunk.named_modules() if path and "." not in path}
    for layer in architecture.distinct_layers():
        record, block = architecture.layers[layer], dict(list(architecture.blocks[layer].named_modules())[1:])
        for name in (field.name for field in dataclasses.fields(Family) if field.name not in _NOT_DESCRIPTIONS):
            for value in dict.fromkeys(_other_values(name, getattr(record, name), block, trunk)):
                if value == getattr(record, name) or (name in _OUTSIDE_BLOCKS and layer):
                    continue
                change = {name: () if name == "mlp" and value is None else value}
                layers = tuple(replace(one, **change) if one == record else one for one in architecture.layers)
                outside = change if name in _OUTSIDE_BLOCKS else {}
                yield f"layer {layer}: {name}={value!r}", replace(architecture.family, layers=layers, **outside)


def answers(model):
    """Every site, what an edit of the stream's sites does, and what the weight views give."""
    found = dict(model.capture(LONG_ROW, model.sites))
    for site in (site for site in model.sites if site.partition(".")[0].endswith(("_in", "_mid", "_out"))):
        if site.endswith(".1"):
            with model.edit(interp.Add(site, random_vector(32))):
                found[f"edited {site}"] = model.capture(LONG_ROW, "logits")["logits"]
    with suppress(interp.InterpError):
        found["lens"] = model.weights.unembedding().logits(found["resid_post.0"])
    with suppress(interp.InterpError):
        parts = model.decompose(LONG_ROW)
        found |= {str(part): parts.vectors[0, i] for i, part in enumerate(parts.components) if part.kind == "head"}
    for layer in model.layers_with("q"):
        with suppress(interp.InterpError):
            found[f"W_Q {layer}"] = model.weights.attention(layer).query().weight
    return found


def survivors(kind):
    """The mutants that give a wrong answer, and how many were tried."""
    module = tiny_module(kind)
    right, wrong = interp.load(module), {}
    expected, tried = answers(right), list(mutants(right))
    for label, record in tried:
        with suppress(interp.InterpError):
            found = answers(interp.load(module, family=record))
            if names := [name for name in found.keys() & expected.keys() if _differ(found[name], expected[name])]:
                wrong[label] = sorted(names)
    return wrong, len(tried)


def _differ(ours, theirs):
    return ours.shape != theirs.shape or not (ours - theirs).abs().max() <= 2e-3 * theirs.abs().max()


@pytest.mark.parametrize("kind", ["gptj", "phi3", "bloom", "granite", "qwen3_5_moe"])
def test_no_mutant_of_a_right_record_gives_a_wrong_answer(kind):
    wrong, tried = survivors(kind)
    assert tried > 40
    assert not wrong
