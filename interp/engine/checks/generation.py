"""Finds out whether a model decodes rightly with its cache, and with padding on the left."""

from functools import partial

import torch

from interp.engine.capture.fixed_input import sample_input
from interp.engine.capture.recording import CaptureOptions
from interp.engine.capture.text import capture_at
from interp.engine.checks.gaps import LENGTH, relative_gap, tolerance
from interp.engine.generation.decoding import Decoder
from interp.engine.generation.sampling import Sampler
from interp.engine.runner import Runner
from interp.engine.runtime.passes import is_device_failure
from interp.engine.sites import Site
from interp.errors import InterpError

_STEPS = 3


def sound_shortcuts(model: Runner) -> tuple[bool, bool]:
    """Whether the cache, and whether padding, leaves the logits those of a whole pass over each prompt.

    A recurrent state or a convolution may take in padding, or count positions, in ways of its own.
    """
    architecture = model.architecture
    if architecture.attends_plainly:
        return True, True
    if "generation" not in architecture.measured:
        with model.hook_set.suspended(), model.computing("float32"):
            works = partial(_equals_whole_passes, model)
            both = works(cache=True, pad=True)
            cached = both or works(cache=True, pad=False)
            if not (cached or works(cache=False, pad=False)):
                raise InterpError(
                    f"The logits of {model.name} at a token change with the tokens after it, so what it generates has "
                    "no activations that a later pass would reproduce. Use `model.watch` around its own `generate`."
                )
            architecture.measured["generation"] = cached, both
    return architecture.measured["generation"]


def _equals_whole_passes(model: Runner, cache: bool, pad: bool) -> bool:
    ids = sample_input(model, LENGTH)
    prompts = model.tokenize([ids, ids[:2:-1]] if pad else [ids])
    decoder = Decoder(model, prompts, [_STEPS] * len(prompts), Sampler(None, None, None), [], cache, pad)
    try:
        out = decoder.run({Site("logits"): "logits"}, 0, CaptureOptions(model.device))
        rows = [[*prompt.ids, *new] for prompt, new in zip(prompts, out.token_ids, strict=True)]
        whole = torch.cat([capture_at(model, [row], "logits", list(range(-_STEPS, 0)))["logits"] for row in rows])
    except Exception as error:  # a cache of another kind can break in any way
        if is_device_failure(error) or not cache:
            raise
        return False
    return relative_gap(out.activations["logits"], whole) <= 10 * tolerance(model.precision)
