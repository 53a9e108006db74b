"""A fitted DC-SAE: it traces, opens features, gives steering vectors, and is a SAELens SAE."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
from pydantic import PositiveInt

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.dc_sae.dictionary import Dictionary
from interp.analyzers.dc_sae.directions import STRENGTH, TOP, Directions
from interp.analyzers.dc_sae.findings import BranchGallery, DCSAEFindings
from interp.analyzers.dc_sae.gallery import Galleries, without_excerpts
from interp.analyzers.dc_sae.settings import BRANCHES
from interp.analyzers.dc_sae.tracing import ActiveFeatureFindings, DCSAEResult, active_features
from interp.analyzers.dc_sae.view import report
from interp.engine import Add, Model, Prompt
from interp.errors import InterpError
from interp.report import Block
from interp.store import to_plain

_MOST_GALLERIES = 12


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FittedDCSAE(Artifact[DCSAEFindings]):
    """Shows the identity and variation features that a prompt activates."""

    top: PositiveInt = 3
    """How many of each branch to show for a prompt."""
    features: int | list[int] | None = None
    """The features to show, instead of the strongest."""

    texts: ClassVar[tuple[str, ...]] = ("tokens", "example_tokens")
    export_names: ClassVar[tuple[str, ...]] = tuple(
        folder + name
        for folder in ("", *(f"{branch}/" for branch in BRANCHES))
        for name in ("cfg.json", "sae_weights.safetensors")
    )

    @property
    def dictionary(self) -> Dictionary:
        return Dictionary.from_tensors(self.tensors, self.found.k)

    def without_texts(self) -> Self:
        bare = super().without_texts()
        return replace(bare, data=bare.data | {"galleries": list(map(without_excerpts, self.data["galleries"]))})

    def findings(self) -> list[Block]:
        galleries = [self._gallery(one.feature) for one in self.found.galleries]
        return report(replace(self.found, galleries=galleries), self.tensors["history"])

    def run(self, model: Model, prompts: Sequence[Prompt]) -> DCSAEResult:
        self.check(model)
        given, site = None if self.features is None else self._checked(self.features), self.found.site
        if not prompts and given is None:
            raise InterpError("A DC-SAE traces prompts, or else shows the `features` that you name.")
        found = []
        for prompt in prompts:
            x = model.capture([prompt], site, to="cpu")[site][0].flatten(1).float()
            found.append(active_features(self.dictionary, x, self.found.skip, self.top, given))
        strongest = list(dict.fromkeys(one.feature for features, _ in found for one in features))
        spell = model.vocabulary.tokens if model.tokenizer is not None else None
        findings = ActiveFeatureFindings(
            features=[features for features, _ in found],
            error=[error for _, error in found],
            held_out_fvu=self.found.metrics.fvu.value if self.found.metrics.fvu else None,
            chosen="strongest" if given is None else "given",
            galleries=[self._gallery(feature, spell) for feature in given or strongest[:_MOST_GALLERIES]],
        )
        return DCSAEResult.of(self, model, prompts, findings)

    def feature(self, features: int | Sequence[int]) -> DCSAEResult:
        """`artifact.feature(700)` is that feature's gallery by itself; `.save("700.html")` keeps it. Needs no model."""
        listed = self._checked(features)
        data = to_plain(
            ActiveFeatureFindings(features=[], error=[], chosen="given", galleries=list(map(self._gallery, listed)))
        )
        return DCSAEResult(self.analyzer, {"features": listed}, self.model, versions=self.versions, data=data)

    def steer(
        self, toward: Any, away_from: Any = None, *, top: int = TOP, strength: float = STRENGTH, **where: Any
    ) -> Add:
        """`with model.edit(artifact.steer("YLT")):` moves toward a performer, from another or from all the others.

        It adds the decoder rows of the `top` variation features that differ most, with a length of `strength` times
        the activations' mean distance from their mean. `at` and `tokens` are those of any edit.
        """
        directions = Directions(self.tensors, self.found, toward, away_from, top)
        return Add(self.found.site, directions.of_features().view(*self.found.shape), strength, **where)

    def to_sae_lens(self, branch: str | None = None) -> Any:
        """The whole as a SAELens `SAE`, or the branch `identity` or `variation` as a stock TopK one."""
        from interp.interop.saes.dual import build_sae

        if branch not in (None, *BRANCHES):
            raise InterpError(f"A DC-SAE has the branches {' and '.join(BRANCHES)}, not {branch!r}.")
        return build_sae(
            self.tensors,
            self.found.k,
            self.found.site,
            None if branch is None else BRANCHES.index(branch),
            model_name=self.model["name"],
            prepend_bos=self.found.bos,
            context_size=self.found.context,
            seqpos_slice=[self.found.skip or None, None],
            trained_by=f"interp {self.versions['interp']}, {self.analyzer}",
        )

    def exports(self) -> dict[str, bytes]:
        from interp.interop.saes.dual import sae_files

        return {
            name if branch is None else f"{branch}/{name}": content
            for branch in (None, *BRANCHES)
            for name, content in sae_files(self.to_sae_lens(branch)).items()
        }

    def _gallery(self, feature: int, spell: Any = None) -> BranchGallery:
        # The report's own galleries hold their sounds, which may be in no file.
        kept = [one for one in self.found.galleries if one.feature == feature and spell is None]
        return kept[0] if kept and kept[0].has_excerpts else Galleries(self.tensors, self.found).of(feature, spell)

    def _checked(self, features: Any) -> list[int]:
        given = features.tolist() if isinstance(features, torch.Tensor) else features
        listed, width = list(given) if isinstance(given, list | tuple | range) else [given], 2 * self.found.latents
        for feature in listed or [listed]:
            if not isinstance(feature, Integral) or isinstance(feature, bool) or not 0 <= int(feature) < width:
                raise InterpError(f"This DC-SAE has the features 0 to {width - 1}, not {feature!r:.60}.")
        return [int(feature) for feature in listed]
