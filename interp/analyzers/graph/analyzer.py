"""The settings of an attribution graph, and the steps from a prompt to one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from interp.analyzers.acc import ACC, PromptCircuit
from interp.analyzers.base.guards import refuse_edits
from interp.analyzers.base.parallel import ParallelMap
from interp.analyzers.base.predictions import ExplainedPrediction, record_prediction
from interp.analyzers.base.resuming import depends_on
from interp.analyzers.base.settings import checked
from interp.analyzers.fitting.windows import Corpus
from interp.analyzers.graph import influence
from interp.analyzers.graph.attributions import Attributions, attribute, find_sinks, logit_target, require_sum
from interp.analyzers.graph.chat import generate_reply, message_start, without_message
from interp.analyzers.graph.checking import ExactChecks
from interp.analyzers.graph.findings import DirectEdge, GraphFindings, GraphPart, Link, NodeGroup, PromptGraph
from interp.analyzers.graph.grouping import group_nodes, link_groups
from interp.analyzers.graph.nodes import all_nodes, connect, pruned
from interp.analyzers.graph.propagation import Placed
from interp.analyzers.graph.reading import with_examples, with_promoted
from interp.analyzers.graph.result import GraphResult
from interp.analyzers.graph.transcoders import Transcoders, attach_transcoders, with_transcoders
from interp.engine import Answers, FrozenPass, Model, Prompt, Tokenized, capped, freeze, trim_heap
from interp.errors import InterpError
from interp.progress import progress_bar

_NEURONS, _FEATURES = 150, 2000
_LOGITS, _LOGIT_SHARE = 10, 0.95
_EXPLAINED_HEADS, _WINDOW = 6, 64


@checked
@dataclass(frozen=True, kw_only=True)
class AttributionGraph:
    """Attribution graph: which tokens made a prediction, through which neurons or features, and by which heads."""

    transcoders: Any = None
    """A SAELens transcoder for each layer, a folder of them, or a release. By default the nodes are neurons."""
    sae_id: str | None = None
    """Which of a release's, such as "layer_{layer}_width_16k_l0_small"."""
    max_nodes: PositiveInt | Literal["auto"] | None = "auto"
    """How many neurons or features to keep: by default 150 or 2,000. None is all."""
    prune: bool = True
    """Keep the edges that hold 98% of the influence, and the features and errors that hold 80%."""
    verify: NonNegativeInt = 30
    """Zero this many of the top nodes in the model itself, beside random ones and the most active ones."""
    edges: bool = True
    """Without them, only the attributions of tokens and nodes are found, which takes one backward pass."""
    against: Literal["mean", "runner-up"] = "mean"
    """What the answer's logit is measured against where a prompt has no contrast."""
    token: int | str | None = None
    """The token of a chat's reply to explain, by number or text; by default the one that most needs the message."""
    max_new_tokens: PositiveInt = 40
    corpus: Any = None
    """A file, a table or a list of texts in which to find each node's top examples."""
    corpus_tokens: PositiveInt | None = 32768
    seed: NonNegativeInt = 0
    """Of the random nodes and tokens in the checks."""

    name: ClassVar[str] = "graph"
    result_type: ClassVar[type] = GraphResult

    def __post_init__(self) -> None:
        if self.sae_id is not None and self.transcoders is None:
            raise InterpError("graph.sae_id chooses among `transcoders`, and none were given.")

    def run(self, model: Model, prompts: Sequence[Prompt], spread: ParallelMap = map) -> GraphResult:
        refuse_edits(model, self.name)
        tokenized = model.tokenize(prompts)
        cases = [(prompt, model.answers(prompt)) for prompt in tokenized]
        if self.token is not None and any(one.answer or not without_message(model, prompt) for prompt, one in cases):
            raise InterpError("graph.token picks a token of a reply, so it needs a chat (--chat) with no answer.")
        transcoders = {} if self.transcoders is None else attach_transcoders(model, self.transcoders, self.sae_id)
        depends_on([one.describe() for one in transcoders.values()])
        graphs = []
        with progress_bar(len(cases), "graph", "prompt") as bar:
            for graph in spread(partial(self._graph, model, transcoders), cases):
                graphs.append(graph)
                bar.update()
        if self.corpus is not None:
            corpus = Corpus(model, self.corpus, min(_WINDOW, model.vocabulary.context or _WINDOW), self.corpus_tokens)
            graphs = with_examples(model, graphs, corpus, transcoders, self.seed)
        overrides = dict.fromkeys(f"{override}." for one in transcoders.values() for override in one.overrides)
        return GraphResult.of(self, model, tokenized, GraphFindings(graphs), cautions=list(overrides))

    @torch.no_grad()
    def _graph(self, model: Model, transcoders: Transcoders, case: tuple[Tokenized, Answers]) -> PromptGraph:
        (prompt, answers), reply = case, None
        emptied = without_message(model, prompt)
        start = message_start(prompt, emptied)
        if emptied is not None and not answers.answer:
            reply = generate_reply(model, prompt, emptied, self.max_new_tokens, self.token)
            (prompt,) = model.tokenize(Prompt(prompt.ids + reply.token_ids[: reply.explained]))
            answers = Answers([[reply.token_ids[reply.explained]]], [])

        frozen = with_transcoders(freeze(model, model.weights, prompt, neurons=not transcoders), transcoders)
        if not any(block.attention or block.mlp for block in frozen.blocks):
            raise InterpError(
                f"No layer of {model.name} has attention or an MLP that can be made linear, so its graph would be "
                "empty. Use `attribution`, or `activation-patching` with site='attn_out'."
            )
        unembedding, sinks = frozen.unembedding, find_sinks(frozen)
        uncapped = unembedding.read(unembedding.norm.normalise(frozen.last)).cpu()
        logits = capped(uncapped, unembedding.cap)
        answers, prediction = self._prediction(model, prompt, answers, logits)
        readout = answers.readout(len(logits))
        target, logit = logit_target(frozen, unembedding.direction(readout)[None]), float(logits.double() @ readout)

        most = (_FEATURES if transcoders else _NEURONS) if isinstance(self.max_nodes, str) else self.max_nodes
        limit = None if transcoders and self.edges else most
        eligible = torch.tensor([limit is None or position not in sinks for position in range(len(prompt))])
        found = attribute(frozen, target, eligible, limit)
        linear = float(target.vectors[0] @ frozen.last)
        require_sum(found, linear, model.precision)
        rest = self._rest(frozen, found, readout, logit - float(uncapped.double() @ readout))

        root = GraphPart("logit", model.n_layers, len(prompt) - 1, answers.answer_ids[0], logit, logit)
        roots, targets = [replace(root, token=prediction.answer[0], probability=prediction.answer_prob)], target
        if transcoders and not (prediction.answer_given or answers.contrast):
            roots, targets = _likeliest(model, frozen, root, logits)
        candidates = nodes = all_nodes(frozen, found, prompt.ids, roots, "feature" if transcoders else "neuron")
        edges, scores, groups, links, notes = list[DirectEdge](), None, list[NodeGroup](), list[Link](), list[str]()
        if self.edges:
            nodes, adjacency = connect(frozen, nodes, targets, most)
            if transcoders:
                scores = influence.scores(adjacency, nodes.weights, nodes.of_kind("token"), nodes.of_kind("error"))
            nodes, edges = pruned(nodes, adjacency, self.prune, bool(transcoders))
            groups, links = link_groups(frozen, nodes, group_nodes(nodes.parts, sinks, model.n_layers), target)
            nodes, groups = with_promoted(model, frozen, nodes, groups, target)
        checks = ExactChecks(model, prompt.ids, answers, sinks, transcoders, np.random.default_rng(self.seed))
        check = checks.nodes(frozen, nodes.parts, candidates.parts, self.verify)
        del frozen
        trim_heap()
        return PromptGraph(
            token_ids=prompt.ids,
            token_texts=model.vocabulary.tokens(prompt.ids),
            prediction=prediction,
            logit=logit,
            tokens=found.tokens.tolist(),
            rest=sum(rest.values()),
            rest_parts=rest,
            sinks=sinks,
            layers=model.n_layers,
            nodes=nodes.parts,
            edges=edges,
            scores=scores,
            groups=groups,
            links=links,
            attention=self._attention(model, prompt.ids, groups, links, notes),
            check=check,
            token_check=checks.tokens(found.tokens.tolist()) if self.verify else None,
            reply=reply,
            message_start=start,
            notes=notes,
        )

    def _prediction(
        self, model: Model, prompt: Tokenized, answers: Answers, logits: Tensor
    ) -> tuple[Answers, ExplainedPrediction]:
        given = bool(answers.answer)
        if self.against == "runner-up" and not answers.contrast:
            answer = answers.answer or [[int(logits.argmax())]]
            others = logits.index_fill(0, torch.tensor(answer)[:, 0], -torch.inf)
            answers = Answers(answer, [[int(others.argmax())]])
        answers, prediction = record_prediction(model, prompt, answers, logits)
        return answers, replace(prediction, answer_given=given)

    @staticmethod
    def _rest(frozen: FrozenPass, found: Attributions, readout: Tensor, capping: float) -> dict[str, float]:
        rest = found.rest | {"biases": found.rest["biases"] + float(frozen.unembedding.bias(readout))}
        return rest if frozen.unembedding.cap is None else rest | {"soft_cap": capping}

    def _attention(
        self, model: Model, ids: list[int], groups: list[NodeGroup], links: list[Link], notes: list[str]
    ) -> PromptCircuit | None:
        """ACC++, one step deep, from the main head of each main link."""
        firings = dict.fromkeys(
            f"{hop.layer}.{hop.head}@{groups[link.downstream].position}->{hop.source}"
            for link in links
            for hop in link.hops[:1]
            if hop.layer
        )
        if not firings:
            return None
        try:
            acc = ACC(head=tuple(firings)[:_EXPLAINED_HEADS], depth=1, seed=self.seed)
            return acc.circuits(model, model.tokenize(Prompt(ids)))[0]
        except InterpError as refusal:
            notes.append(f"Why its heads attend where they do is not shown. {refusal}")
            return None


def _likeliest(model: Model, frozen: FrozenPass, root: GraphPart, logits: Tensor) -> tuple[list[GraphPart], Placed]:
    """The logits that a graph over features explains, each less the mean logit."""
    probabilities, ids = logits.softmax(-1).topk(min(_LOGITS, len(logits)))
    ids = ids[: int(torch.searchsorted(probabilities.cumsum(0), _LOGIT_SHARE)) + 1]
    mean = frozen.unembedding.direction(torch.full_like(logits, 1 / len(logits)))
    values, texts = (logits[ids] - logits.mean()).tolist(), model.vocabulary.tokens(ids.tolist(), alone=True)
    parts = [
        replace(root, index=token, activation=value, attribution=value, token=text, probability=probability)
        for token, value, text, probability in zip(ids.tolist(), values, texts, probabilities.tolist(), strict=False)
    ]
    return parts, logit_target(frozen, frozen.unembedding.folded(ids).weight.T - mean)
