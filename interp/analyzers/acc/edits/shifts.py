"""Signals as edits of the engine: a table of vectors to add at each site."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakSet

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.analyzers.acc.recomputed_signals import Signal
from interp.engine import Edit, Feed, Model, Site, capped
from interp.errors import InterpError

Scope = Literal["local", "global"]
Term = tuple[Signal, float]
"""A signal, and the multiple of it to add."""


@dataclass(frozen=True, eq=False, repr=False)
class CheckTokens(Edit):
    """Changes nothing, and refuses a call that does not begin with the tokens that were traced."""

    ids: list[int]
    checked: WeakSet[Any] = field(default_factory=WeakSet)

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        if feed.prompts is not None:
            for prompt in (feed.prompts[row] for row in feed.rows.tolist()):
                if prompt.ids[: len(self.ids)] != self.ids:
                    raise _refusal(f"This signal was traced on other tokens than those of the prompt {prompt}.")
            return value
        traced = feed.real & (feed.positions < len(self.ids))
        unseen = feed.batch not in self.checked and (feed.key_positions >= 0).sum() > feed.real.sum()
        if unseen or (feed.token_ids is None and traced.any()):
            raise _refusal(
                "This signal is right only for the tokens that it was traced on, and those of this call cannot be "
                "seen: it is fed embeddings, or a cache that was filled outside the `with` block."
            )
        expected = torch.tensor(self.ids)[feed.positions[traced]]
        if feed.token_ids is not None and (feed.token_ids.cpu()[traced] != expected).any():
            raise _refusal("This signal was traced on other tokens than those of this call.")
        self.checked.add(feed.batch)
        return value

    def describe(self) -> dict[str, Any]:
        return {"type": "SignalEdit", "site": self.site, "vectors": None}


def _refusal(cause: str) -> InterpError:
    return InterpError(f"{cause} To add the same vectors at the same positions anyway, give check_prompt=False.")


@dataclass(frozen=True, eq=False, repr=False)
class AddSignal(Edit):
    """Adds a table of vectors at one site, a row of it for each variant."""

    table: Float[Tensor, "variant position width"]
    """One variant for every prompt of the call, or one for all."""
    check_prompt: bool

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        return value + self._lookup(feed, feed.positions).to(value)

    def describe(self) -> dict[str, Any]:
        return {"type": "SignalEdit", "site": self.site, "vectors": self.table, "check_prompt": self.check_prompt}

    def _lookup(self, feed: Feed, positions: Int[Tensor, "batch column"]) -> Float[Tensor, "batch column width"]:
        inside = (positions >= 0) & (positions < self.table.shape[1])
        return self.table[feed.rows[:, None] % len(self.table), positions * inside] * inside[..., None]


@dataclass(frozen=True, eq=False, repr=False)
class NoteQueries(Edit):
    """Records a layer's queries for `ShiftOwnKeys`, and changes nothing."""

    noted: list[Tensor] = field(default_factory=list)

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        self.noted[:] = [value]
        return value

    def describe(self) -> dict[str, Any]:
        return {"type": "SignalEdit", "site": self.site, "vectors": None}


@dataclass(frozen=True, eq=False, repr=False)
class ShiftOwnKeys(AddSignal):
    """Shifts a shared key for one head alone, by changing that head's scores."""

    queries: NoteQueries
    scale: float
    cap: float | None
    model: Model

    def change(self, value: Tensor, site: Site, feed: Feed, chosen: Tensor) -> Tensor:
        self._refuse_later_queries(site)
        queries = self.queries.noted.pop().to(value)
        shift = queries @ self._lookup(feed, feed.key_positions).to(value).mT * self.scale
        if self.cap is None:
            return value + shift
        most = 1 - torch.finfo(value.dtype).eps
        return capped((value / self.cap).clamp(-most, most).atanh() * self.cap + shift, self.cap)

    def _refuse_later_queries(self, site: Site) -> None:
        active = self.model.edits
        for edit in active[active.index(self.queries) + 1 :]:
            sites = () if isinstance(edit, NoteQueries) else self.model.resolve(edit.site)
            if any((s.kind, s.layer) == ("rot_q", site.layer) and s.head in (None, site.head) for s in sites):
                raise InterpError(
                    f"A key's signal of head {site.layer}.{site.head} would meet the query as it is before {edit!r}. "
                    "Give that edit first, or name both edges in one SignalEdit."
                )


def shifts(model: Model, variants: Sequence[Sequence[Term]], scope: Scope, ids: Sequence[int] | None) -> list[Edit]:
    """The edits that add each variant's terms to one prompt of a call; or with one variant, to all of them."""
    signals = [signal for terms in variants for signal, _ in terms]
    length = max(len(signal.scales) for signal in signals)
    tables: dict[str, Tensor] = {}
    positions: defaultdict[str, set[int]] = defaultdict(set)
    qk_circuits = {}
    for row, terms in enumerate(variants):
        for signal, multiple in terms:
            site, vectors = _placed(model, signal, scope)
            table = tables.setdefault(site, torch.zeros(len(variants), length, vectors.shape[1], dtype=torch.float64))
            table[row, : len(vectors)] += multiple * vectors.cpu()
            positions[site].update([signal.position] if signal.side == "dest" else range(len(vectors)))
            qk_circuits[site] = signal.qk_circuit
    checks = ids is not None
    edits: list[Any] = [] if ids is None else [CheckTokens("resid_pre.0", list(ids[:length]))]
    for site in sorted(tables, key=lambda site: site.startswith("scores")):  # queries are changed before they are noted
        table = tables[site].to(torch.promote_types(model.dtype, torch.float32))
        if site.startswith("scores"):
            qk_circuit, queries = qk_circuits[site], NoteQueries(site.replace("scores", "rot_q"))
            edits += [
                queries,
                ShiftOwnKeys(site, table, checks, queries, qk_circuit.scale, qk_circuit.softmax.cap, model),
            ]
        else:
            edits.append(AddSignal(site, table, checks, at=sorted(positions[site])))
    return edits


def is_global(signal: Signal, scope: Scope) -> bool:
    """A head's own bias is not in the stream, so it is changed in the head under either scope."""
    return scope == "global" and signal.upstream.kind != "qk_offset"


def _placed(model: Model, signal: Signal, scope: Scope) -> tuple[str, Float[Tensor, "position width"]]:
    qk_circuit, writer = signal.qk_circuit, signal.upstream
    if is_global(signal, scope):
        kind = {"embed": "resid_pre", "mlp": "mlp_out"}.get(writer.kind, "attn_out")
        return f"{kind}.{writer.layer}", signal.written()
    kind = "rot_q" if signal.side == "dest" else "rot_k" if model.n_kv_heads == model.n_heads else "scores"
    return f"{kind}.{qk_circuit.layer}.{qk_circuit.head}", signal.attended()
