"""The handle that `attach_sae` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor

from interp.engine import At, Edit, Site, checked_at, locate
from interp.engine.positions import is_single
from interp.engine.runtime.feed import PADDING, padded
from interp.errors import InterpError, warn
from interp.interop.saes.edits import (
    EditFeatures,
    PlacedSAE,
    ScaleFeatures,
    SetFeatures,
    Splice,
    SteerFeatures,
    placed,
    require_editable,
)
from interp.interop.saes.features import FeatureActivations, encode, explained_variance, pull_back
from interp.store import to_plain

Tokens = Literal["all", "prompt", "generated"]
Indexes = int | Sequence[int] | Tensor
Amounts = float | Sequence[float] | Tensor


@dataclass(frozen=True, eq=False, repr=False)
class AttachedSAE(PlacedSAE):
    """An SAE and its place in a model. It puts no hook on the model; its edits act inside `model.edit`."""

    source: str | None
    overrides: list[str]
    """Each mismatch that the user accepted."""
    cautions: list[str]
    trained_on: str | None = None

    @property
    def sae(self) -> Any:
        """The SAELens object."""
        return self.sae_runner.sae

    @property
    def d_sae(self) -> int:
        return self.sae_runner.d_sae

    def capture(
        self,
        inputs: Any,
        *,
        at: At | None = None,
        features: Indexes | None = None,
        batch_size: int | None = None,
        chat: Mapping[str, Any] | None = None,
        sites: str | Sequence[str | Site] = (),
        grad: bool = False,
    ) -> FeatureActivations:
        """`sae.capture(["Hello", "The cat"], at=-1).values` is `[prompt, feature]`; `features` keeps only those.

        More `sites` are read into its `activations`. With `grad=True`, `.backward()` on anything computed from those
        fills `values.grad`, with the SAE's error held constant.
        """
        at, kept = checked_at(at), range(self.d_sae) if features is None else self.checked_features(features)
        text = self.model.architecture.reads_tokens
        inputs = self.model.tokenize(inputs, chat=chat) if text else inputs
        whole = self.sae_runner.reads_context and at is not None
        if whole and (grad or sites or not text):
            raise InterpError("A temporal SAE reads every position, so make this capture without `at`.")
        if grad:
            require_editable(self)
        wanted: list[Any] = [self.input.site, self.output.site, *([sites] if isinstance(sites, str) else sites)]
        acts = self.model.capture(inputs, wanted, at=None if whole else at, batch_size=batch_size, grad=grad)
        x, target = (port.read(acts[port.site].detach()) for port in (self.input, self.output))
        single = x.ndim == 2 or is_single(at)
        x, target = (tensor.reshape(len(tensor), -1, tensor.shape[-1]) for tensor in (x, target.to(x)))
        mask = torch.ones(x.shape[:2], dtype=torch.bool) if acts.mask is None else acts.mask.view(x.shape[:2])
        mask = counted = mask.to(x.device)
        with torch.no_grad():
            parts = [*encode(self.sae_runner, x, mask, kept), target * mask[..., None], x * mask[..., None]]
        gradient_of = partial(pull_back, self.sae_runner, x, mask)
        if text:
            self._warn_of_length(max(map(len, inputs)))
            positions = _positions(inputs, at).to(x.device)
            mask, counted = positions != PADDING, positions > 0
            if whole:
                parts = [_gathered(part, positions) for part in parts]
        explained = explained_variance(parts[3][counted], parts[2][counted])
        values, active, reconstruction, target, x, mask = (part[:, 0] if single else part for part in (*parts, mask))
        if grad:
            values, shape = values.clone().requires_grad_(), parts[3].shape

            def arrive(gradient: Tensor) -> None:
                own = gradient_of(gradient.reshape(shape))[..., list(kept)].view_as(values)
                values.grad = own if values.grad is None else values.grad + own

            acts[self.output.site].register_hook(arrive)
        return FeatureActivations(values, kept, mask, active, x, reconstruction, target, explained, acts)

    def reconstruct(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """The SAE's output for `[prompt, position, d_in]` vectors of your own, such as a control."""
        with torch.no_grad():
            return encode(self.sae_runner, inputs, mask, [])[2]

    def splice(
        self, *, error: bool = True, start: int | None = None, at: At | None = None, tokens: Tokens = "all"
    ) -> Edit | list[Edit]:
        """`with model.edit(sae.splice(error=False)):` runs the model on the reconstruction.

        With the `error` kept, the output is unchanged and gradients flow through the features alone. Positions
        before `start` are left alone: by default, and without `at`, those that the SAE's training left out,
        and the BOS of an SAE with `prepend_bos`, unless its metadata says that the BOS was trained on.
        """
        if start is None:
            start = self.untrained_positions if at is None else 0
        return placed(Splice, self, {"at": at, "tokens": tokens}, error=error, start=start)

    def steer(
        self, features: Indexes, strength: Amounts, *, at: At | None = None, tokens: Tokens = "all"
    ) -> Edit | list[Edit]:
        """`sae.steer(123, 20.0)` adds to a feature's activation, whether or not it is active."""
        return placed(SteerFeatures, self, {"at": at, "tokens": tokens}, **self._paired(features, strength))

    def set(
        self, features: Indexes, value: Amounts, *, at: At | None = None, tokens: Tokens = "all"
    ) -> Edit | list[Edit]:
        """`sae.set(123, 20.0)` clamps a feature. The other features and the error stay as they were."""
        return placed(SetFeatures, self, {"at": at, "tokens": tokens}, **self._paired(features, value))

    def scale(
        self, features: Indexes, factor: Amounts, *, at: At | None = None, tokens: Tokens = "all"
    ) -> Edit | list[Edit]:
        """`sae.scale(123, 2.0)` doubles a feature's activation."""
        return placed(ScaleFeatures, self, {"at": at, "tokens": tokens}, **self._paired(features, factor))

    def ablate(self, features: Indexes, *, at: At | None = None, tokens: Tokens = "all") -> Edit | list[Edit]:
        """`sae.ablate([123, 456])` sets features to zero."""
        return self.set(features, 0.0, at=at, tokens=tokens)

    def through(self, edit: Edit) -> Edit | list[Edit]:
        """An edit whose `change` is shown the features. Like `splice`, it leaves untrained positions alone."""
        return placed(EditFeatures, self, {"tokens": edit.tokens}, inner=edit, start=self.untrained_positions)

    def moved_by(self, x: Tensor, feature: int, by: Tensor) -> Tensor:
        """How the output for the inputs `x` `[prompt, position, d_in]` changes if a feature moves `by` so much."""
        runner = self.sae_runner
        if not runner.scales_each_token:
            return by[..., None] * runner.direction(feature).to(by)
        one = torch.arange(self.d_sae, device=by.device) == feature
        return runner.run(x, lambda features: features + (by[..., None] * one).to(features))[1] - runner.run(x)[1]

    @property
    def untrained_positions(self) -> int:
        """How many leading positions the SAE may never have seen: a `seqpos_slice`'s start, or a BOS. Gemma Scope's
        training left that out, and its metadata does not say so."""
        metadata, model = self.sae.cfg.metadata, self.model
        sliced = list(metadata.seqpos_slice or ())
        start = sliced[0] if len(sliced) > 1 and sliced[0] else 0
        has_bos = metadata.prepend_bos and (model.tokenizer is None or model.vocabulary.lead)
        return max(start, int(bool(has_bos) and metadata.exclude_special_tokens is not False))

    def checked_features(self, features: Indexes) -> list[int]:
        given = features.tolist() if hasattr(features, "tolist") else features
        listed: list[Any] = list(given) if isinstance(given, list | tuple | range) else [given]
        for feature in listed or [listed]:
            if not isinstance(feature, Integral) or isinstance(feature, bool) or not 0 <= int(feature) < self.d_sae:
                raise InterpError(f"This SAE has the features 0 to {self.d_sae - 1}, not {feature!r}.")
        if len(set(listed)) < len(listed):
            raise InterpError(f"{listed!r:.80} names a feature twice.")
        return [int(feature) for feature in listed]

    def describe(self) -> dict[str, Any]:
        """What results record about this SAE."""
        config = self.sae.cfg
        return {
            "source": self.source,
            "architecture": config.architecture(),
            "d_sae": self.d_sae,
            "trained_on": self.trained_on,
            "hook_name": config.metadata.hook_name,
            "neuronpedia_id": config.metadata.neuronpedia_id,
            "site": self.site,
            "output_site": str(self.output.site),
            "conversion": self.input.conversion,
            "normalize_activations": config.normalize_activations,
            # Enough to tell SAEs apart, without hashing gigabytes.
            "decoder_sample": to_plain(self.sae.W_dec[:: max(self.d_sae // 64, 1)], brief=True),
            "overrides": self.overrides,
            "cautions": self.cautions,
        }

    def __repr__(self) -> str:
        route = self.site if self.input is self.output else f"{self.site} to {self.output.site}"
        converted = f", {self.input.conversion}" if self.input.conversion else ""
        return f"AttachedSAE({self.sae.cfg.architecture()}, {self.d_sae} features, {route}{converted})"

    def _paired(self, features: Indexes, amounts: Amounts) -> dict[str, Any]:
        listed = self.checked_features(features)
        try:
            values = torch.as_tensor(amounts).float().expand(len(listed))
        except (TypeError, ValueError, RuntimeError):
            values = torch.tensor(torch.nan)
        if not values.isfinite().all():
            raise InterpError(
                f"Give one finite number, or one for each of {len(listed)} features, not {amounts!r:.80}."
            )
        return {"features": listed, "values": values}

    def _warn_of_length(self, longest: int) -> None:
        if (context := self.sae.cfg.metadata.context_size) and longest > context:
            warn(f"This SAE was trained on {context} positions, and may reconstruct a prompt of {longest} badly.")


def _positions(prompts: Sequence[Any], at: At | None) -> Tensor:
    rows = [range(len(one)) if at is None else locate(at, len(one), one.spans, f"the prompt {one}") for one in prompts]
    if is_single(at) and max(map(len, rows)) > 1:
        raise InterpError(f"The span {at!r} is several tokens. Ask for at=[{at!r}], or at='{at}[-1]' for the last.")
    return padded(rows)


def _gathered(tensor: Tensor, positions: Tensor) -> Tensor:
    taken = tensor[torch.arange(len(tensor))[:, None], positions]
    taken[positions == PADDING] = 0
    return taken
