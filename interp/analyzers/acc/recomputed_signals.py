"""Recomputes the signals of a saved circuit from the model, at every position where they were traced."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyzers.acc.circuit import CircuitEdge, Node, PromptCircuit, Side, other_side
from interp.analyzers.acc.qk_circuit import QKCircuit
from interp.analyzers.acc.stream import Stream, TracedBatch
from interp.engine import Model, Rotary, tolerance
from interp.errors import InterpError


@dataclass(frozen=True)
class Signal:
    """The vectors that one edge carries, at positions 0 to its destination."""

    qk_circuit: QKCircuit
    side: Side
    upstream: Node
    firing: Node
    channels: list[int]
    component: Float[Tensor, "position channel"]
    """The upstream component along every singular vector, as rotated and normalised for the head."""
    coordinates: Float[Tensor, "position channel"]
    """The same on the signal's own channels, and zero on the rest."""
    scales: Float[Tensor, "position"]
    rotary: Rotary | None

    @property
    def position(self) -> int:
        return self.firing.dest if self.side == "dest" else self.firing.src

    def attended(self) -> Float[Tensor, "position d_head"]:
        """Its part of the rotated query or keys."""
        return torch.linalg.solve(self.qk_circuit.coordinates(self.side), self.coordinates, left=False)

    def written(self) -> Float[Tensor, "position d_model"]:
        """The shortest vectors of the stream that the head's norm, weights and rotation turn into `attended`."""
        unrotated = self._unrotate(self.attended(), slice(len(self.scales))) * self.scales[:, None]
        return unrotated @ self.qk_circuit.coordinates(self.side) @ self.qk_circuit.basis(self.side).T

    def directions(self) -> dict[Side, Float[Tensor, "channel"]]:
        """Unit coordinates of the signal, and on the other side those of its partner."""
        own = self.coordinates[self.position]
        pair = {self.side: own, other_side(self.side): own * self.qk_circuit.channels.strengths}
        return {side: torch.nn.functional.normalize(vector, dim=0) for side, vector in pair.items()}

    def in_stream(self, side: Side) -> Float[Tensor, "d_model"]:
        """The signal or its partner as a direction of the stream, with the rotation at its own token undone."""
        maps, at = self.qk_circuit.coordinates(side), self.firing.dest if side == "dest" else self.firing.src
        attended = torch.linalg.solve(maps.T, self.directions()[side])
        return self._unrotate(attended, at) @ maps @ self.qk_circuit.basis(side).T

    def alone(self) -> "Signal":
        """At its own token only."""
        here = torch.arange(len(self.scales), device=self.scales.device) == self.position
        return replace(self, coordinates=self.coordinates * here[:, None])

    def at_random(self, random: np.random.Generator, in_stream: bool = False) -> "Signal":
        """The same component on as many other channels, made as long as this signal at every position."""
        width = self.component.shape[1]
        others = random.permutation([k for k in range(width) if k not in self.channels])[: len(self.channels)].tolist()
        weights = _mask(others, self.component) if others else torch.tensor(random.choice([-1.0, 1.0], width))
        drawn = replace(self, channels=others, coordinates=self.component * weights.to(self.component))
        ours, theirs = ((one.written() if in_stream else one.coordinates).norm(dim=1) for one in (self, drawn))
        return replace(drawn, coordinates=drawn.coordinates * torch.where(theirs > 0, ours / theirs, 0.0)[:, None])

    def _unrotate(self, x: Tensor, at: int | slice) -> Tensor:
        if self.rotary is None:
            return x
        cos, sin = self.rotary.cos[at].to(x), self.rotary.sin[at].to(x)
        stretch = cos.square() + sin.square()  # not 1 where a long context rescales the rotation
        return self.rotary.mix(x, cos / stretch, -sin / stretch)


@torch.no_grad()
def signals_of(model: Model, circuit: PromptCircuit, edges: Iterable[int]) -> dict[int, Signal]:
    """By edge. It takes one pass of the bare model, and refuses a model that does not give the recorded signals."""
    edges, nodes = list(edges), [saved.node for saved in circuit.nodes]
    for index in edges:
        if not isinstance(index, int) or not 0 <= index < len(circuit.edges):
            raise InterpError(f"This circuit has {len(circuit.edges)} edges, counted from 0, and no edge {index!r}.")
        if circuit.edges[index].downstream is None:
            raise InterpError(f"Edge {index} is a seed: it leads to the output, not to a head, and has no signal.")
    if not edges:
        return {}
    if any(node.layer >= model.n_layers or (node.head or 0) >= model.n_heads for node in nodes):
        raise _another_model(model)
    with model.unedited():
        (stream,) = TracedBatch(model, model.tokenize(circuit.token_ids)).streams()
    qk_circuits: dict[tuple[int, int | None], QKCircuit] = {}
    signals = {}
    for index in edges:
        edge = circuit.edges[index]
        assert edge.downstream is not None
        firing = nodes[edge.downstream]
        if max(edge.channels) >= model.d_head:
            raise _another_model(model)
        if (head := (firing.layer, firing.head)) not in qk_circuits:
            qk_circuits[head] = stream.batch.qk_circuit(firing.layer, firing.head or 0)
        signal = signals[index] = _signal(stream, qk_circuits[head], edge, nodes[edge.upstream], firing)
        norm, whole = (float(x[signal.position].norm()) for x in (signal.coordinates, signal.component))
        # Loose enough for Pythia, whose activations move by a percent with the shape of the batch.
        if (
            abs(norm - (edge.signal_norm or 0))
            > 0.05 * norm + max(0.01, 10 * tolerance(model.precision)) * whole + 1e-6
        ):
            raise _another_model(model)
    return signals


def _signal(stream: Stream, qk_circuit: QKCircuit, edge: CircuitEdge, upstream: Node, firing: Node) -> Signal:
    side, seen, rotary = edge.side, firing.dest + 1, stream.batch.rotary(qk_circuit.layer)
    weight, bias = (qk_circuit.w_q, qk_circuit.b_q) if side == "dest" else (qk_circuit.w_k, qk_circuit.b_k)
    scales = stream.batch.head_scales(qk_circuit)[int(side == "src"), 0].double()
    if upstream.kind == "qk_offset":
        parts = bias.double().expand(stream.length, -1)
    else:
        parts, scales = (
            (stream.written(upstream) @ weight).double(),
            scales * stream.batch.norm_scales[qk_circuit.layer][0],
        )
    parts = parts / scales[:, None]
    component = ((parts if rotary is None else rotary.rotate(parts)) @ qk_circuit.coordinates(side))[:seen]
    coordinates = component * _mask(edge.channels, component)
    signal = Signal(qk_circuit, side, upstream, firing, edge.channels, component, coordinates, scales[:seen], rotary)
    return signal.alone() if side == "dest" else signal


def _mask(channels: list[int], like: Tensor) -> Float[Tensor, "channel"]:
    return like.new_tensor([channel in channels for channel in range(like.shape[-1])])


def _another_model(model: Model) -> InterpError:
    return InterpError(
        f"{model.name} does not give the signals that this circuit records. Was the circuit traced on another model, "
        "or in another precision? Trace it again."
    )
