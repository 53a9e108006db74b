"""The two-block transformer of the recall study, and its training."""

from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.analyzers.fitting.training import GradientDescent
from interp.analyzers.recall.collisions import FactTable
from interp.progress import progress_bar

MODULES = ("A1", "M1", "A2", "M2")
_WINDOW = 250
"""The steps over which accuracy is averaged. Every batch is drawn afresh, so it needs no held-out pass."""


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int, last_only: bool) -> None:
        super().__init__()
        self.input, self.norm = nn.Identity(), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.heads, self.last_only = heads, last_only

    def forward(self, stream: Tensor) -> Tensor:
        x = self.norm(self.input(stream))
        q, k, v = (
            rearrange(projected, "fact position (head d) -> fact head position d", head=self.heads)
            for projected in (self.query(x[:, -1:] if self.last_only else x), self.key(x), self.value(x))
        )
        z = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
        return self.out(rearrange(z, "fact head position d -> fact position (head d)"))


class _MLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.input, self.norm = nn.Identity(), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, stream: Tensor) -> Tensor:
        return self.down(self.up(self.norm(self.input(stream))).relu())


class TwoBlocks(nn.Module):
    """Pre-norm blocks with unmasked attention, learned positions and no final norm.

    Its sites are module paths: `A1` is that module's output, `A1.input` what it alone reads, `after.A1` the
    residual after it, and `readout` the logits. Nothing reads the second block's other positions, so it
    computes only the last.
    """

    def __init__(self, table: FactTable, *, width: int = 128, heads: int = 4, hidden: int = 512, seed: int = 0) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.tokens, self.positions = nn.Embedding(table.vocab_size, width), nn.Embedding(table.length, width)
            self.A1, self.M1 = _Attention(width, heads, last_only=False), _MLP(width, hidden)
            self.A2, self.M2 = _Attention(width, heads, last_only=True), _MLP(width, hidden)
            self.readout = nn.Linear(width, table.answers)
        self.after = nn.ModuleDict({name: nn.Identity() for name in MODULES})

    def fits(self, table: FactTable) -> bool:
        sizes = (self.tokens.num_embeddings, self.positions.num_embeddings, self.readout.out_features)
        return sizes == (table.vocab_size, table.length, table.answers)

    def forward(self, tokens: Int[Tensor, "fact position"]) -> Float[Tensor, "fact answer"]:
        stream = self.tokens(tokens) + self.positions.weight
        for name in MODULES:
            written = self.get_submodule(name)(stream)
            stream = self.after[name](stream[:, -written.shape[1] :] + written)
        return self.readout(stream[:, -1])


@dataclass(frozen=True)
class TrainingReport:
    """How many steps training took, and the accuracies that it reached."""

    steps: int
    """How many were taken."""
    accuracies: list[float]
    """On the batches of each 250 steps in turn."""


def train(
    network: TwoBlocks,
    table: FactTable,
    steps: int = 8000,
    *,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    stop_at: float | None = None,
    bfloat16: bool = False,
    seed: int = 0,
) -> TrainingReport:
    """AdamW on facts drawn uniformly, until `steps` or an accuracy of `stop_at`. The weights stay float32."""
    descent = GradientDescent(torch.optim.AdamW(network.parameters(), lr=learning_rate, weight_decay=0.01, fused=True))
    random, device = torch.Generator().manual_seed(seed), network.readout.weight.device
    accuracies: list[float] = []
    taken = 0
    with torch.enable_grad(), progress_bar(steps, f"training on {table.pattern}", "step") as bar:
        while taken < steps and not (accuracies and stop_at is not None and accuracies[-1] >= stop_at):
            correct = []
            for _ in range(min(_WINDOW, steps - taken)):
                facts = torch.randint(len(table), (batch_size,), generator=random)
                answers = table.answer(facts).to(device)
                with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
                    logits = network(table.inputs(facts, random).to(device)).float()
                descent.step(nn.functional.cross_entropy(logits, answers))
                correct.append(logits.argmax(-1) == answers)
                bar.update()
            taken += len(correct)
            accuracies.append(float(torch.cat(correct).float().mean()))
    network.zero_grad()
    return TrainingReport(taken, accuracies)
