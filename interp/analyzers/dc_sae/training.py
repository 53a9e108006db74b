"""One step of training, and all that it changes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from interp.analyzers.dc_sae.dictionary import Code, Dictionary, decode
from interp.analyzers.dc_sae.losses import contrast_weight, identity_loss, variation_loss
from interp.analyzers.dc_sae.sampling import ContrastiveBatch
from interp.analyzers.dc_sae.settings import DictionarySettings
from interp.analyzers.fitting.training import GradientDescent

HISTORY = ("reconstruction", "identity", "variation", "dead")


class DictionaryTrainer:
    """Trains a dictionary. With one branch it is the plain control: as many latents and actives, and no contrast."""

    def __init__(self, settings: DictionarySettings, d: int, device: torch.device, branches: int = 2) -> None:
        self._settings, width = settings, 2 * settings.latents
        self.dictionary = Dictionary.random(d, width, branches, 2 * settings.k // branches, settings.seed, device)
        parameters = [tensor.requires_grad_() for tensor in self.dictionary.parameters.values()]
        self._descent = GradientDescent(torch.optim.Adam(parameters, settings.learning_rate, fused=True))
        self._idle = torch.zeros(width, dtype=torch.long, device=device)
        self.history = torch.full((settings.steps, len(HISTORY)), torch.nan)
        self.done = 0
        self.whole = True
        """False while a step has changed only some of the state."""

    @property
    def contrast(self) -> float:
        """The weight of the contrastive losses in the next step. At 0 it needs no second view."""
        settings = self._settings
        if self.dictionary.branches == 1 or not (settings.alpha_identity or settings.alpha_variation):
            return 0.0
        return contrast_weight(self.done, settings.steps, settings.warm_up, settings.ramp)

    def step(self, batch: ContrastiveBatch) -> None:
        settings, dictionary = self._settings, self.dictionary
        dead = (self._idle >= settings.dead_after).nonzero()[:, 0]
        with torch.enable_grad(), torch.autocast(dead.device.type, enabled=False):
            x = batch.anchors.flatten(0, 1)
            code, of_dead = dictionary.encode_with_dead(x, dead if settings.revival else None)
            error = x - dictionary.decode(code)
            loss = reconstruction = _mean_square(error)
            identity = variation = torch.full_like(loss, torch.nan)
            if of_dead.latents.numel():
                # The auxiliary loss of Gao et al., "Scaling and evaluating sparse autoencoders".
                loss = loss + settings.revival * _mean_square(error.detach() - decode(of_dead, dictionary.decoder))
            if self.contrast:
                identity, variation = self._contrasts(batch, code)
                loss = loss + self.contrast * (
                    settings.alpha_identity * identity + settings.alpha_variation * variation
                )
            self._descent.backward(loss)
        self.whole = False
        self._descent.update()
        with torch.no_grad():
            dictionary.decoder.div_(dictionary.decoder.norm(dim=1, keepdim=True))
            self._idle.add_(1).index_fill_(0, code.latents[code.values > 0], 0)
            losses = torch.stack([reconstruction, identity, variation]).tolist()
        self.history[self.done] = torch.tensor([*losses, len(dead) / dictionary.width])
        self.done += 1
        self.whole = True

    def state(self) -> dict[str, Tensor]:
        state = {"idle": self._idle, "history": self.history, "done": torch.tensor(self.done)}
        for name, parameter in self.dictionary.parameters.items():
            state[name] = parameter.detach()
            state |= {f"{name}.{key}": value for key, value in self._descent.optimiser.state[parameter].items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._idle.copy_(state["idle"])
        self.history.copy_(state["history"])
        self.done = int(state["done"])
        for name, parameter in self.dictionary.parameters.items():
            parameter.detach().copy_(state[name])
            self._descent.optimiser.state[parameter] = {
                key: state[f"{name}.{key}"].to(parameter.device, copy=True) for key in ("step", "exp_avg", "exp_avg_sq")
            }

    def _contrasts(self, batch: ContrastiveBatch, code: Code) -> tuple[Tensor, Tensor]:
        assert batch.views is not None
        settings, windows = self._settings, len(batch.anchors)
        identity, variation = code.pooled(windows, self.dictionary.width).chunk(2, 1)
        views = self.dictionary.last_branch().encode(batch.views.flatten(0, 1)).pooled(windows, settings.latents)
        # A sibling is another passage, so its rivals must be that passage too, or content alone would pick it.
        rivals = views if settings.view == "sibling" else variation
        return (
            identity_loss(identity, batch.pivots, batch.other_works, settings.temperature),
            variation_loss(variation, views, rivals, batch.pivots, settings.temperature),
        )


def _mean_square(error: Tensor) -> Tensor:
    return error.square().sum() / len(error)
