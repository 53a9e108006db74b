"""One graph on one screen: the check, the prediction, the prompt shaded by attribution, and the main paths."""

from statistics import mean

from interp.analyzers.base.predictions import describe_prediction, name_options
from interp.analyzers.graph.findings import UNITS, AblationOutcome, Link, NodeCheck, PromptGraph, ranked_nodes
from interp.analyzers.graph.picture import Picture
from interp.report import (
    Block,
    Fold,
    Note,
    ShadedRow,
    ShadedTokens,
    Table,
    Verdict,
    join_tokens,
    number,
    percent,
    quoted,
)

_TOKENS, _PATHS, _NODES = 5, 3, 30
_FOLDED_FROM = 8
"""How many tokens before the user's message make a long system prompt."""
_PARTS = {
    "biases": "biases",
    "positions": "position embeddings",
    "errors": "outputs that it cannot see into",
    "soft_cap": "the cap on logits",
}


def beats_controls(graph: PromptGraph) -> bool | None:
    """Whether the top nodes take away more than random ones, and more than the most active ones."""
    if (check := graph.check) is None:
        return None
    return _beats_random(graph, check) and _change(graph, check.top) < _change(graph, check.most_active)


def _beats_random(graph: PromptGraph, check: NodeCheck) -> bool:
    """By twice the largest change in any draw."""
    return -_change(graph, check.top) > 2 * max(abs(_change(graph, one)) for one in check.random)


def _change(graph: PromptGraph, outcome: AblationOutcome) -> float:
    if graph.prediction.contrast:
        return outcome.logit - graph.logit
    return outcome.probability - (graph.prediction.answer_prob or 0.0)


