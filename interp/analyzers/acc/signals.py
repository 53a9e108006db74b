"""An edge's signal as a vector of the residual stream, with the partner that it meets on the other side."""

from typing import Literal

from interp.analyzers.acc.circuit import Node, other_side
from interp.analyzers.acc.sides import DestSide, Reader, SourceSide

Frame = Literal["rotated", "normalised", "raw"]


def signal_vectors(
    reader: Reader, side: DestSide | SourceSide, component: int, upstream: Node, channels: list[int], frame: Frame
) -> dict[str, list[float]]:
    """The upstream component projected onto the edge's singular vectors, and its image under `W_Q W_Kᵀ`.

    `rotated` is what was traced. `normalised` leaves out the rotation, and `raw` the norm's scale as well;
    neither applies to the head's own bias.
    """
    part = side.part(component).double()
    if frame == "rotated" or upstream.kind == "qk_offset":
        part = reader.rotate(part, side.position)
    elif frame == "raw":
        part = part * (reader.query_scale if side.name == "dest" else reader.key_scale)[side.position]
    qk_circuit = reader.qk_circuit
    own, other = (qk_circuit.basis(name)[:, channels] for name in (side.name, other_side(side.name)))
    coordinates = part @ qk_circuit.coordinates(side.name)[:, channels]
    singular = qk_circuit.channels.strengths[channels] / qk_circuit.scale
    return {"signal": (own @ coordinates).tolist(), "partner": (other @ (coordinates * singular)).tolist()}
