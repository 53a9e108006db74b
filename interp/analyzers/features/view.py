"""Features as shaded text."""

from dataclasses import dataclass
from typing import Any

from interp.analyzers.base.result import Result
from interp.analyzers.features.quality import Reconstruction
from interp.analyzers.fitting.gallery import CorpusExample, FeatureGallery
from interp.report import Block, Fold, Heading, Note, Table, Verdict, join_tokens, number, quoted, with_interval
from interp.report.tokens import ShadedRow, ShadedTokens

_SHOWN = 8
"""Prompts and galleries beyond these are folded away."""


@dataclass(frozen=True)
class PromptFeature:
    """A feature's strongest position in a prompt, and its value at every token."""

    feature: int
    position: int
    activation: float
    values: list[float]


@dataclass(frozen=True)
class CorpusFeatures:
    """The features' examples in as much of a corpus as was read."""

    rows: int
    complete: bool
    window: int
    fit: Reconstruction
    features: list[FeatureGallery]


@dataclass(frozen=True)
class FeaturesFindings:
    sae: dict[str, Any]
    """What the attached SAE records of itself."""
    fit: Reconstruction
    features: list[list[PromptFeature]]
    corpus: CorpusFeatures | None


class FeaturesResult(Result[FeaturesFindings]):
    """`features[prompt]` lists that prompt's features; `corpus["features"]` holds each one's examples."""

    def records(self) -> list[dict[str, Any]]:
        """A row for each feature of each prompt, and for each example."""
        rows = [
            {"source": "prompt", "row": index, "feature": one.feature, "position": one.position}
            | {"token": prompt["tokens"][one.position], "activation": one.activation}
            for index, (prompt, features) in enumerate(zip(self.prompts, self.found.features, strict=True))
            for one in features
        ]
        return rows + [
            {"source": kind, "row": one.row, "feature": gallery.feature, "position": one.position}
            | {"token": one.tokens[one.index], "activation": one.activation}
            for gallery in self._galleries
            for kind, examples in (("top", gallery.top), ("random", gallery.random))
            for one in examples
        ]

    def findings(self) -> list[Block]:
        prompts = [[self._prompt(index)] for index in range(len(self.prompts))]
        galleries = [_gallery(gallery) for gallery in self._galleries]
        shown = folded(prompts, "prompts")
        return [
            self._verdict().showing(*shown),
            self._introduction(),
            self._fit(),
            *shown,
            *folded(galleries, "features"),
        ]

    @property
    def _galleries(self) -> list[FeatureGallery]:
        return self.found.corpus.features if self.found.corpus else []

    def _verdict(self) -> Verdict:
        fit = (self.found.corpus or self.found).fit
        if fit.explained_variance is None:
            return Verdict(None, "There are too few tokens to say how much variance the SAE explains.")
        beaten = {"that of shuffled coordinates": fit.explained_variance.clears(fit.control)}
        beaten["that of the mean alone"] = fit.explained_variance.at_least > 0
        verdict = Verdict.over("the SAE's explained variance", beaten)
        return verdict.comparing(
            "The explained variance", {"the SAE": fit.explained_variance}, {"shuffled coordinates": fit.control}
        )

    def _introduction(self) -> Note:
        sae, corpus = self.found.sae, self.found.corpus
        text = f"A {sae['architecture']} SAE of {sae['d_sae']:,} features on {sae['site']}"
        text += f", {sae['conversion']}" if sae["conversion"] else ""
        text += "." if sae["output_site"] == sae["site"] else f", predicting {sae['output_site']}."
        if corpus:
            part = "all" if corpus.complete else "the first"
            text += f" Examples are from {part} {corpus.rows:,} rows of the corpus, in windows of {corpus.window}."
        return Note(text)

    def _fit(self) -> Table:
        fits = {
            "prompts": self.found.fit if self.prompts else None,
            "corpus": self.found.corpus.fit if self.found.corpus else None,
        }
        rows = [
            {
                "on": name,
                "tokens": f"{fit.tokens:,}",
                "active per token": number(fit.active_per_token, ".1f"),
                "explained variance": with_interval(fit.explained_variance),
                "control": with_interval(fit.control),
            }
            for name, fit in fits.items()
            if fit
        ]
        caption = (
            "The control is the same SAE on activations whose coordinates are shuffled about their mean. Intervals "
            "are 95%, over texts. First tokens are left out."
        )
        return Table.of(rows, caption=caption)

    def _prompt(self, index: int) -> Block:
        tokens, features = self.prompts[index]["tokens"], self.found.features[index]
        if not features:
            return Note(f"No feature is active in prompt {index}: {quoted(join_tokens(tokens))}.")
        rows = [
            ShadedRow(
                tokens,
                one.values,
                f"feature {one.feature:<6} {number(one.activation):>6}",
                one.position if one.activation else None,
            )
            for one in features
        ]
        return ShadedTokens(rows, f"Prompt {index}", limit=max(abs(one.activation) for one in features))


def _gallery(gallery: FeatureGallery) -> list[Block]:
    share = f"active on {gallery.active:,} tokens ({100 * gallery.density:.2g}%)"
    blocks: list[Block] = [Heading(f"Feature {gallery.feature}", share)]
    if not gallery.top:
        return [*blocks, Note("It is never active in this corpus.")]
    control = "Control: a random sample of the tokens where it is active"
    return [*blocks, *example_blocks(gallery.top, gallery.random, control)]


def example_blocks(top: list[CorpusExample], random: list[CorpusExample], control: str) -> list[Block]:
    blocks: list[Block] = []
    for title, examples in (("Strongest", top), (control, random)) if top else ():
        rows = [
            ShadedRow(one.tokens, one.values, f"row {one.row:<6} {number(one.activation):>6}", one.index)
            for one in examples
        ]
        blocks.append(ShadedTokens(rows, title, limit=abs(top[0].activation)))
    return blocks


def folded(groups: list[list[Block]], what: str) -> list[Block]:
    first, rest = ([block for group in part for block in group] for part in (groups[:_SHOWN], groups[_SHOWN:]))
    if not rest:
        return first
    return [
        *first,
        Note(f"{len(groups) - _SHOWN} more {what} are in the page and the JSON."),
        Fold(f"More {what}", rest),
    ]
