"""Training runs from start to end, with progress, and checkpoints from which they go on exactly."""

import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, get_args

import safetensors.torch
import torch
from torch import Tensor

from interp.analyzers.base.resuming import resumable_loop
from interp.analyzers.dc_sae.catalogue import Rendition
from interp.analyzers.dc_sae.dictionary import Dictionary
from interp.analyzers.dc_sae.sampling import BatchSampler, Read, with_shuffled_works
from interp.analyzers.dc_sae.settings import DictionarySettings
from interp.analyzers.dc_sae.training import DictionaryTrainer
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.store import check_writable
from interp.store.checkpoints import CheckpointFile

Control = Literal["plain", "alpha-0", "shuffled"]
CONTROLS: tuple[Control, ...] = get_args(Control)
MAIN = "dc-sae"
CHECKPOINT_KIND = "interp dc-sae checkpoint"
_SECONDS_BETWEEN_SAVES = 60.0
_SAME_MEAN = 1e-3


@dataclass(frozen=True)
class Runs:
    """Trains the DC-SAE and its controls on the same data, scaling, first weights and number of steps."""

    renditions: Sequence[Rendition]
    read: Read
    settings: DictionarySettings
    """With the `view` settled."""
    mean: Tensor
    scale: float
    folder: Path | None

    def check(self, name: str) -> None:
        """Refuse, before any training, what would stop this run later."""
        if len(self._sampler(name).unusable) > len({one.work for one in self.renditions}) - 2:
            raise InterpError(
                "With the work labels shuffled, too few renditions share a passage to train that control. Add "
                "renditions, or leave it out with baselines=plain,alpha-0."
            )
        if (path := self._path(name)) is not None and check_writable(path).exists():
            self._compare(path)

    def train(self, name: str, label: str) -> tuple[Dictionary, Tensor]:
        """The dictionary for unscaled activations, and the losses of each step."""
        settings = (
            replace(self.settings, alpha_identity=0.0, alpha_variation=0.0) if name == "alpha-0" else self.settings
        )
        trainer = DictionaryTrainer(settings, len(self.mean), self.mean.device, branches=1 if name == "plain" else 2)
        sampler, path = self._sampler(name), self._path(name)
        if path is not None and path.exists():
            trainer.restore(safetensors.torch.load_file(path))
        saved, saved_at = trainer.done, time.monotonic()

        def step(_: int) -> None:
            nonlocal saved, saved_at
            trainer.step(sampler.batch(trainer.done, self.mean, self.scale, views=trainer.contrast > 0))
            bar.set_postfix_str(f"error {trainer.history[trainer.done - 1, 0]:.3f}", refresh=False)
            bar.update(trainer.done - bar.n)
            if path is not None and time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                saved, saved_at = self._save(path, trainer), time.monotonic()

        try:
            with progress_bar(settings.steps, label, "step") as bar:
                if path is None:
                    state = SimpleNamespace(state_dict=trainer.state, load_state_dict=trainer.restore)
                    resumable_loop(step, range(settings.steps), [state])
                for index in range(trainer.done, settings.steps):  # a checkpoint needs no second copy
                    step(index)
        finally:
            if path is not None and trainer.whole and trainer.done > saved:
                self._save(path, trainer)
        return trainer.dictionary.unscaled(self.mean, self.scale), trainer.history

    def _sampler(self, name: str) -> BatchSampler:
        assert self.settings.view is not None
        own = with_shuffled_works(self.renditions, self.settings.seed) if name == "shuffled" else self.renditions
        return BatchSampler(own, self.read, self.settings, self.settings.view)

    def _path(self, name: str) -> Path | None:
        return None if self.folder is None else self.folder / f"{name}.safetensors"

    def _record(self) -> dict[str, str]:
        rows = hashlib.sha256()
        for one in self.renditions:
            rows.update(json.dumps([one.work, one.name, one.windows]).encode())
        settings = {field.name: str(getattr(self.settings, field.name)) for field in fields(DictionarySettings)}
        return {**settings, "rows": rows.hexdigest()}

    def _save(self, path: Path, trainer: DictionaryTrainer) -> int:
        CheckpointFile(path, CHECKPOINT_KIND).write(trainer.state() | {"mean": self.mean}, self._record())
        return trainer.done

    def _compare(self, path: Path) -> None:
        file = CheckpointFile(path, CHECKPOINT_KIND, "no DC-SAE's checkpoint")
        (mean, then), now = file.read("mean"), self._record()
        # A setting that is newer than the checkpoint had, in effect, its default.
        then = {field.name: str(field.default) for field in fields(DictionarySettings)} | then
        if len(mean) != len(self.mean):
            difference = f"it reads vectors of width {len(mean)}, and this site has width {len(self.mean)}"
        elif key := next((key for key in now if then.get(key) != now[key]), None):
            difference = "it had other rows" if key == "rows" else f"its {key} is {then.get(key)}, not {now[key]}"
        elif torch.dist(mean, self.mean.cpu()) > _SAME_MEAN * self.scale:
            difference = "it had other activations, of another model, site or data"
        else:
            return
        raise file.refusal(difference)
