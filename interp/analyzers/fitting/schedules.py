"""Learning-rate schedules."""

import math


def warm_cosine(step: int, warm: int, steps: int) -> float:
    """A share of the full rate: a line over the `warm` first steps, none of which is 0, and then a cosine."""
    if step < warm:
        return (step + 1) / warm
    return (1 + math.cos(math.pi * (step - warm) / max(steps - warm, 1))) / 2
