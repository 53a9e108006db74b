"""Each signal's description with its score, its tokens, and its examples."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from interp.analyzers.acc.autointerp.explainers import marked
from interp.analyzers.acc.autointerp.pairs import TokenPair
from interp.analyzers.acc.circuit import SIDE_NAMES
from interp.analyzers.acc.traced import Details, TracedCircuit
from interp.analyzers.acc.view import CircuitsResult
from interp.report import Block, Fold, Note, ShadedRow, ShadedTokens, Table, Verdict, number, quoted

_LISTED, _EXAMPLES, _TOKENS, _CONTEXT = 40, 8, 5, 4


class SignalsResult(CircuitsResult):
    """Each of `signals` has its `vocabulary`; and with a corpus, `shown`, `held_out`, `description` and `score`."""

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                **{key: signal.get(key) for key in ("prompt", "edge", "description")},
                **{
                    key: (signal.get("score") or {}).get(key)
                    for key in ("accuracy", "precision", "recall", "p", "significant")
                },
                "control_accuracy": (signal.get("control") or {}).get("accuracy"),
                "tokens": signal["vocabulary"]["signal"]["tokens"],
            }
            for signal in self["signals"]
        ]

    def findings(self) -> list[Block]:
        if not self["signals"]:
            notes = dict.fromkeys(note for circuit in self["circuits"] for note in circuit["notes"])
            return [
                Note(" ".join(["No edge leads into a head, so there is no signal to study.", *notes]), caution=True)
            ]
        signals = self["signals"][:_LISTED]
        circuits = {prompt: self.circuit(prompt) for prompt in {signal["prompt"] for signal in signals}}
        names = [self._name(signal, circuits[signal["prompt"]]) for signal in signals]
        if self["corpus"] is None:
            hint = Note("Give a `corpus` for each signal's top pairs of tokens, and a description.")
            return [self._projection_verdict(), self._vocabulary(signals, names), hint, *self._explorer()]
        folds = [Fold(" ".join(name), _examples(signal)) for signal, name in zip(signals, names, strict=True)]
        tables = [self._descriptions(signals, names), self._vocabulary(signals, names)]
        return [Verdict(self._described_well(), self._summary()), *tables, *self._explorer(), *folds]

    def _projection_verdict(self) -> Verdict:
        higher, count = sum(not _doubt(signal, "signal") for signal in self["signals"]), len(self["signals"])
        reason = f"The top token of {higher} of {count} signals stands out more than those of random signals do."
        return Verdict(2 * higher > count, reason)

    def _described_well(self) -> bool | None:
        """Whether some description is significant, and they do better than other heads' do."""
        scores, controls = ([one[key] for one in self["signals"] if one[key]] for key in ("score", "control"))
        if not scores:
            return None
        bar = fmean(control["accuracy"] for control in controls) if controls else 0.5
        return any(score["significant"] for score in scores) and fmean(score["accuracy"] for score in scores) > bar

    def _name(self, signal: dict[str, Any], circuit: TracedCircuit) -> list[str]:
        edge = circuit.edges[signal["edge"]]
        prompt = f"prompt {signal['prompt']}, " if len(self.prompts) > 1 else ""
        return [
            f"{prompt}edge {signal['edge']}: {circuit.node_name(edge['upstream'])}",
            f"into {SIDE_NAMES[edge['side']]} of {circuit.node_name(edge['downstream'])}",
        ]

    def _summary(self) -> str:
        signals, corpus = self["signals"], self["corpus"]
        text = (
            f"{len(signals)} signals were sought in {'' if corpus['complete'] else 'the first '}{corpus['tokens']:,} "
            f"tokens, and {sum(signal['description'] is not None for signal in signals)} got a description."
        )
        for key, subject in (("score", "On unseen examples these"), ("control", "Those of other heads' signals")):
            if scores := [signal[key] for signal in signals if signal[key]]:
                text += (
                    f" {subject} have a mean accuracy of {fmean(score['accuracy'] for score in scores):.2f}, and "
                    f"{sum(score['significant'] for score in scores)} are significant."
                )
        return text + (f" The first {_LISTED} are listed." if len(signals) > _LISTED else "")

    def _descriptions(self, signals: list[dict[str, Any]], names: list[list[str]]) -> Table:
        rows = [
            [
                name,
                signal["description"] or "(none)",
                *(number((signal[key] or {}).get("accuracy")) for key in ("score", "control")),
                "-" if signal["score"] is None else "yes" if signal["score"]["significant"] else "no",
            ]
            for signal, name in zip(signals, names, strict=True)
        ]
        count = len(signals[0]["held_out"]["top"])
        caption = (
            f"Accuracy: on {count} top and {count} random pairs from the half of the corpus that the description did "
            "not come from; chance is 0.5. Control: that of another head's description, on the same pairs. "
            "Significant: by Fisher's exact test, at a false discovery rate of 5%."
        )
        return Table(["edge", "description", "accuracy", "control", "significant"], rows, "Descriptions", caption)

    def _vocabulary(self, signals: list[dict[str, Any]], names: list[list[str]]) -> Table:
        rows = [
            [
                name,
                [f"{role}: {_listed(signal, role)}{_doubt(signal, role)}" for role in ("signal", "partner")],
                [number(signal["vocabulary"][role]["deviations"][0], ".1f") for role in ("signal", "partner")],
                number(signal["vocabulary"]["control"], ".1f"),
            ]
            for signal, name in zip(signals, names, strict=True)
        ]
        caption = (
            "The partner is what the signal matches on the other side. Top: how many standard deviations the first "
            "token stands above the vocabulary. Where random signals reach as many, the tokens may mean nothing."
        )
        return Table(["edge", "tokens raised", "top", "random"], rows, "Through the unembedding", caption)

    def _details(self, prompt: int) -> Details:
        return {signal["edge"]: _facts(signal) for signal in self["signals"] if signal["prompt"] == prompt}


