"""What an artifact holds beside its figures: weights, examples, spreads and performers' means."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from interp.analyzers.dc_sae.capturing import Source
from interp.analyzers.dc_sae.catalogue import Catalogue
from interp.analyzers.dc_sae.corpus import StoredWindows
from interp.analyzers.dc_sae.dictionary import Dictionary
from interp.analyzers.dc_sae.encodings import RenditionCodes
from interp.analyzers.dc_sae.evaluation import DCSAEMetrics
from interp.analyzers.dc_sae.examples import FeatureExamples
from interp.analyzers.dc_sae.findings import BranchGallery, DCSAEFindings, EvaluatedRendition, ExampleSources
from interp.analyzers.dc_sae.gallery import Galleries, example_clips, example_tokens, stored_vocabulary
from interp.analyzers.dc_sae.spread import performer_offsets, spread_tensors
from interp.engine import Model


class Contents:
    """Collects the tensors and data that a DC-SAE artifact saves."""

    def __init__(self, corpus: StoredWindows, catalogue: Catalogue, settings: Any) -> None:
        self._corpus, self._catalogue, self._text = corpus, catalogue, corpus.store.modality == "text"
        self.examples = FeatureExamples(2 * settings.latents, settings.examples, self._text, settings.seed)
        self.tensors: dict[str, Tensor] = {}
        self.cautions: list[str] = []
        listed = zip(catalogue.renditions, catalogue.performers, catalogue.held_out, strict=True)
        self._sources = ExampleSources(
            renditions=[
                EvaluatedRendition(work=one.work, rendition=one.name, performer=performer, held_out=held)
                for one, performer, held in listed
            ]
        )
        self._galleries: list[BranchGallery] = []
        self._settings, self._bos = settings, corpus.store.model.get("bos")

    def fill(
        self,
        dictionary: Dictionary,
        history: Tensor,
        reading: RenditionCodes,
        model: Model | None,
        source: Source | None,
    ) -> None:
        """Once `examples` has seen every window."""
        catalogue, tensors = self._catalogue, self.tensors
        tensors |= dictionary.to_tensors() | self.examples.tensors()
        tensors |= {"history": history, "density": reading.density.float()}
        tensors |= spread_tensors("work", [one.work for one in catalogue.renditions], reading.codes)
        tensors |= spread_tensors("performer", catalogue.performers, reading.codes)
        tensors["performer_codes"] = performer_offsets(catalogue, reading.codes.chunk(2, 1)[1])
        tensors["performer_activations"] = performer_offsets(catalogue, reading.activations)
        if self._text:
            self._spell(model)
        else:
            self._sources = replace(self._sources, clips=example_clips(self._corpus, tensors["example_places"]))
        galleries = Galleries(tensors, self._sources)
        shown = galleries.showcase()
        if source is not None and (clips := self._sources.clips):
            fileless = {row for row in galleries.rows(shown) if clips[str(row)][0] is None}
            galleries = replace(galleries, sounds=source.sounds(fileless))
        self._galleries = [galleries.of(feature) for feature in shown]

    def findings(self, metrics: DCSAEMetrics, view: str, scale: float) -> DCSAEFindings:
        corpus, manifest = self._corpus, self._corpus.store.manifest
        return DCSAEFindings(
            **vars(self._sources),
            metrics=metrics,
            site=corpus.site,
            shape=manifest.sites[corpus.site].shape,
            skip=corpus.skip,
            latents=self._settings.latents,
            k=self._settings.k,
            bos=self._bos,
            context=manifest.settings["max_tokens"],
            view=view,
            scale=scale,
            galleries=self._galleries,
        )

    def _spell(self, model: Model | None) -> None:
        tokens = self.tensors["example_tokens"] = example_tokens(self._corpus, self.tensors["example_places"])
        vocabulary = stored_vocabulary(self._corpus) if model is None else model.vocabulary
        if vocabulary is None:
            self._sources = replace(self._sources, tokens={})
            self.cautions.append(
                "The store's tokenizer was not found, so galleries show ids. Give the model to see text."
            )
            return
        ids = tokens.unique().tolist()
        self._sources = replace(
            self._sources, tokens=dict(zip(map(str, ids), vocabulary.tokens(ids, alone=True), strict=True))
        )
        if (bos := getattr(vocabulary.tokenizer, "bos_token_id", None)) is not None:
            self._bos = self._corpus.store.token_ids(0)[0] == bos
