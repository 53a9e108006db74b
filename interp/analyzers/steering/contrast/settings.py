"""The settings of `contrast`, which its two fits share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from interp.analyzers.base.settings import Names


@dataclass(frozen=True, kw_only=True)
class ContrastSettings:
    layers: tuple[int, ...] | int | None = None
    """Those to choose among. By default the ones at 1/6 to 5/6 of the depth, in sixths."""
    strengths: tuple[PositiveFloat, ...] | PositiveFloat = (0.5, 1.0, 2.0, 4.0)
    """Multiples of the mean difference."""
    budget: NonNegativeFloat | None = None
    """The largest rise in validation perplexity: by default 0.1 on neutral text, or with a judge 2 on the replies."""
    pool: Literal["last", "reply"] | None = None
    """Read the last token, or the mean over the reply. By default `last` for pairs, and else `reply`."""
    judge: Any = None
    """Scores generated replies: a function of a reply, a probe, or a question for a chat model."""
    judge_model: Any = None
    """The chat model that is asked. By default this one, unsteered."""
    positive_prompt: str | None = None
    """A system prompt that invites the trait. Bare questions are answered under it; it is also the baseline."""
    negative_prompt: str | None = None
    """One that discourages it. By default there is none."""
    chat: bool | None = None
    """Make each `text` a user's turn. By default so for bare questions and A/B files, if the model has a template."""
    samples: PositiveInt = 2
    """Replies that are sampled for each question."""
    max_new_tokens: PositiveInt = 48
    temperature: NonNegativeFloat = 0.7
    test_questions: Annotated[int, Field(ge=4)] = 32
    """At most so many replies test each steer, and half as many validate it."""
    controls: PositiveInt = 5
    """Random directions, for a direction from replies."""
    factors: Names | None = None
    """Columns. Each level of them, or combination of levels, gets a direction of its own."""
    metric: Callable[..., torch.Tensor] | None = None
    """A function `(logits [prompt, vocab], answers) -> [prompt]` of the next token, instead of the answers' gap."""
    background: Any = None
    """Neutral text, for the cost. By default a page of ordinary English."""
    test_windows: Annotated[int, Field(ge=3)] = 12
    """Of 24 neutral tokens each; two thirds as many more validate."""
    seed: NonNegativeInt = 0
