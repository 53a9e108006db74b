"""Which of an SAE's features a prompt activates, and what else activates them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from interp.analyzers.base.resuming import depends_on, resumable_call
from interp.analyzers.base.settings import checked
from interp.analyzers.features.quality import Quality, Reconstruction
from interp.analyzers.features.view import CorpusFeatures, FeaturesFindings, FeaturesResult, PromptFeature
from interp.analyzers.fitting.gallery import Gallery
from interp.analyzers.fitting.windows import Corpus
from interp.engine import Model, Prompt, Tokenized, checked_at, locate
from interp.errors import InterpError
from interp.interop.saes import AttachedSAE, FeatureActivations, given_sae
from interp.progress import progress_bar

_USUAL_CONTEXT = 128
_MOST_FOLLOWED = 32
_POOR_FIT = 0.5


@checked
@dataclass(frozen=True, kw_only=True)
class SAEFeatures:
    """An SAE's active features, with their top-activating examples in a corpus."""

    sae: Any
    """A folder, an SAELens release, an `SAE`, or what `attach_sae` returned."""
    sae_id: str | None = None
    at: int | str | list[int | str] | None = None
    """Where in each prompt to look for its strongest features; by default everywhere but the first token."""
    top: PositiveInt = 5
    """How many features to show for each prompt."""
    features: int | list[int] | None = None
    """The features to show, instead of the strongest."""
    corpus: Any = None
    """A file, a table or a list of texts in which to find examples."""
    examples: PositiveInt = 5
    """How many of the corpus for each feature."""
    corpus_tokens: PositiveInt | None = None
    """Stop reading the corpus after this many tokens."""
    seed: NonNegativeInt = 0
    site: str | None = None
    """Where the SAE reads, if its metadata do not say."""
    centre: bool | None = None
    """Whether it was trained on TransformerLens's processed weights, if its file does not say."""
    check_model: bool = True
    check_site: bool = True
    """Refuse another site than the one in its metadata."""

    name: ClassVar[str] = "sae-features"
    result_type: ClassVar[type] = FeaturesResult

    def run(self, model: Model, prompts: Sequence[Prompt]) -> FeaturesResult:
        if not prompts and (self.features is None or self.corpus is None):
            raise InterpError("sae-features needs prompts, or else `features` and a `corpus`.")
        tokenized = model.tokenize(prompts) if prompts else []
        sae = self._attached(model)
        depends_on(sae.describe())
        given = None if self.features is None else sae.checked_features(self.features)
        quality, shown = Quality(sae, self.seed), []
        with progress_bar(len(tokenized), "features", "prompt") as bar:
            for index, prompt in enumerate(tokenized):
                found = resumable_call(_captured, sae, prompt, None)
                quality.add(found, _counted(sae, found), [index])
                shown.append(self._strongest(sae, prompt, found.values[0], given))
                bar.update()
        fit = quality.summary()
        corpus = None if self.corpus is None else self._search(model, sae, given or _followed(shown))
        cautions = [f"{override}." for override in sae.overrides] + _doubts(fit if corpus is None else corpus.fit)
        result = FeaturesResult.of(
            self, model, tokenized, FeaturesFindings(sae.describe(), fit, shown, corpus), cautions=cautions
        )
        result.cautions.extend(sae.cautions)  # they were given as warnings when it was attached
        return result

    def _attached(self, model: Model) -> AttachedSAE:
        options = {key: getattr(self, key) for key in ("sae_id", "site", "centre", "check_model", "check_site")}
        return given_sae(model, self.sae, **options)

    def _strongest(
        self, sae: AttachedSAE, prompt: Tokenized, values: Tensor, given: list[int] | None
    ) -> list[PromptFeature]:
        if (at := checked_at(self.at)) is not None:
            positions = locate(at, len(prompt), prompt.spans, f"the prompt {prompt}")
        else:
            positions = list(range(min(_first_counted(sae), len(prompt) - 1), len(prompt)))
        peaks, where = values[positions].abs().max(0)
        ranked = peaks.argsort(descending=True, stable=True)[: min(self.top, int(peaks.count_nonzero()))]
        strongest = [(feature, positions[where[feature]]) for feature in given or ranked.tolist()]
        return [PromptFeature(one, at, float(values[at, one]), values[:, one].tolist()) for one, at in strongest]

    def _search(self, model: Model, sae: AttachedSAE, features: list[int]) -> CorpusFeatures:
        if not features:
            raise InterpError("No feature is active in these prompts, so name the `features` to find in the corpus.")
        width = sae.sae.cfg.metadata.context_size or _USUAL_CONTEXT
        width = min(width, model.vocabulary.context or width)
        corpus = Corpus(model, self.corpus, width, self.corpus_tokens)
        quality, gallery = Quality(sae, self.seed), Gallery(features, self.examples, self.seed)
        with progress_bar(self.corpus_tokens, "examples", "token") as bar:
            for windows in corpus.batches():
                found = resumable_call(_captured, sae, [Prompt(window.ids) for window in windows], features)
                counted = _counted(sae, found)
                quality.add(found, counted, [window.row for window in windows])
                gallery.add(windows, (found.values * counted[..., None]).cpu())
                bar.update(corpus.tokens - bar.n)
        if not quality.tokens:
            raise InterpError("The corpus has no text beyond each row's first token.")
        galleries = gallery.summary(quality.tokens, model.vocabulary.tokens)
        return CorpusFeatures(corpus.rows, corpus.complete, width, quality.summary(), galleries)


def _captured(sae: AttachedSAE, prompts: Any, features: list[int] | None) -> FeatureActivations:
    """Without the capture underneath, which is not needed and could not be saved."""
    return replace(sae.capture(prompts, features=features), activations=None)  # type: ignore[arg-type]


def _first_counted(sae: AttachedSAE) -> int:
    """The first token's activation is many times longer than the rest, and would decide every figure."""
    return max(sae.untrained_positions, 1)


def _counted(sae: AttachedSAE, found: FeatureActivations) -> Tensor:
    counted = found.mask.clone()
    counted[:, : _first_counted(sae)] = False
    return counted


def _followed(shown: list[list[PromptFeature]]) -> list[int]:
    """Every prompt's strongest feature, then every prompt's second, and so on."""
    ranked = sorted((rank, index, one.feature) for index, row in enumerate(shown) for rank, one in enumerate(row))
    return list(dict.fromkeys(feature for *_, feature in ranked))[: max(_MOST_FOLLOWED, *map(len, shown))]


def _doubts(fit: Reconstruction) -> list[str]:
    explained = fit.explained_variance
    if explained is None or explained.value >= _POOR_FIT:
        return []
    return [
        f"The SAE's explained variance here is only {explained.value:.2f}, so its features leave out most of the "
        "activation. Check its site, centring and BOS, and whether the text is like that which it was trained on."
    ]
