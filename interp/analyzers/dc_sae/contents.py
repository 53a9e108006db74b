"""What an artifact holds beside its figures: weights, examples, spreads and performers' means."""

from typing import Any

from torch import Tensor

from interp.analyzers.dc_sae.capturing import Source
from interp.analyzers.dc_sae.catalogue import Catalogue
from interp.analyzers.dc_sae.corpus import StoredWindows
from interp.analyzers.dc_sae.dictionary import Dictionary
from interp.analyzers.dc_sae.encodings import RenditionCodes
from interp.analyzers.dc_sae.examples import FeatureExamples
from interp.analyzers.dc_sae.gallery import Galleries, example_clips, example_tokens, stored_vocabulary
from interp.analyzers.dc_sae.spread import performer_offsets, spread_tensors
from interp.engine import Model
from interp.store import to_plain


class Contents:
    """Collects the tensors and data that a DC-SAE artifact saves."""

    def __init__(self, corpus: StoredWindows, catalogue: Catalogue, settings: Any) -> None:
        self._corpus, self._catalogue, self._text = corpus, catalogue, corpus.store.modality == "text"
        self.examples = FeatureExamples(2 * settings.latents, settings.examples, self._text, settings.seed)
        self.tensors: dict[str, Tensor] = {}
        self.cautions: list[str] = []
        listed = zip(catalogue.renditions, catalogue.performers, catalogue.held_out, strict=True)
        self.data: dict[str, Any] = {
            "site": corpus.site,
            "shape": corpus.store.manifest.sites[corpus.site].shape,
            "skip": corpus.skip,
            "latents": settings.latents,
            "k": settings.k,
            "bos": corpus.store.model.get("bos"),
            "context": corpus.store.manifest.settings["max_tokens"],
            "renditions": [
                {"work": one.work, "rendition": one.name, "performer": performer, "held_out": held}
                for one, performer, held in listed
            ],
        }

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
            self.data["clips"] = to_plain(example_clips(self._corpus, tensors["example_places"]))
        galleries = Galleries(tensors, self.data)
        shown = galleries.showcase()
        if source is not None and not self._text:
            fileless = {row for row in galleries.rows(shown) if self.data["clips"][str(row)][0] is None}
            galleries = Galleries(tensors, self.data, source.sounds(fileless))
        self.data["galleries"] = [galleries.of(feature) for feature in shown]

    def _spell(self, model: Model | None) -> None:
        tokens = self.tensors["example_tokens"] = example_tokens(self._corpus, self.tensors["example_places"])
        vocabulary = stored_vocabulary(self._corpus) if model is None else model.vocabulary
        if vocabulary is None:
            self.data["tokens"] = {}
            self.cautions.append(
                "The store's tokenizer was not found, so galleries show ids. Give the model to see text."
            )
            return
        ids = tokens.unique().tolist()
        self.data["tokens"] = dict(zip(map(str, ids), vocabulary.tokens(ids, alone=True), strict=True))
        if (bos := getattr(vocabulary.tokenizer, "bos_token_id", None)) is not None:
            self.data["bos"] = self._corpus.store.token_ids(0)[0] == bos
