"""An attribution graph as it is saved. Nodes and groups are referred to by index."""

from dataclasses import dataclass, field

from interp.analyzers.acc import PromptCircuit
from interp.analyzers.base.predictions import ExplainedPrediction
from interp.analyzers.fitting.gallery import CorpusExample
from interp.analyzers.graph.influence import GraphScores
from interp.store import Omittable

UNITS = ("neuron", "feature")


@dataclass(frozen=True)
class GraphPart:
    """A node: a `token`, a `neuron`, a `feature`, an `error` or a `logit`, at one position."""

    kind: str
    layer: int | None
    position: int
    index: int | None
    """Of the neuron or feature in its layer; of a token or a logit, the token's id."""
    activation: float | None
    attribution: float
    """What it adds to the explained logit, through all paths."""
    site: Omittable[str] = None
    """Of an error: the kind of site of which it is the unexplained part."""
    influence: Omittable[float] = None
    """The share of all influence that it and the more influential nodes hold."""
    token: Omittable[str] = None
    probability: Omittable[float] = None
    promotes: Omittable[list[str]] = None
    examples: Omittable[list[CorpusExample]] = None


@dataclass(frozen=True)
class DirectEdge:
    """What one node adds to another's activation, with no unit between them."""

    upstream: int
    downstream: int
    weight: float


@dataclass(frozen=True)
class NodeGroup:
    """Nodes of one kind at one position, in one band of layers, that move the logit the same way."""

    kind: str
    position: int
    band: int
    nodes: list[int]
    attribution: float
    """What it adds to the logit. A path through several of its nodes counts once."""
    promotes: list[str] = field(default_factory=list)
    direct: float = 0.0
    """What it adds to the logit by the residual stream alone."""


@dataclass(frozen=True)
class Hop:
    """The part of a link that enters its target's position through one head, from one position."""

    layer: int
    head: int
    source: int
    weight: float
    attention: float


@dataclass(frozen=True)
class Link:
    """The part of the logit that passes from one group to another, through whatever is in no group."""

    upstream: int
    downstream: int
    weight: float
    hops: list[Hop] = field(default_factory=list)
    """The largest, of a main link between positions."""


@dataclass(frozen=True)
class AblationOutcome:
    """The answer's probability and the explained logit in one pass."""

    probability: float
    logit: float


@dataclass(frozen=True)
class NodeCheck:
    """Passes with some nodes zeroed."""

    nodes: list[int]
    top: AblationOutcome
    most_active: AblationOutcome
    random: list[AblationOutcome]


@dataclass(frozen=True)
class TokenCheck:
    """Passes with one token deleted: the top-ranked one, and then random others."""

    positions: list[int]
    outcomes: list[AblationOutcome]


@dataclass(frozen=True)
class ChatReply:
    """What a chat model generated, of which one token is explained."""

    token_ids: list[int]
    tokens: list[str]
    dependence: list[float]
    """How much likelier each token is with the user's message than with an empty one, in nats."""
    explained: int


@dataclass(frozen=True, kw_only=True)
class PromptGraph:
    """The attribution graph of one prediction."""

    token_ids: list[int]
    token_texts: list[str]
    prediction: ExplainedPrediction
    logit: float
    """The answer's, less the contrast's or the mean."""
    tokens: list[float]
    rest: float
    rest_parts: dict[str, float]
    sinks: list[int]
    layers: int
    nodes: list[GraphPart]
    edges: list[DirectEdge]
    scores: GraphScores | None
    groups: list[NodeGroup]
    links: list[Link]
    attention: PromptCircuit | None
    """Why the heads of the main links attend where they do."""
    check: NodeCheck | None
    token_check: TokenCheck | None
    reply: ChatReply | None
    message_start: int
    """In a chat, where the user's last message begins."""
    notes: list[str]


@dataclass(frozen=True)
class GraphFindings:
    graphs: list[PromptGraph]


def ranked_nodes(nodes: list[GraphPart], sinks: list[int]) -> list[int]:
    """The units that raise the logit, from the one that does so most; or the whole layers, if there is no unit."""
    kinds = UNITS if any(node.kind in UNITS for node in nodes) else ("error",)
    found = [
        i for i, one in enumerate(nodes) if one.kind in kinds and one.position not in sinks and one.attribution > 0
    ]
    return sorted(found, key=lambda index: -nodes[index].attribution)
