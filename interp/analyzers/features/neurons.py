"""What some neurons fire on, in prompts and in a corpus, and which tokens they promote."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from interp.analyzers.base.result import Result
from interp.analyzers.base.resuming import resumable_call
from interp.analyzers.base.settings import Names, checked
from interp.analyzers.features.view import example_blocks, folded
from interp.analyzers.fitting.gallery import CorpusExample, FeatureGallery, Gallery
from interp.analyzers.fitting.windows import Corpus
from interp.engine import Model, Prompt, Site, Tokenized, upcast
from interp.errors import InterpError
from interp.progress import progress_bar
from interp.report import Block, Heading, Note, ShadedRow, ShadedTokens, Verdict, quoted

_WINDOW, _TOKENS, _SHOWN_PROMPTS = 128, 6, 8


@dataclass(frozen=True)
class Neuron:
    site: str
    activations: list[list[float]]
    """`[prompt][position]`."""
    promotes: list[str]
    """When it is positive: the tokens whose logits it raises most, directly."""
    suppresses: list[str]
    top: list[CorpusExample]
    random: list[CorpusExample]


@dataclass(frozen=True)
class NeuronsFindings:
    neurons: list[Neuron]
    corpus_tokens: int | None


class NeuronsResult(Result[NeuronsFindings]):
    """`neurons[i]` has a neuron's activations, the tokens that it promotes, and its examples."""

    def records(self) -> list[dict[str, Any]]:
        """A row for each token of each prompt, and for each example."""
        rows = []
        for one in self.found.neurons:
            for row, values in enumerate(one.activations):
                rows += [(one.site, "prompt", row, at, self.tokens(row)[at], own) for at, own in enumerate(values)]
            for source, examples in (("top", one.top), ("random", one.random)):
                rows += [(one.site, source, e.row, e.position, e.tokens[e.index], e.activation) for e in examples]
        return [
            dict(zip(("site", "source", "row", "position", "token", "activation"), row, strict=True)) for row in rows
        ]

    def findings(self) -> list[Block]:
        count = self.found.corpus_tokens
        text = (
            "Give a `corpus` for each one's top examples." if count is None else f"Examples are from {count:,} tokens."
        )
        note = Note(f"{text} A first token is an attention sink, and is neither ranked nor shaded.")
        each = folded([*map(self._neuron, self.found.neurons)], "neurons")
        return [self._verdict().showing(*each), note, *each]

    def _verdict(self) -> Verdict:
        first = self.found.neurons[0]
        peaks = [
            (value, self.tokens(row)[at])
            for row, own in enumerate(first.activations)
            for at, value in enumerate(own)
            if at
        ]
        peaks += [(one.activation, one.tokens[one.index]) for one in first.top]
        if not peaks:
            return Verdict(None, f"{first.site} promotes {' '.join(map(quoted, first.promotes[:3]))}.")
        value, token = max(peaks, key=lambda peak: abs(peak[0]))
        usual = (
            f", against {fmean(one.activation for one in first.random):.2f} on random tokens" if first.random else ""
        )
        return Verdict(None, f"{first.site} is most active on {quoted(token)}, at {value:.2f}{usual}.")

    def _neuron(self, neuron: Neuron) -> list[Block]:
        promotes, suppresses = (" ".join(map(quoted, own)) for own in (neuron.promotes, neuron.suppresses))
        rows = [
            ShadedRow(
                self.tokens(row), [None, *values[1:]], f"prompt {row:<3} {max(values[1:] or values, key=abs):>6.2f}"
            )
            for row, values in enumerate(neuron.activations[:_SHOWN_PROMPTS])
        ]
        return [
            Heading(neuron.site),
            Note(f"When positive, it promotes {promotes} and suppresses {suppresses}."),
            *([ShadedTokens(rows)] if rows else []),
            *example_blocks(neuron.top, neuron.random, "Control: random tokens"),
        ]


