"""A steer exported by interp, in plain torch. `python steer.py` checks it against the test vectors.

    with attached(model, "export/"):
        model.generate(**inputs)

`steer.json` names the formula, its settings and the module whose output it changes. To port it, copy that one formula:
`h` is `[batch, token, d]` in float32, and `positions` counts each row's real tokens from 0.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor


def gss(h: Tensor, positions: Tensor, strength: float, w: dict[str, Any], state: dict[str, Any]) -> Tensor:
    a = h @ w["probes"]
    fired = (a.abs() > w["thresholds"]) & (positions > 0)[..., None]
    if w.get("run", 1) > 1:  # the first probe must have fired at the last `run` positions, in earlier passes too
        before = state.get("fired", fired.new_zeros(len(h), w["run"] - 1))
        history = torch.cat([before, fired[..., 0]], dim=1)
        state["fired"] = history[:, 1 - w["run"] :]
        fired = fired & history.unfold(1, w["run"], 1).all(-1, keepdim=True)
    return h + strength * (a * fired) @ w["steers"].T


def dial(h: Tensor, positions: Tensor, strength: float, w: dict[str, Any], state: dict[str, Any]) -> Tensor:
    throttle = w["scale"] * torch.tensor(strength / w["temperature"]).tanh()
    return h + throttle * w["gate"].sigmoid() * (_normalised(h) @ w["directions"] @ w["directions"].T).tanh()


def film(h: Tensor, positions: Tensor, strength: float, w: dict[str, Any], state: dict[str, Any]) -> Tensor:
    return h + strength * (w["gain"] * _normalised(h) + w["shift"])


def add(h: Tensor, positions: Tensor, strength: float, w: dict[str, Any], state: dict[str, Any]) -> Tensor:
    first = state.setdefault("last", positions.amax(1, keepdim=True)) if w["onward"] else 0
    return h + strength * (positions >= first)[..., None] * w["vector"]


def shift(h: Tensor, positions: Tensor, strength: float, w: dict[str, Any], state: dict[str, Any]) -> Tensor:
    return h + strength * _onward(positions, state) * w["vector"]


def flatten(h: Tensor, positions: Tensor, strength: float, w: dict[str, Any], state: dict[str, Any]) -> Tensor:
    u = w["vector"] / w["vector"].norm()
    return h - strength * _onward(positions, state) * ((h - w["mean"]) @ u)[..., None] * u


def cap(h: Tensor, positions: Tensor, strength: float, w: dict[str, Any], state: dict[str, Any]) -> Tensor:
    u = w["vector"] / w["vector"].norm()
    return h - strength * _onward(positions, state) * ((h - w["mean"]) @ u).relu()[..., None] * u


def _normalised(h: Tensor) -> Tensor:
    return h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def _onward(positions: Tensor, state: dict[str, Any]) -> Tensor:
    """From the last token of the prompt, which is the first pass, and never at position 0."""
    return (positions >= state.setdefault("last", positions.amax(1, keepdim=True).clamp(min=1)))[..., None]


FORMULAS = {formula.__name__: formula for formula in (gss, dial, film, add, shift, flatten, cap)}


def load(folder: str | Path, strength: float | None = None) -> tuple[dict[str, Any], Callable[..., Tensor]]:
    """The description, and `steer(hidden, positions, state)`. Give each batch of sequences an empty dict as state."""
    described = json.loads(Path(folder, "steer.json").read_text(encoding="utf-8"))
    weights = load_file(Path(folder, "weights.safetensors"))
    level = described["strength"] if strength is None else strength

    def steer(hidden: Tensor, positions: Tensor, state: dict[str, Any]) -> Tensor:
        weights.update({name: tensor.to(hidden.device, torch.float32) for name, tensor in weights.items()})
        formula, w = FORMULAS[described["formula"]], described["settings"] | weights
        return formula(hidden.float(), positions.to(hidden.device), level, w, state).to(hidden.dtype)

    return described, steer


@contextmanager
def attached(model: torch.nn.Module, folder: str | Path, strength: float | None = None) -> Iterator[None]:
    """Steers a Hugging Face model's `forward`, and its `generate` with a cache. It does not check the model."""
    described, steer = load(folder, strength)
    current: dict[str, Any] = {}

    def refuse_beams(*_: Any) -> None:
        raise ValueError("This gate counts a run of tokens in each row, and beam search reorders the rows.")

    def begin(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        onward = described["formula"] in ("shift", "flatten", "cap") or described["settings"].get("onward")
        if kwargs.get("use_cache") is False and onward:
            raise ValueError("Without a cache this hook cannot tell where the prompt ends.")
        cache, mask, positions = (kwargs.get(name) for name in ("past_key_values", "attention_mask", "position_ids"))
        if cache is not None and described["settings"].get("run", 1) > 1:
            cache.reorder_cache = refuse_beams
        cached = 0 if cache is None else int(cache.get_seq_length())
        if positions is None and mask is not None:
            positions = ((mask.cumsum(1) - 1) * mask)[:, cached:]
        current.update(positions=positions, cached=cached, state=current.get("state", {}) if cached else {})

    def change(_: torch.nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        hidden, positions = output[0] if isinstance(output, tuple) else output, current["positions"]
        positions = current["cached"] + torch.arange(hidden.shape[1]) if positions is None else positions
        steered = steer(hidden, positions.expand(hidden.shape[:2]), current["state"])
        return (steered, *output[1:]) if isinstance(output, tuple) else steered

    with (
        model.register_forward_pre_hook(begin, with_kwargs=True),
        model.get_submodule(described["module"]).register_forward_hook(change),
    ):
        yield


def check(folder: str | Path) -> None:
    """Raises unless the formula gives what interp gave."""
    vectors = load_file(Path(folder, "test-vectors.safetensors"))
    found = load(folder)[1](vectors["hidden"], vectors["positions"], {})
    torch.testing.assert_close(found, vectors["expected"], rtol=1e-4, atol=1e-3)


if __name__ == "__main__":
    check(Path(__file__).parent)
    print("The formula matches the test vectors.")
