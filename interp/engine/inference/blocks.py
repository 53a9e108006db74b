"""Reads one block's record off the data flow: its branches, their norms and multipliers, and its MLP."""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from torch import nn

from interp.engine.architecture.family import Family, Outputs
from interp.engine.inference.attention import Projections, find_attention, read_attention
from interp.engine.inference.dataflow import (
    COLUMNS,
    MODULE,
    ROWS,
    ModuleCall,
    Sum,
    Value,
    ancestors,
    linear_calls,
    only,
)
from interp.engine.sites import NUMBERED
from interp.engine.weights.projections import is_linear


class _Unexplained(Exception):
    """The block is not a sum of branches that we can name."""


@dataclass(eq=False)
class _Branch:
    """Some terms of a block's output that read the same stream and do one job."""

    reads: Sum
    terms: Sum = field(default_factory=dict)
    readers: list[ModuleCall] = field(default_factory=list)
    """The modules that are given the stream."""
    norm: ModuleCall | None = None
    chain: list[ModuleCall] = field(default_factory=list)
    """The modules between the norms, if they run one after another."""
    post_norm: ModuleCall | None = None
    bodies: list[ModuleCall] = field(default_factory=list)
    """All of its modules."""


def has_no_matrix(module: nn.Module) -> bool:
    return not any(is_linear(part) or isinstance(part, nn.Embedding) for part in module.modules()) and all(
        weight.squeeze().ndim < 2 for weight in module.parameters()
    )