class GraphView:
    """The blocks of one graph."""

    def __init__(self, graph: PromptGraph) -> None:
        self.graph, self.picture = graph, Picture(graph)

    def verdict(self) -> Verdict:
        if (check := self.graph.check) is None:
            return Verdict(None, "No node was zeroed in the model: `verify` is 0, or none raises the logit.")
        return Verdict(beats_controls(self.graph), self._zeroing(check))

    def summary(self) -> list[Block]:
        """What comes before the picture."""
        prediction = self.graph.prediction
        notes = (Note(caution, caution=True) for caution in prediction.cautions)
        return [*self._reply(), Note(describe_prediction(prediction)), *notes, self._prompt()]

    def details(self) -> list[Block]:
        graph = self.graph
        blocks = [*self._paths(), *self._deletion(), *map(Note, graph.notes)]
        if graph.scores is not None:
            blocks.append(
                Note(
                    f"Replacement score {number(graph.scores.replacement)}: that share of the influence comes from "
                    f"tokens, and not from errors. Completeness {number(graph.scores.completeness)}."
                )
            )
        return [*blocks, *self._folded_prompt(), *self._nodes()]

    def _measure(self, outcomes: list[AblationOutcome]) -> str:
        if self.graph.prediction.contrast:
            return number(mean(one.logit for one in outcomes), "+.2f")
        return percent(mean(one.probability for one in outcomes))

    def _takes(self, outcome: AblationOutcome) -> str:
        before = self._measure([AblationOutcome(self.graph.prediction.answer_prob or 0.0, self.graph.logit)])
        what = "the logit difference" if self.graph.prediction.contrast else self.picture.output
        return f"takes {what} from {before} to {self._measure([outcome])}"

    def _zeroing(self, check: NodeCheck) -> str:
        kind = self.graph.nodes[check.nodes[0]].kind
        random, active = self._measure(check.random), self._measure([check.most_active])
        if _beats_random(self.graph, check) and not beats_controls(self.graph):
            controls = f"that beats as many random ones ({random}), but not the most active ones ({active})."
        else:
            controls = f"as many random ones leave {random}, and the most active ones {active}."
        counted = f"{len(check.nodes)} {kind if kind in UNITS else 'layer output'}{'s' * (len(check.nodes) > 1)}"
        return f"Zeroing the top {counted} {self._takes(check.top)}; {controls}"

    def _reply(self) -> list[Block]:
        if (reply := self.graph.reply) is None:
            return []
        caption = (
            f"Explaining token {reply.explained}, {quoted(reply.tokens[reply.explained])}. For another, "
            "set `token` to its number or text (--set token=WORD)."
        )
        return [
            ShadedTokens(
                [ShadedRow(reply.tokens, reply.dependence, "reply", reply.explained)],
                caption=caption,
                legend="Blue tokens depend most on your message.",
            )
        ]

    @property
    def _start(self) -> int:
        return self.graph.message_start if self.graph.message_start >= _FOLDED_FROM else 0

    def _shaded(self, positions: range, label: str) -> ShadedRow:
        graph = self.graph
        values = [None if at in graph.sinks else graph.tokens[at] for at in positions]
        return ShadedRow([graph.token_texts[at] for at in positions], values, label)

    def _prompt(self) -> ShadedTokens:
        graph, tokens = self.graph, self.graph.tokens
        causes = sorted((at for at in range(len(tokens)) if at not in graph.sinks), key=lambda at: -abs(tokens[at]))
        against = name_options(graph.prediction.contrast) if graph.prediction.contrast else "the mean logit"
        parts = {self.picture.token(at): tokens[at] for at in causes[:_TOKENS]}
        if others := causes[_TOKENS:]:
            parts[f"{len(others)} other token{'s' * (len(others) > 1)}"] = sum(tokens[at] for at in others)
        parts |= {_PARTS[name]: value for name, value in graph.rest_parts.items() if value}
        listed = ", ".join(f"{name} {number(value, '+.1f')}" for name, value in parts.items())
        caption = f"{self.picture.output} is {number(graph.logit, '+.1f')} against {against}: {listed}."
        if graph.sinks:
            sinks = ", ".join(map(self.picture.token, graph.sinks))
            total = number(sum(tokens[at] for at in graph.sinks), "+.1f")
            caption += f" Apart: {total} from the attention sink, {sinks}, which acts as a bias."
        if self._start:
            folded = number(sum(tokens[at] for at in causes if at < self._start), "+.1f")
            caption += f" The {self._start} tokens before your message are folded away, and give {folded}."
        if not graph.prediction.contrast and len(graph.prediction.top_tokens) > 1:
            caption += " To ask why not the runner-up, set against=runner-up."
        row = self._shaded(range(self._start, len(tokens)), "prompt")
        return ShadedTokens(
            [row], "Which tokens mattered", caption, legend="Blue raises the answer, red lowers it.", named=0
        )

    def _folded_prompt(self) -> list[Block]:
        if not self._start:
            return []
        return [Fold("The whole prompt", [ShadedTokens([self._shaded(range(len(self.graph.tokens)), "")])])]

    def _paths(self) -> list[Block]:
        rows = [
            [number(min(link.weight for link in path), "+.1f"), self._path(path)] for path in self.picture.paths(_PATHS)
        ]
        explained = (
            (hop, reasons)
            for link in self.graph.links
            for hop in link.hops[:1]
            if (reasons := self.picture.reasons(hop, self.graph.groups[link.downstream].position))
        )
        caption = ""
        for hop, reasons in list(explained)[:1]:
            sides = " Its ".join(f"{side} reads {causes}." for side, causes in reasons)
            attends = f"attends to {self.picture.token(hop.source)} with {number(hop.attention)}"
            caption = f"Why head {hop.layer}.{hop.head} {attends}, by ACC++: its {sides}"
        return [Table(["weakest link", "main paths"], rows, caption=caption)] if rows else []

    def _path(self, path: list[Link]) -> str:
        groups, steps = self.graph.groups, []
        for link in path:
            steps += [self.picture.group_name(groups[link.upstream])]
            steps += [f"head {hop.layer}.{hop.head}" for hop in link.hops[:1]]
        return " → ".join([*steps, self.picture.output])

    def _deletion(self) -> list[Block]:
        if (check := self.graph.token_check) is None:
            return []
        top, *others = check.outcomes
        return [
            Note(
                f"Deleting the top token, {self.picture.token(check.positions[0])}, {self._takes(top)}. "
                f"Deleting a random other leaves {self._measure(others)} on average."
            )
        ]

    def _nodes(self) -> list[Block]:
        nodes = [
            (index, self.graph.nodes[index]) for index in ranked_nodes(self.graph.nodes, self.graph.sinks)[:_NODES]
        ]
        rows = [
            {
                "node": index,
                "name": self.picture.node_name(node),
                "at": self.picture.token(node.position),
                "activation": None if node.activation is None else number(node.activation),
                "attribution": number(node.attribution, "+.2f"),
                "promotes": node.promotes and ", ".join(map(quoted, node.promotes)),
                "top examples": node.examples and [join_tokens(one.tokens[: one.index + 1]) for one in node.examples],
            }
            for index, node in nodes
        ]
        return [Fold(f"The top {len(rows)} nodes", [Table.of(rows)])] if rows else []
