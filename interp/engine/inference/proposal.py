"""Reads a family record off one pass: the blocks, and what comes before and after them."""

import math
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from interp.engine.architecture.architecture import Architecture, setting
from interp.engine.architecture.family import Family
from interp.engine.hooks.call_arguments import parameter_names
from interp.engine.hooks.user_hooks import without_hooks
from interp.engine.inference.blocks import BlockReader, has_no_matrix
from interp.engine.inference.dataflow import COLUMNS, ROWS, Dataflow, ModuleCall, Sum, Value, ancestors, only
from interp.engine.inference.rotation import with_rotations
from interp.engine.runtime.float32 import float32_arithmetic
from interp.engine.runtime.matmul import OneDNNMatmul
from interp.engine.runtime.passes import evaluating


def infer_family(bare: Architecture) -> Family | None:
    """`bare` is the module without a record. None if its stream does not go through one stack of blocks."""
    module, field = bare.module, _text_field(bare.config)
    config = getattr(bare.config, field) if field else bare.config
    stacks = _stacks(module)
    flow = Dataflow(module, {block for stack in stacks for block in stack})
    with (
        without_hooks(module),
        evaluating(module),
        torch.autocast(bare.device.type, enabled=False),
        float32_arithmetic(module, bare.dtype),
        OneDNNMatmul(bare.device),
    ):
        root = flow.follow(_inputs(bare, config))
    bare.measured["causal"] = _is_causal(root)
    calls = Counter(call.module for call in root.inside())
    ran = [stack for stack in stacks if len(stack) and all(calls[block] == 1 for block in stack)]
    by_module = {call.module: call for call in root.inside()}
    ran = [stack for stack in ran if _is_a_chain([by_module[block] for block in stack])]
    if not ran:
        return None
    stack = max(ran, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))
    blocks = [by_module[block] for block in stack]
    base = getattr(module, "base_model", module)
    trunk = base if calls[base] else next(part for part in base.modules() if calls[part] and stack in part.modules())
    paths = paths_below(trunk)
    family = Family(
        name=bare.model_type or type(module).__name__,
        causal=bare.measured["causal"],
        config=field,
        trunk=paths_below(base)[trunk],
        blocks=paths[stack],
        final_norm=None,
    )
    once = {part: path for part, path in paths.items() if calls[part] == 1}
    family = _with_head(_with_embeddings(family, blocks[0], once, flow), bare, root, blocks[-1], paths, once)
    readers = [BlockReader(family, block, paths, config) for block in blocks]
    if not (family.causal or getattr(module, "can_generate", bool)() or all(one.record.attn for one in readers)):
        return None
    layers = with_rotations(Architecture(bare.given, replace(family, layers=tuple(r.record for r in readers))), readers)
    return layers[0] if len(set(layers)) == 1 else replace(family, layers=tuple(layers))


def paths_below(root: nn.Module) -> dict[nn.Module, str]:
    return {part: path for path, part in root.named_modules()}


def _text_field(config: Any) -> str | None:
    text = config.get_text_config(decoder=True)
    return next((name for name, value in vars(config).items() if value is text), None)


def _stacks(module: nn.Module) -> list[nn.ModuleList]:
    """The lists of modules that lie in no other."""
    if isinstance(module, nn.ModuleList):
        return [module]
    return [stack for child in module.children() for stack in _stacks(child)]


def _inputs(bare: Architecture, config: Any) -> dict[str, Any]:
    """Two rows that differ in their last token."""
    ids = (torch.arange(1, COLUMNS + 1).square() * 997 + 257).repeat(ROWS, 1)
    ids[1, -1] += 1
    ids = (ids % (setting(config, "vocab_size") or 2)).to(bare.device)
    cache = {"use_cache": False} if "use_cache" in parameter_names(bare.module) else {}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **cache}


def _is_a_chain(blocks: list[ModuleCall]) -> bool:
    """Whether each block is given the output of the one before."""
    shaped = all(block.stream is not None and block.shape == blocks[0].shape for block in blocks)
    return shaped and all(first.output.keys() <= set(ancestors(second.input)) for first, second in pairwise(blocks))


def _is_causal(root: ModuleCall) -> bool:
    """Whether the last token leaves the output at the others alone. A classifier's own has no positions."""
    outputs = [root, *reversed([call for call in root.inside() if call.stream is not None])]
    output = next((one.tensor for one in outputs if one.shape[:2] == (ROWS, COLUMNS) and one.shape[2:]), None)
    if output is None:
        return True
    first, second = output.detach().flatten(2).float().cpu()
    moved = (first - second).norm(dim=1) / first.norm(dim=1).clamp_min(1e-20)
    return not moved[:-1].max() > 1e-3 * moved[-1] + 1e-5


def _with_embeddings(family: Family, first: ModuleCall, once: dict[nn.Module, str], flow: Dataflow) -> Family:
    """Named only if the first block reads one module's output, or that and another's for the positions."""

    def is_lookup(value: Value) -> bool:
        return value.is_output_of(once.__contains__) and value.call is not None and len(value.call.shape) == 3

    def reads(value: Value, name: str) -> bool:
        return flow.inputs[name] in ancestors({value: 1.0})

    terms = list(first.input)
    if not 1 <= len(terms) <= 2 or not all(map(is_lookup, terms)) or not reads(terms[0], "input_ids"):
        return family
    paths = [once[value.call.module] for value in terms if value.call is not None]
    family = replace(family, embed=paths[0], embed_scale=first.input[terms[0]])
    if len(terms) == 1:
        return family
    if first.input[terms[1]] != 1:
        return replace(family, embed=None, embed_scale=1.0)
    from_mask = reads(terms[1], "attention_mask") or reads(terms[1], "input_ids")
    return replace(family, pos_embed=paths[1], positions_from_mask=from_mask)


def _with_head(
    family: Family,
    bare: Architecture,
    root: ModuleCall,
    last: ModuleCall,
    paths: dict[nn.Module, str],
    once: dict[nn.Module, str],
) -> Family:
    """The final norm, and any multipliers and cap between it and the logits."""
    norms = [
        call
        for call in root.inside()
        if call.module in paths and call.input == last.output != call.output and has_no_matrix(call.module)
    ]
    norm = next((call for call in norms if only(call.output) and call.shape == last.shape), None)
    family = replace(family, final_norm=None if norm is None else paths[norm.module])
    if norm is not None and norm.module not in once:
        family = replace(family, missing=(("final_norm", "that module runs more than once"),))
    head = next((call for call in root.inside() if call.module is bare.unembed), None)
    if head is None:
        return family
    logits, cap = _uncapped(root.output)
    entering = (norm or last).output
    if head.input.keys() != entering.keys() or logits.keys() != head.output.keys() or len(last.shape) != 3:
        reason = "more than a norm and the unembedding lie between the last block and the logits"
        return replace(family, missing=(*family.missing, ("unembedding", reason)))
    stated, first = setting(bare.module.config, "final_logit_softcapping") or math.inf, next(iter(entering))
    return replace(
        family,
        final_scale=head.input[first] / entering[first],
        logit_scale=round(next(iter(logits.values())), 12),
        logit_cap=None if math.isclose(cap, stated) else cap,
    )


def _uncapped(logits: Sum) -> tuple[Sum, float]:
    """`x` and the cap, if the logits are `cap * tanh(x / cap)`."""
    if (value := only(logits)) is None or value.operation != "tanh":
        return logits, math.inf
    return {inner: scale * logits[value] for inner, scale in value.operands[0].items()}, logits[value]