def _facts(signal: dict[str, Any]) -> list[tuple[str, str]]:
    facts = []
    if signal.get("description"):
        score, control = (number((signal[key] or {}).get("accuracy")) for key in ("score", "control"))
        facts.append(("fires when", f"{signal['description']} (accuracy {score}, control {control})"))
    facts += [("pair", _brief(TokenPair(**example))) for example in signal.get("shown", {}).get("top", [])[:2]]
    top, random = signal["vocabulary"]["signal"]["deviations"][0], signal["vocabulary"]["control"]
    return [
        *facts,
        ("raises", f"{_listed(signal, 'signal')} ({number(top, '.1f')} sd, random {number(random, '.1f')})"),
    ]


def _listed(signal: dict[str, Any], role: str) -> str:
    return " ".join(map(quoted, signal["vocabulary"][role]["tokens"][:_TOKENS]))


def _doubt(signal: dict[str, Any], role: str) -> str:
    vocabulary = signal["vocabulary"]
    return " (no higher than random)" if vocabulary[role]["deviations"][0] <= vocabulary["control"] else ""


def _brief(example: TokenPair) -> str:
    """With the tokens far from both ends left out."""
    near = [any(0 <= end - i < _CONTEXT for end in (example.src, example.dest)) for i in range(len(example.tokens))]
    tokens = [token if near[i] else " …" * near[i + 1] for i, token in enumerate(example.tokens)]
    return marked(replace(example, tokens=tokens))


def _examples(signal: dict[str, Any]) -> list[Block]:
    def rows(examples: list[dict[str, Any]]) -> list[ShadedRow]:
        return [
            ShadedRow(
                e["tokens"],
                [0.5 if i == e["dest"] else None for i in range(len(e["tokens"]))],
                number(e["score"]),
                e["src"],
            )
            for e in examples
        ]

    caption = "Each line gives the pair's score. The destination is shaded, and the source underlined."
    shown, held_out = signal["shown"], signal["held_out"]
    return [
        ShadedTokens(rows(shown["top"][:_EXAMPLES]), "Top pairs that were described", caption, limit=1),
        ShadedTokens(rows(held_out["top"][:_EXAMPLES]), "Top pairs of the other half", limit=1),
        ShadedTokens(rows(held_out["random"][: _EXAMPLES // 2]), "Random pairs", limit=1),
    ]