class BlockReader:
    """`record` describes the block. Its rotation, which takes numbers to tell, is still a guess."""

    def __init__(self, family: Family, block: ModuleCall, trunk_paths: dict[nn.Module, str], config: Any) -> None:
        self._block, self._stream, self._trunk_paths, self._config = block, block.stream, trunk_paths, config
        self._paths = {part: path for path, part in block.module.named_modules()}
        self._units = [unit for child in block.children for unit in self._opened(child)]
        self.projections: Projections | None = None
        try:
            self.record = self._describe(family)
        except _Unexplained as reason:
            self.record = replace(family, missing=(*family.missing, *((kind, str(reason)) for kind in NUMBERED[1:-1])))

    def _opened(self, call: ModuleCall) -> list[ModuleCall]:
        """A module that takes the stream and adds to it is part of the block's own wiring."""
        if self._stream in call.input and self._stream in call.output:
            return [unit for child in call.children for unit in self._opened(child)]
        return [] if call.output == call.input else [call]

    def _describe(self, family: Family) -> Family:
        block, stream = self._block, self._stream
        if len(block.shape) != 3 or block.shape[:2] != (ROWS, COLUMNS):
            raise _Unexplained("its blocks pass on several residual streams, or lay one out in another order")
        if stream is None or stream not in block.output:
            raise _Unexplained("a block's output is not its input plus what its branches add")
        scale = block.output[stream]
        branches = self._branches({value: own / scale for value, own in block.output.items() if value is not stream})
        mixer, mlp, extra = self._roles(branches)
        record = replace(family, stream_scale=scale)
        if extra is not None:
            entry = None if extra.readers[1:] else self._path(extra.readers[0])
            record = replace(record, extra_outputs=self._outputs(extra), extra_entry=entry)
        if mixer is not None:
            record = self._with_mixer(record, mixer)
        if mlp is not None:
            record = self._with_mlp(replace(record, parallel=mixer is not None and mlp.reads == mixer.reads), mlp)
        return record

    def _branches(self, terms: Sum) -> list[_Branch]:
        """One for each term, in the order in which they were computed."""
        branches = []
        for value, scale in terms.items():
            if value.operation != MODULE:
                raise _Unexplained("a block adds something to the stream that no module returns")
            behind = ancestors({value: 1.0}, lambda one: any(self._stream in operand for operand in one.operands))
            bodies = [unit for unit in self._units if any(map(unit.contains, behind))]
            readers = [unit for unit in bodies if self._stream in unit.input]
            if not readers or any(unit.input != readers[0].input for unit in readers):
                raise _Unexplained("a branch of its blocks does not read one state of the stream")
            branches.append(self._traced_back(_Branch(readers[0].input, {value: scale}, readers, bodies=bodies)))
        return sorted(branches, key=lambda branch: self._units.index(branch.bodies[-1]))

    def _traced_back(self, branch: _Branch) -> _Branch:
        bodies = list(branch.bodies)
        if len(bodies) > 1 and has_no_matrix(bodies[0].module) and bodies[0] is branch.readers[0]:
            branch.norm = bodies.pop(0)
        if len(bodies) > 1 and has_no_matrix(bodies[-1].module):
            branch.post_norm = bodies.pop()
        steps = branch.bodies
        in_series = all(only(after.input) in before.output for before, after in pairwise(steps))
        branch.chain = bodies if in_series else []
        return branch

    def _roles(self, branches: list[_Branch]) -> tuple[_Branch | None, _Branch | None, _Branch | None]:
        """The mixer, the MLP and what follows them. Each must read the sum of all that comes before it."""
        steps: list[list[_Branch]] = []
        for branch in branches:
            if steps and steps[-1][0].reads == branch.reads:
                steps[-1].append(branch)
            else:
                steps.append([branch])
        so_far: Sum = {self._stream: 1.0} if self._stream else {}
        for step in steps:
            reads = step[0].reads
            if reads.keys() != so_far.keys() or not all(math.isclose(reads[one], so_far[one]) for one in reads):
                raise _Unexplained("a branch of its blocks reads something other than the stream so far")
            so_far = so_far | {value: scale for branch in step for value, scale in branch.terms.items()}
        if len(steps) == 1:
            mixers = [branch for branch in steps[0] if _mixes(branch)]
            steps = [mixers, [branch for branch in steps[0] if branch not in mixers]]
        if not 2 <= len(steps) <= 3 or any(_mixes(branch) for step in steps[1:] for branch in step):
            raise _Unexplained("its blocks have more branches than a mixer and an MLP")
        mixer, mlp, extra, *_ = *map(_merged, steps), None
        return mixer, mlp, extra

    def _with_mixer(self, record: Family, mixer: _Branch) -> Family:
        attending = [call for unit in mixer.bodies for call in unit.inside() if find_attention(call)]
        body = attending[0] if len(attending) == 1 else (mixer.chain or mixer.bodies)[-1]
        record = replace(
            record,
            attn_norm=self._path(mixer.norm),
            attn=self._path(body),
            attn_post_norm=self._path(mixer.post_norm),
        )
        if self._outputs(mixer) != record.outputs("attn_out"):
            record = replace(record, attn_outputs=self._outputs(mixer))
        if len(mixer.readers) > 1 or (mixer.norm is None and mixer.readers[0] is not body):
            record = _lacking(record, "attn_in", "several modules of its mixer read the stream")
        if len(attending) != 1:
            return record
        record, self.projections = read_attention(record, body, self._paths, self._trunk_paths, self._config)
        return record

    def _with_mlp(self, record: Family, mlp: _Branch) -> Family:
        chain = tuple(self._paths[call.module] for call in mlp.chain)
        record = replace(
            record,
            mlp_norm=self._path(mlp.norm),
            mlp=chain[0] if len(chain) == 1 else chain,
            mlp_post_norm=self._path(mlp.post_norm),
        )
        if self._outputs(mlp) != record.outputs("mlp_out"):
            record = replace(record, mlp_outputs=self._outputs(mlp))
        if len(mlp.readers) > 1 or (not chain and (mlp.norm is None or record.shares_norm)):
            record = _lacking(record, "mlp_in", "several modules of its MLP read the stream")
        if not chain and mlp.norm is None:
            record = _lacking(record, "resid_mid", "several modules of its MLP read the stream")
        inside = [call for unit in mlp.bodies for call in unit.inside()]
        if choices := [choice for call in inside for choice in call.choices]:
            return self._with_routing(record, choices[-1], inside)
        return self._with_neurons(record, mlp) if chain else record

    def _with_neurons(self, record: Family, mlp: _Branch) -> Family:
        linears = [call for unit in mlp.chain for call in linear_calls(unit)]
        if len(linears) not in (2, 3) or any(call.input != mlp.chain[0].input for call in linears[:-1]):
            return record
        *entries, output = linears
        neurons = only(output.input)
        if len(entries) == 2:  # the branch that goes into the product as it is
            entries.sort(
                key=lambda call: neurons is not None and neurons.operation != MODULE and call.output in neurons.operands
            )
        fused = len(entries) == 1 and entries[0].shape[-1] == 2 * output.arguments[0][0][-1]
        return replace(
            record,
            mlp_pre=self._path(entries[0]),
            mlp_linear=self._path(entries[-1]) if fused or len(entries) == 2 else None,
            mlp_proj=self._path(output),
        )

    def _with_routing(self, record: Family, choice: Value, inside: list[ModuleCall]) -> Family:
        def scores(value: Value) -> bool:
            return value.operation == "linear" or value.is_output_of(is_linear)

        routers = [value.call for value in ancestors({choice: 1.0}, scores) if scores(value) and value.call in inside]
        if len(routers) != 1:
            return record

        def takes_choices(call: ModuleCall) -> bool:
            given = [one for one in call.arguments if isinstance(one, tuple) and len(one) == 2]
            return (
                len(given) == len(call.arguments) == 3
                and not given[1][1].is_floating_point
                and given[1][0] == given[2][0]
                and all(len(shape) == 2 for shape, _ in given)
                and any(weight.ndim > 2 for weight in call.module.parameters())
            )

        return replace(
            record, router=self._path(routers[0]), experts=self._path(next(filter(takes_choices, inside), None))
        )

    def _outputs(self, branch: _Branch) -> Outputs:
        return tuple((self._paths[value.call.module], scale) for value, scale in branch.terms.items() if value.call)

    def _path(self, call: ModuleCall | None) -> str | None:
        return None if call is None else self._paths[call.module]


def _lacking(record: Family, kind: str, reason: str) -> Family:
    return replace(record, missing=(*record.missing, (kind, reason)))


def _mixes(branch: _Branch) -> bool:
    """Whether it looks as if it moves information between positions. A self-check shows that an MLP does not."""
    parts = [part for unit in branch.bodies for part in unit.module.modules()]
    attends = any(find_attention(call) for unit in branch.bodies for call in unit.inside())
    return attends or any(isinstance(part, nn.Conv1d) for part in parts)


def _merged(branches: list[_Branch]) -> _Branch | None:
    """Modules that run side by side, as one branch."""
    if len(branches) <= 1:
        return next(iter(branches), None)
    readers = list(dict.fromkeys(reader for branch in branches for reader in branch.readers))
    return _Branch(
        branches[0].reads,
        {value: scale for branch in branches for value, scale in branch.terms.items()},
        readers,
        branches[0].norm,
        bodies=list(dict.fromkeys(body for branch in branches for body in branch.bodies)),
    )
