"""How likely each token would be without the exposure: what memorisation is measured against."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from interp.analyzers.base.resuming import depends_on
from interp.analyzers.steering.passages import Passage, require_language_model
from interp.analyzers.steering.scoring import score_plainly
from interp.engine import Fingerprint, Model, load
from interp.errors import InterpError

SHORT_CONTEXT = "the model itself with two tokens of context"


class Reference:
    """Another model, a function from token ids to the log-probabilities of all but the first, or None."""

    def __init__(self, model: Model, given: Any) -> None:
        self._model = model
        if isinstance(given, str | os.PathLike):
            given = load(given, device=model.device, dtype=model.dtype, bos=model.vocabulary.bos)
        elif isinstance(given, nn.Module):
            given = load(given)
        if isinstance(given, Model):
            depends_on(given)
            vocabularies = {Fingerprint.of(one).tokenizer for one in (model, require_language_model(given))} - {None}
            if len(vocabularies) > 1:
                raise InterpError(
                    f"The reference {given.name} has another tokenizer than {model.name}, so their tokens cannot be "
                    "compared. Give one with the same vocabulary, or none."
                )
        elif given is not None and not callable(given):
            raise InterpError(f"`reference` is a model, its name, or a function of token ids, not {given!r:.60}.")
        self.given = given
        self.name: str = SHORT_CONTEXT if given is None else getattr(given, "name", "a function")

    def logprobs(self, passages: Sequence[Passage]) -> Float[Tensor, "passage token"]:
        """Of the scored tokens, which are equally many in each passage."""
        if isinstance(self.given, Model):
            return score_plainly(self.given, passages).logprob
        if self.given is not None:
            return torch.stack([self._called(passage) for passage in passages])
        lead = self._model.vocabulary.lead
        short = [
            Passage.of([*lead, *passage.ids[max(at - 2, len(lead)) : at]], [passage.ids[at]])
            for passage in passages
            for at in range(passage.start, len(passage.ids))
        ]
        distinct = sorted(set(short), key=lambda passage: passage.ids)
        found = dict(zip(distinct, score_plainly(self._model, distinct).logprob[:, 0].tolist(), strict=True))
        return torch.tensor([found[one] for one in short]).view(len(passages), -1)

    def _called(self, passage: Passage) -> Tensor:
        found = torch.as_tensor(self.given(list(passage.ids))).detach().float().cpu()
        if found.shape != (len(passage.ids) - 1,) or not (found <= 1e-4).all():
            raise InterpError(
                f"Given {len(passage.ids)} token ids, a `reference` function returns {len(passage.ids) - 1} "
                f"log-probabilities, one for each token after the first. It returned shape {list(found.shape)}"
                f"{', with values above 0 or NaN' if not (found <= 1e-4).all() else ''}."
            )
        return found[passage.start - 1 :]