@checked
@dataclass(frozen=True, kw_only=True)
class Neurons:
    """What neurons fire on and which tokens they promote, with their top-activating examples in a corpus."""

    neurons: Names = "mlp_post.*"
    """Such as `mlp_post.9.100`. Of a whole layer, those that the prompts activate most."""
    top: PositiveInt = 5
    """How many to choose from whole layers."""
    corpus: Any = None
    """A file, a table or a list of texts in which to find examples."""
    examples: PositiveInt = 5
    """How many of the corpus for each neuron."""
    corpus_tokens: PositiveInt | None = None
    """Stop reading the corpus after this many tokens."""
    seed: NonNegativeInt = 0

    name: ClassVar[str] = "neurons"
    result_type: ClassVar[type] = NeuronsResult

    def run(self, model: Model, prompts: Sequence[Prompt]) -> NeuronsResult:
        tokenized, named = model.tokenize(prompts) if prompts else [], model.resolve(self.neurons)
        for site in (site for site in named if site.kind != "mlp_post"):
            raise InterpError(f"'{site}' is not a neuron. Neuron 100 of layer 9 is 'mlp_post.9.100'.")
        sites = [site for site in named if site.head is not None]
        sites += self._strongest(model, tokenized, [site for site in named if site.head is None])
        sites, unembedding = list(dict.fromkeys(sites)), model.weights.unembedding()
        values = _activations(model, tokenized, sites) if prompts else torch.zeros(0, 0, len(sites))
        galleries, count = self._search(model, sites)
        found = []
        for index, (site, gallery) in enumerate(zip(sites, galleries, strict=True)):
            mlp = model.weights.mlp(site.layer or 0)
            row = upcast(mlp.own_output().weight[site.head or 0].detach()) * mlp.multiplier
            logits = unembedding.promoted((row if mlp.post_norm is None else row * mlp.post_norm.gain)[None])[0].cpu()
            ends = ((sign * logits).topk(min(_TOKENS, len(logits))).indices.tolist() for sign in (1, -1))
            promotes, suppresses = (model.vocabulary.tokens(ids, alone=True) for ids in ends)
            own = [values[row, : len(prompt), index].tolist() for row, prompt in enumerate(tokenized)]
            found.append(Neuron(str(site), own, promotes, suppresses, gallery.top, gallery.random))
        return NeuronsResult.of(self, model, tokenized, NeuronsFindings(found, count))

    def _strongest(self, model: Model, prompts: list[Tokenized], layers: list[Site]) -> list[Site]:
        if not layers:
            return []
        if not (prompts := [prompt for prompt in prompts if len(prompt) > 1]):
            raise InterpError("To choose among a layer's neurons, give a prompt of several tokens; or name them.")
        peaks = torch.tensor(0.0)
        for prompt in prompts:
            own = torch.cat([value[0, 1:].abs().amax(0) for value in model.capture(prompt, layers).values()])
            peaks = peaks.maximum(own.cpu().float())
        every = [(site, number) for site in layers for number in range(model.head_count(site))]
        chosen = (every[index] for index in peaks.topk(min(self.top, len(peaks))).indices.tolist())
        return [Site(site.kind, site.layer, number) for site, number in chosen]

    def _search(self, model: Model, sites: list[Site]) -> tuple[list[FeatureGallery], int | None]:
        gallery = Gallery(range(len(sites)), self.examples, self.seed)
        if self.corpus is None:
            return gallery.summary(1, model.vocabulary.tokens), None
        corpus = Corpus(model, self.corpus, min(_WINDOW, model.vocabulary.context or _WINDOW), self.corpus_tokens)
        with progress_bar(self.corpus_tokens, "examples", "token") as bar:
            for windows in corpus.batches():
                values = resumable_call(_activations, model, [Prompt(window.ids) for window in windows], sites)
                gallery.add(windows, values.index_fill(1, torch.tensor(0), 0))
                bar.update(corpus.tokens - bar.n)
        if not corpus.tokens:
            raise InterpError("The corpus has no text.")
        return gallery.summary(corpus.tokens, model.vocabulary.tokens), corpus.tokens


def _activations(model: Model, prompts: Any, sites: list[Site]) -> Float[Tensor, "prompt position neuron"]:
    acts = model.capture(prompts, sites)
    return torch.stack([acts[site] for site in sites], dim=-1).cpu().float()
