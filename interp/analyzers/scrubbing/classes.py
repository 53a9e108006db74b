"""Equivalence classes: the prompts whose activations may replace each other's."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import combinations

from interp.analyzers.counterfactual.pairs import Pair, positions_of
from interp.analyzers.scrubbing.hypothesis import BoundClaim, Feature
from interp.engine import Tokenized
from interp.errors import InterpError, counted, first_line
from interp.stats import DonorSampler


@dataclass(frozen=True)
class AlignedPrompts:
    """Prompts of one length, with each claim's `at` in the same places, so that their activations line up."""

    examples: list[Pair]
    positions: dict[BoundClaim, list[int]]
    donors: dict[BoundClaim, DonorSampler]
    anyone: DonorSampler


def layouts(examples: Sequence[Pair], roots: Sequence[BoundClaim]) -> list[AlignedPrompts]:
    nodes = [node for root in roots for node in root.walk()]
    groups: dict[Hashable, list[Pair]] = defaultdict(list)
    for example in examples:
        groups[len(example.clean), *(tuple(_positions(node, example.clean)) for node in nodes)].append(example)
    found = [_layout(group, nodes, len(groups) > 1) for group in groups.values()]
    for layout in found:
        for siblings in (roots, *(node.parents for node in nodes)):
            _refuse_overlap(siblings, layout)
    return found


def _layout(examples: list[Pair], nodes: list[BoundClaim], several: bool) -> AlignedPrompts:
    # A repeat of a prompt is no donor for it: nothing would be resampled.
    identities = [tuple(example.clean.ids) for example in examples]

    def donors(classes: Sequence[Hashable], wanted: str, remedy: str) -> DonorSampler:
        found = DonorSampler(classes, identities)
        if found.counts.all():
            return found
        lonely = examples[int(found.counts.argmin())]
        narrowed = (
            " A donor must also have its length and its spans' positions, as "
            f"{counted(len(examples) - 1, 'other prompt')} do; prompts of one template avoid that."
        )
        raise InterpError(
            f"Prompt {lonely.index} ({lonely.clean}) has no donor{wanted}. Left in place, it would pass any "
            f"hypothesis. Give more prompts{remedy}.{narrowed if several else ''}"
        )

    anyone = donors([None] * len(examples), "", "")
    agreeing = {
        node: donors(
            [tuple(_value(feature, example) for feature in node.claim.features) for example in examples],
            f" for the claim about {node.claim}: no other prompt agrees with it on {describe(node.claim.features)}",
            ", or a coarser `agree`",
        )
        for node in nodes
    }
    return AlignedPrompts(examples, {node: _positions(node, examples[0].clean) for node in nodes}, agreeing, anyone)


def describe(features: Sequence[Feature]) -> str:
    names = [
        f"token {feature}" if isinstance(feature, int) else getattr(feature, "__name__", str(feature))
        for feature in features
    ]
    return ", ".join(names) or "nothing"


def _positions(node: BoundClaim, prompt: Tokenized) -> list[int]:
    return list(range(len(prompt))) if node.claim.at is None else positions_of(prompt, node.claim.at)


def _value(feature: Feature, example: Pair) -> Hashable:
    if callable(feature):
        try:
            value = feature(example.clean.prompt)
        except Exception as error:  # the user's function can fail in any way
            raise InterpError(f"{describe([feature])} failed on prompt {example.index}: {first_line(error)}") from error
        return _comparable(value, feature)
    if feature in ("answer", "contrast"):
        if not (ids := example.answers.answer_ids if feature == "answer" else example.answers.contrast_ids):
            raise InterpError(f"Donors are to agree on the {feature}, but prompt {example.index} has none.")
        return frozenset(ids)
    return tuple(example.clean.ids[position] for position in positions_of(example.clean, feature))


def _comparable(value: object, feature: Feature) -> Hashable:
    """Tensors hash by identity, and lists not at all."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return tuple(_comparable(item, feature) for item in value)
    if value is None or not isinstance(value, Hashable):
        raise InterpError(f"{describe([feature])} must return a class, such as a number or a word, not {value!r:.60}.")
    return value


def _refuse_overlap(siblings: Sequence[BoundClaim], layout: AlignedPrompts) -> None:
    for a, b in combinations(siblings, 2):
        same_input = a.claim.into is None or b.claim.into is None or a.claim.into == b.claim.into
        same_part = any(set(heads) & set(b.parts.get(part, ())) for part, heads in a.parts.items())
        if same_input and same_part and set(layout.positions[a]) & set(layout.positions[b]):
            raise InterpError(
                f"The claims about {a.claim} and {b.claim} cover the same path, which can have only one donor. "
                "Merge them, or separate them with `at` or `into`."
            )
