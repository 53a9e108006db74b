"""The loops that people write for patching GPT-2: one padded pass for each head, two for path to queries."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

NAME_MOVERS = [(9, 6), (9, 9), (10, 0)]
Hooks = list[tuple[str, int, Callable[[Tensor], Tensor]]]
"""Each is `z` or `q`, a layer, and a function of `[prompt, position, head, d_head]`."""


class Loop(ABC):
    """Subclasses say how a hooked pass is run; the three sweeps are the same for all."""

    def __init__(self, pairs: list[dict], answers: Tensor) -> None:
        self.ids = {
            side: torch.nn.utils.rnn.pad_sequence([torch.tensor(p[f"{side}_ids"]) for p in pairs], True, 50256)
            for side in ("clean", "corrupt")
        }
        self.last = torch.tensor([len(pair["clean_ids"]) - 1 for pair in pairs])
        self.answers = answers
        self.z: dict[tuple[str, int], Tensor] = {}
        for side in self.ids:
            self.run(side, [("z", layer, self._keeper(self.z, (side, layer))) for layer in range(12)])

    @abstractmethod
    def run(self, side: str, hooks: Hooks) -> float:
        """The mean logit difference of one pass."""

    def score(self, logits: Tensor) -> float:
        picked = logits[range(len(logits)), self.last].gather(1, self.answers)
        return float((picked[:, 0] - picked[:, 1]).mean())

    def heads(self, layer: int, head: int) -> float:
        return self.run("corrupt", [("z", layer, self._setter(self.z["clean", layer], head))])

    def to_logits(self, layer: int, head: int, more: Hooks | None = None) -> float:
        frozen: Hooks = [("z", i, lambda _, i=i: self.z["clean", i]) for i in range(12)]
        return self.run("clean", [*frozen, ("z", layer, self._setter(self.z["corrupt", layer], head)), *(more or [])])

    def to_queries(self, layer: int, head: int) -> float:
        queries: dict[int, Tensor] = {}
        self.to_logits(layer, head, [("q", i, self._keeper(queries, i)) for i in (9, 10)])
        return self.run("clean", [("q", i, self._setter(queries[i], h)) for i, h in NAME_MOVERS])

    @staticmethod
    def _keeper(kept: dict, key: object) -> Callable[[Tensor], Tensor]:
        return lambda x: kept.setdefault(key, x.clone())

    @staticmethod
    def _setter(source: Tensor, head: int) -> Callable[[Tensor], Tensor]:
        return lambda x: x.index_copy(2, torch.tensor([head]), source[:, :, head, None])


class PlainHooks(Loop):
    """With `answers_only`, just the two answer logits of the last position are computed."""

    def __init__(self, module: torch.nn.Module, pairs: list[dict], answers: Tensor, answers_only: bool) -> None:
        self.module, self.answers_only = module, answers_only
        super().__init__(pairs, answers)

    def run(self, side: str, hooks: Hooks) -> float:
        def on_z(function: Callable[[Tensor], Tensor]) -> Callable:
            return lambda _, args: (function(args[0].unflatten(-1, (12, 64))).flatten(2),)

        def on_q(function: Callable[[Tensor], Tensor]) -> Callable:
            return lambda _, args, out: torch.cat(
                [function(out[..., :768].unflatten(-1, (12, 64))).flatten(2), out[..., 768:]], -1
            )

        with ExitStack() as stack:
            for kind, layer, function in hooks:
                attention = self.module.transformer.h[layer].attn
                if kind == "z":
                    stack.enter_context(attention.c_proj.register_forward_pre_hook(on_z(function)))
                else:
                    stack.enter_context(attention.c_attn.register_forward_hook(on_q(function)))
            if not self.answers_only:
                return self.score(self.module(self.ids[side], use_cache=False).logits)
            final = self.module.transformer(self.ids[side], use_cache=False).last_hidden_state
        rows = self.module.lm_head.weight[self.answers]
        return float((final[range(len(final)), self.last] * (rows[:, 0] - rows[:, 1])).sum(-1).mean())


class TransformerLens(Loop):
    def __init__(self, bridge: torch.nn.Module, pairs: list[dict], answers: Tensor) -> None:
        self.bridge = bridge
        super().__init__(pairs, answers)

    def run(self, side: str, hooks: Hooks) -> float:
        named = [(f"blocks.{layer}.attn.hook_{kind}", lambda x, hook, f=f: f(x)) for kind, layer, f in hooks]
        return self.score(self.bridge.run_with_hooks(self.ids[side], fwd_hooks=named))
