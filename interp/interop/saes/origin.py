"""Whether a model is the one that an SAE was trained on, and reads text as it did then."""

from pathlib import Path
from typing import Any

from interp.engine import Model

_LOADED_CHECKPOINT = ("checkpoint_index", "checkpoint_value", "revision")


def made_by(loader: str, metadata: Any, release: Any) -> Any:
    """The SAE's release, if SAELens converts that with this loader. A loaded SAE is known by its Neuronpedia id."""
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    if release is not None:
        return release if release.conversion_func == loader else None
    releases = get_pretrained_saes_directory().values() if metadata.neuronpedia_id else ()
    found = (one for one in releases if one.conversion_func == loader)
    return next((one for one in found if metadata.neuronpedia_id in one.neuronpedia_id.values()), None)


def trained_on(metadata: Any, release: Any) -> str | None:
    """The model's name. One loader gives its base model's; elsewhere it is the table of releases that can be wrong."""
    distilled = made_by("llama_scope_r1_distill", metadata, release)
    return metadata.model_name if distilled is None else distilled.model


def other_model(model: Model, name: str | None, metadata: Any) -> str | None:
    """How the model differs from the one of that name. An SAE holds nothing more about it."""
    if not name:
        return None
    (their_owner, theirs), (our_owner, ours) = _owner_and_name(name), _owner_and_name(model.name)
    if theirs != ours or (their_owner and our_owner and their_owner != our_owner):
        return f"This SAE was trained on {name!r}, but the model is {model.name!r}"
    loading = metadata.model_from_pretrained_kwargs or {}
    for key in _LOADED_CHECKPOINT:
        if loading.get(key) not in (None, "main", *filter(None, [model.revision])):
            return f"This SAE was trained on the checkpoint {key}={loading[key]!r}, which this model may not be"
    return None


def other_bos(model: Model, metadata: Any) -> str | None:
    """How the model's treatment of BOS differs from the SAE's training."""
    if metadata.prepend_bos is None or getattr(model.tokenizer, "bos_token_id", None) is None:
        return None
    if bool(model.vocabulary.lead) == bool(metadata.prepend_bos):
        return None
    if metadata.prepend_bos:
        return "This SAE was trained with a BOS before the text, but the model adds none"
    return "This SAE was trained without a BOS before the text, but the model adds one"


def _owner_and_name(name: str) -> tuple[str, str]:
    """From a Hub name, a TransformerLens alias or a folder, which has no owner."""
    from transformer_lens.tools.model_registry.registry_io import resolve_model_alias

    if name.count("/") > 1 or name.startswith((".", "~", "/")) or Path(name).is_dir():
        parts = Path(name).parts
        if len(parts) < 3 or parts[-2] != "snapshots":
            return "", _owner_and_name(last)[1] if (last := Path(name).name) != name else name.lower()
        name = parts[-3].removeprefix("models--").replace("--", "/")  # the Hub's own cache
    owner, _, short = (resolve_model_alias(name) or name).lower().rpartition("/")
    return owner or ("openai-community" if short.startswith("gpt2") else ""), short
