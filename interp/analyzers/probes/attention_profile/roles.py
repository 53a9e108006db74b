"""Which roles each token of a prompt has: by the user's spans, and by rules on its text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from interp.analyzers.probes.data.transcripts import spoken
from interp.engine import Model, Tokenized
from interp.errors import InterpError

_FUNCTION_WORDS = """
a an the this that these those each every some any no all both either neither i me my mine we us our ours you your
yours he him his she her hers it its they them their theirs who whom whose which what of to in on at by for with
from into onto upon over under about after before between through against without within and or but nor so yet if
because as than then when while where though although unless until am is are was were be been being do does did have
has had will would shall should can could may might must not there
"""
RULES = {"punctuation": r"[^\w\s]", "function_word": rf"(?i)\b(?:{'|'.join(_FUNCTION_WORDS.split())})\b"}
"""The function words are English."""


def role_of(span: str) -> str:
    """`setup.2` is a second range of the role `setup`."""
    return span.partition(".")[0]


def compiled(rules: Mapping[str, str]) -> dict[str, re.Pattern[str]]:
    patterns = {}
    for name, rule in (RULES | dict(rules)).items():
        try:
            patterns[name] = re.compile(rule)
        except re.error as error:
            raise InterpError(f"The rule for {name!r} is not a regular expression: {error}.") from None
    return patterns


def role_masks(
    model: Model, prompt: Tokenized, roles: Sequence[str], rules: Mapping[str, str]
) -> Bool[Tensor, "token role"]:
    """A token has a rule's role if all of it but its spaces lies in matches. A chat template's tokens have none."""
    masks = torch.zeros(len(prompt), len(roles), dtype=torch.bool)
    for name, positions in prompt.spans.items():
        if role_of(name) not in roles:
            raise InterpError(
                f"The prompt {prompt} has the role {role_of(name)!r}, but the probe was fitted on "
                f"{', '.join(roles)}. Remove that span."
            )
        masks[positions, roles.index(role_of(name))] = True
    if prompt.text is None:
        return masks  # token ids have no text for a rule to read
    content: Any = prompt.prompt.text
    own = spoken(content)
    asked = [] if isinstance(content, str) else [i for i, turn in enumerate(content) if turn["role"] == "user"]
    offsets = model.vocabulary.offsets(prompt, *asked[-1:])
    for name, pattern in compiled(rules).items():
        matched = {character for found in pattern.finditer(own) for character in range(*found.span())}
        for position, (start, end) in enumerate(offsets):
            inked = {
                character for character in range(max(start, 0), min(end, len(own))) if not own[character].isspace()
            }
            masks[position, roles.index(name)] |= bool(inked) and inked <= matched
    return masks
