"""The findings of a study of circuit families."""

from dataclasses import dataclass

from interp.analyzers.acc.circuit import MergedCircuit, PromptCircuit, Side
from interp.analyzers.acc.families.clusters import Tree
from interp.analyzers.acc.families.grains import Grain
from interp.analyzers.acc.families.similarity import GroupCosines
from interp.stats import Floats, PermutationTest


@dataclass(frozen=True)
class LabelCount:
    """How many prompts have a label, are answered correctly, and also have a circuit to compare."""

    label: str
    prompts: int
    correct: int
    counted: int


@dataclass(frozen=True)
class GrainClusters(Tree):
    """The circuits as sets at one grain, their tree, and how well it follows the labels."""

    names: list[str]
    sets: list[list[int]]
    tests: dict[str, PermutationTest] | None
    """`ari`, `best_ari` and `separation`; None without two labels."""
    label_distances: Floats


@dataclass(frozen=True)
class CircuitFamily:
    """One cluster, with its medoid's prompt and circuit."""

    size: int
    labels: dict[str, int]
    medoid: int
    circuit: PromptCircuit
    merged: MergedCircuit


@dataclass(frozen=True)
class MedoidCosines:
    """Between the signals into the firings of the first medoid, `rows`, and those of the second."""

    rows: list[int]
    columns: list[int]
    cosines: Floats


@dataclass(frozen=True)
class SignalSimilarity:
    """How alike the signals are, between clusters, between labels, and between the first two medoids."""

    clusters: GroupCosines
    labels: GroupCosines | None
    medoids: dict[Side, MedoidCosines] | None


@dataclass(frozen=True, kw_only=True)
class FamiliesFindings:
    counts: list[LabelCount]
    counted: list[int]
    labels: list[str]
    """Of every prompt."""
    label_names: list[str]
    grains: dict[Grain, GrainClusters]
    clusters: list[CircuitFamily]
    merged: MergedCircuit
    head_shares: Floats
    similarity: SignalSimilarity
