"""Which prompts line up, so that one position plays the same role in all of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from interp.analyzers.counterfactual.pairs import Pair
from interp.engine import Tokenized

Template = tuple[int, tuple[tuple[str, tuple[int, ...]], ...]]

_PHRASE = 3
"""So many tokens in a row that two prompts share are a template's wording, and no coincidence."""


def template(prompt: Tokenized) -> Template:
    """Prompts count as one template if they are equally long and their spans lie at the same positions.

    A forced continuation is no part of it.
    """
    spans = sorted((name, tuple(span)) for name, span in prompt.spans.items() if name != "predicting")
    return len(prompt) - prompt.forced, tuple(spans)


def template_sizes(prompts: Sequence[Tokenized]) -> list[int]:
    return sorted(Counter(map(template, prompts)).values())


def lone_prompts(prompts: Sequence[Tokenized]) -> list[int]:
    """The indexes of those that no other prompt of their template is as long as, so that each is its own mean."""
    different: defaultdict[Template, set[tuple[int, ...]]] = defaultdict(set)
    for prompt in prompts:
        different[template(prompt)].add(tuple(prompt.ids))
    second_longest = {key: [0, *sorted(map(len, own))][-2] for key, own in different.items()}
    return [index for index, prompt in enumerate(prompts) if len(prompt) > second_longest[template(prompt)]]


def moved_role(pairs: Sequence[Pair], positions: Sequence[int] | None = None) -> str | None:
    """Something that lies at other positions in two of the prompts, in words; None if they line up.

    With `positions`, only a difference at one of those counts.
    """
    named = any(pair.clean.spans for pair in pairs)
    for role, (one, ours), (other, theirs) in _moves(pairs, named):
        mine, yours = (
            own if positions is None else [p for p in positions if p % len(pair.clean) in own]
            for pair, own in ((one, ours), (other, theirs))
        )
        if mine != yours:
            return f"{role} is at {sorted(ours)} in prompt {one.index} and at {sorted(theirs)} in prompt {other.index}"
    return None


_Place = tuple[Pair, set[int]]


def _moves(pairs: Sequence[Pair], named: bool) -> Iterator[tuple[str, _Place, _Place]]:
    """Spans say where the roles are. Without any, the tokens give them away."""
    first: dict[str, _Place] = {}
    for pair in pairs:
        roles = {f"the span {name!r}": set(span) for name, span in pair.clean.spans.items()}
        for role, own in (roles if named else _evident_roles(pair)).items():
            earlier = first.setdefault(role, (pair, own))
            # A filler may share a token with its corruption, or with the answer, by chance.
            if own != earlier[1] and (named or not (own <= earlier[1] or own >= earlier[1])):
                yield role, earlier, (pair, own)
        if not named:
            yield from _shifted_wording(pairs[0], pair)


def _evident_roles(pair: Pair) -> dict[str, set[int]]:
    ids = pair.clean.ids
    options = {"the answer": pair.answers.answer, "the contrast": pair.answers.contrast}
    roles = {
        role: {position for position, token in enumerate(ids) if token == own[0][0]}
        for role, own in options.items()
        if len(own) == 1
    }
    if pair.corrupt is not None and len(pair.corrupt) == len(ids):
        roles["the corruption"] = {i for i, token in enumerate(pair.corrupt.ids) if token != ids[i]}
    return {role: positions for role, positions in roles.items() if positions}


def _shifted_wording(one: Pair, other: Pair) -> Iterator[tuple[str, _Place, _Place]]:
    ours, theirs = one.clean.ids, other.clean.ids
    for a, b, size in SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks():
        if size >= _PHRASE and ours[a : a + size] != theirs[a : a + size]:
            yield "the same wording", (one, set(range(a, a + size))), (other, set(range(b, b + size)))
