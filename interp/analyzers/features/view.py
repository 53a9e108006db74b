"""Features as shaded text."""

from typing import Any

from interp.analyzers.base.result import Result
from interp.report import Block, Fold, Heading, Note, Table, Verdict, join_tokens, number, quoted, with_interval
from interp.report.tokens import ShadedRow, ShadedTokens
from interp.stats import clears, end_of

_SHOWN = 8
"""Prompts and galleries beyond these are folded away."""


class FeaturesResult(Result):
    """`features[prompt]` lists that prompt's features; `corpus["features"]` holds each one's examples."""

    def records(self) -> list[dict[str, Any]]:
        """A row for each feature of each prompt, and for each example."""
        rows = [
            {"source": "prompt", "row": index, "feature": one["feature"], "position": one["position"]}
            | {"token": prompt["tokens"][one["position"]], "activation": one["activation"]}
            for index, (prompt, features) in enumerate(zip(self.prompts, self["features"], strict=True))
            for one in features
        ]
        return rows + [
            {"source": kind, "row": one["row"], "feature": gallery["feature"], "position": one["position"]}
            | {"token": one["tokens"][one["index"]], "activation": one["activation"]}
            for gallery in self._galleries
            for kind in ("top", "random")
            for one in gallery[kind]
        ]

    def findings(self) -> list[Block]:
        prompts = [[self._prompt(index)] for index in range(len(self.prompts))]
        galleries = [_gallery(gallery) for gallery in self._galleries]
        return [
            *self._verdict(),
            self._introduction(),
            self._fit(),
            *_folded(prompts, "prompts"),
            *_folded(galleries, "features"),
        ]

    @property
    def _galleries(self) -> list[dict[str, Any]]:
        return self["corpus"]["features"] if self["corpus"] else []

    def _verdict(self) -> list[Block]:
        fit = (self["corpus"] or self.data)["fit"]
        if fit["explained_variance"] is None:
            return []
        beaten = {"that of shuffled coordinates": clears(fit["explained_variance"], fit["control"])}
        beaten["that of the mean alone"] = end_of(fit["explained_variance"], "low") > 0
        return [Verdict.over("the SAE's explained variance", beaten)]

    def _introduction(self) -> Note:
        sae, corpus = self["sae"], self["corpus"]
        text = f"A {sae['architecture']} SAE of {sae['d_sae']:,} features on {sae['site']}"
        text += f", {sae['conversion']}" if sae["conversion"] else ""
        text += "." if sae["output_site"] == sae["site"] else f", predicting {sae['output_site']}."
        if corpus:
            part = "all" if corpus["complete"] else "the first"
            text += (
                f" Examples are from {part} {corpus['rows']:,} rows of the corpus, in windows of {corpus['window']}."
            )
        return Note(text)

    def _fit(self) -> Table:
        fits = {"prompts": self["fit"] if self.prompts else None, "corpus": self["corpus"] and self["corpus"]["fit"]}
        rows = [
            [
                name,
                f"{fit['tokens']:,}",
                number(fit["active_per_token"], ".1f"),
                with_interval(fit["explained_variance"]),
                with_interval(fit["control"]),
            ]
            for name, fit in fits.items()
            if fit
        ]
        caption = (
            "The control is the same SAE on activations whose coordinates are shuffled about their mean. Intervals "
            "are 95%, over texts. First tokens are left out."
        )
        return Table(["on", "tokens", "active per token", "explained variance", "control"], rows, caption=caption)

    def _prompt(self, index: int) -> Block:
        tokens, features = self.prompts[index]["tokens"], self["features"][index]
        if not features:
            return Note(f"No feature is active in prompt {index}: {quoted(join_tokens(tokens))}.")
        rows = [
            ShadedRow(
                tokens,
                one["values"],
                f"feature {one['feature']:<6} {number(one['activation']):>6}",
                one["position"] if one["activation"] else None,
            )
            for one in features
        ]
        return ShadedTokens(rows, f"Prompt {index}", limit=max(abs(one["activation"]) for one in features))


def _gallery(gallery: dict[str, Any]) -> list[Block]:
    share = f"active on {gallery['active']:,} tokens ({100 * gallery['density']:.2g}%)"
    blocks: list[Block] = [Heading(f"Feature {gallery['feature']}", share)]
    if not gallery["top"]:
        return [*blocks, Note("It is never active in this corpus.")]
    titles = {"top": "Strongest", "random": "Control: a random sample of the tokens where it is active"}
    for kind, title in titles.items():
        rows = [
            ShadedRow(one["tokens"], one["values"], f"row {one['row']:<6} {number(one['activation']):>6}", one["index"])
            for one in gallery[kind]
        ]
        blocks.append(ShadedTokens(rows, title, limit=abs(gallery["top"][0]["activation"])))
    return blocks


def _folded(groups: list[list[Block]], what: str) -> list[Block]:
    first, rest = ([block for group in part for block in group] for part in (groups[:_SHOWN], groups[_SHOWN:]))
    if not rest:
        return first
    return [
        *first,
        Note(f"{len(groups) - _SHOWN} more {what} are in the page and the JSON."),
        Fold(f"More {what}", rest),
    ]
