"""`interp.load`: makes a `Model` from a Hub name, a folder or a module."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from interp.engine.architecture.family import Family
from interp.engine.architecture.wrappers import core_of, users_module
from interp.engine.inference.lookup import family as named_family
from interp.engine.loading.checkpoints import HUB_ARGUMENTS, Home, from_pretrained
from interp.engine.model import Model
from interp.engine.runtime.float32 import Compute
from interp.engine.runtime.passes import find_device
from interp.errors import InterpError, first_line

_DTYPES = {
    "float32": torch.float32,
    "float64": torch.float64,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
_OPEN = "What interp has saved is read by `interp.open`."


def load(
    source: Any,
    *,
    tokenizer: Any = None,
    processor: Any = None,
    family: str | Family | None = None,
    dtype: str | torch.dtype | None = None,
    compute: Compute | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    bos: bool | None = None,
    trust_remote_code: bool = False,
    **loader_arguments: Any,
) -> Model:
    """`interp.load("gpt2")` wraps a model from the Hugging Face Hub, a folder, or an `nn.Module` of your own.

    TransformerLens bridges, nnsight models and PEFT models are taken as they are, and keep working.

    By name it goes on CUDA if there is one (in the checkpoint's dtype), and else on the CPU in float32.
    A module is taken as it is. `bos=None` does what the tokenizer does, `True` puts exactly one BOS in front
    of text, and `False` adds none. Further arguments, such as `device_map`, go to `from_pretrained`.

    Over half-precision weights, `trace` and `predict` compute in float32 and other calls in the model's dtype.
    `compute="float32"` or `"native"` makes one choice for all of them.
    """
    if compute not in (None, *get_args(Compute)):
        raise InterpError(f"`compute` is 'float32' or 'native', not {compute!r}. The weights' precision is `dtype`.")
    if bos not in (None, True, False):
        raise InterpError(f"`bos` is None, True or False, not {bos!r}.")
    if not (tokenizer is None or callable(tokenizer) or isinstance(tokenizer, str | os.PathLike)):
        raise InterpError(f"`tokenizer` is a Hugging Face tokenizer, its name or its folder, not {tokenizer!r}.")
    older_name = loader_arguments.pop("torch_dtype", None)  # transformers takes both, and `dtype` wins
    dtype = older_name if dtype is None else dtype
    if isinstance(family, str):
        named_family(family)  # a misspelt name should not cost a download
    hub = {name: loader_arguments[name] for name in HUB_ARGUMENTS if name in loader_arguments}
    homes: list[Home] = []
    name = wrapper = reload = None
    on_hub = isinstance(source, str) and not os.path.isdir(os.path.expanduser(source))
    if revision is not None and not (on_hub or isinstance(source, Model)):
        raise InterpError("`revision` picks a commit on the Hub, and this model is a folder or a module. Leave it out.")
    if isinstance(source, str | os.PathLike):
        name = os.path.expanduser(source)
        with _explained(name):
            pinned = _pin(name, revision, hub, must_be_folder=not isinstance(source, str))
            module, homes = from_pretrained(name, _dtype(dtype), device, pinned, trust_remote_code, loader_arguments)
        revision = getattr(pinned, "resolved", revision)
        arguments = {key: value for key, value in loader_arguments.items() if key != "token"}  # it stays here
        where = name if on_hub else os.path.abspath(name)
        reload = partial(_module_again, where, _dtype(dtype), device, revision, trust_remote_code, arguments)
    elif isinstance(source, Model):
        if (tokenizer, processor, family, dtype, compute, device, revision, bos) != (None,) * 8 or loader_arguments:
            raise InterpError("This model is loaded already. To change its options, pass `model.module`.")
        return source
    else:
        wrapper, module = source, _own_module(source, _dtype(dtype), device, loader_arguments)

    hub["trust_remote_code"] = trust_remote_code
    core = core_of(module)
    homes = [(where, hub | within) for where, within in homes or [(getattr(core, "name_or_path", ""), {})] if where]
    if isinstance(tokenizer, str | os.PathLike):
        with _explained(str(tokenizer)):
            tokenizer = _tokenizer(str(tokenizer), hub)
    elif tokenizer is None:
        tokenizer = getattr(processor, "tokenizer", None) or _matching_tokenizer(core, wrapper, homes)
    if isinstance(processor, str | os.PathLike):
        with _explained(str(processor)):
            processor = _processor(str(processor), core, hub)
    elif processor is None:
        processor = _matching_processor(core, homes)
    model = Model(
        module,
        tokenizer=tokenizer,
        processor=processor,
        family=family,
        bos=bos,
        name=name,
        revision=revision,
        compute=compute,
    )
    model.reload = reload
    return model


def _module_again(*arguments: Any) -> nn.Module:
    return from_pretrained(*arguments)[0]


def _own_module(source: Any, dtype: Any, device: Any, loader_arguments: dict[str, Any]) -> nn.Module:
    source = users_module(source)
    weight = next(source.parameters(), torch.empty(0))
    moved = device is not None and find_device(device) != weight.device
    if moved or dtype not in (None, "auto", weight.dtype):
        raise InterpError(
            f"Your module is {weight.dtype} on {weight.device}, and interp never changes a module that it is "
            "given. Call `.to(...)` on it yourself."
        )
    if loader_arguments:
        raise InterpError(f"{', '.join(loader_arguments)} can be given only when loading by name.")
    return source


def _pin(name: str, revision: str | None, hub: dict[str, Any], must_be_folder: bool) -> Any:
    """The revision resolved to a commit, so that weights, tokenizer and the record of them all agree."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    if Path(name).is_file():
        raise InterpError(f"{name} is a file. Give the folder that holds the model's config.json. {_OPEN}")
    if Path(name).is_dir() and not any(Path(name).rglob("*config.json")):
        raise InterpError(f"The folder {name} holds no config.json; save a model there with `save_pretrained`. {_OPEN}")
    if not Path(name).exists() and (must_be_folder or name.startswith((".", "/"))):
        raise InterpError(f"There is no folder {name}.")
    if Path(name).exists():
        return None
    try:  # with no network and no cached copy this fails at once, where the loaders would retry at length
        return HfApi().resolve_revision(name, revision=revision, **hub)
    except HfHubHTTPError:  # a mirror may serve files but not this question; if not, the loader will say
        return revision


def _matching_tokenizer(module: nn.Module, wrapper: Any, homes: list[Home]) -> Any:
    """The tokenizer saved with the model. Without one, token ids still work, and text gets an error.

    A wrapper's own is used only if it knows other tokens: TransformerLens changes its copy to add a BOS.
    """
    if getattr(module, "main_input_name", None) != "input_ids":
        return None
    theirs = getattr(wrapper, "tokenizer", None)
    saved = _first_found(_tokenizer, homes)
    return saved if theirs is None or (saved is not None and saved.get_vocab() == theirs.get_vocab()) else theirs


def _matching_processor(module: nn.Module, homes: list[Home]) -> Any:
    """Without one, the model's own tensors still work."""
    codec = getattr(getattr(module, "config", None), "audio_encoder", None)
    if getattr(codec, "model_type", None) == "encodec":  # MusicGen's, which needs only its rate
        from transformers import EncodecFeatureExtractor

        return EncodecFeatureExtractor(sampling_rate=getattr(codec, "sampling_rate", 0))
    if getattr(module, "main_input_name", "input_ids") == "input_ids":
        return None
    return _first_found(lambda name, hub: _processor(name, module, hub), homes)


def _first_found(read: Callable[[str, dict[str, Any]], Any], homes: list[Home]) -> Any:
    for name, hub in homes:
        with suppress(OSError, ValueError, ImportError, InterpError):
            return read(name, hub)
    return None


def _processor(name: str, module: nn.Module, hub: dict[str, Any]) -> Any:
    from transformers.models.auto.feature_extraction_auto import AutoFeatureExtractor
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    sees = getattr(module, "main_input_name", None) == "pixel_values"
    return (AutoImageProcessor if sees else AutoFeatureExtractor).from_pretrained(name, **hub)


def _tokenizer(name: str, hub: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, **hub)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what transformers builds from no files at all
        raise InterpError(f"{name} holds no tokenizer.")
    return tokenizer


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn the loaders' long errors into a few lines."""
    try:
        yield
    except InterpError:
        raise
    except Exception as error:
        raise InterpError(f"Cannot load {name!r}: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    chain: list[BaseException] = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    kinds = {type(link).__name__ for link in chain}
    statuses = {getattr(getattr(link, "response", None), "status_code", None) for link in chain}
    if "GatedRepoError" in kinds:
        return "it is gated. Accept its terms on the Hugging Face Hub, then run `hf auth login`."
    if "RevisionNotFoundError" in kinds:
        return "it has no such revision."
    if kinds & {"RepositoryNotFoundError", "HFValidationError"} or statuses & {401, 403, 404}:
        return (
            "it is neither a folder here nor a model on the Hugging Face Hub that you have access to. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    if kinds & {
        "RevisionResolutionError",
        "LocalEntryNotFoundError",
        "OfflineModeIsEnabled",
        "ConnectError",
        "ConnectTimeout",
    }:
        return (
            "the Hugging Face Hub cannot be reached, and the model is not in the local cache. "
            "Connect once to download it, or give a folder."
        )
    return first_line(error)


def _dtype(dtype: str | torch.dtype | None) -> str | torch.dtype | None:
    if dtype in (None, "auto", *_DTYPES.values()):
        return dtype
    if dtype not in _DTYPES:
        raise InterpError(f"`dtype` is one of {', '.join(_DTYPES)}, not {dtype!r}.")
    return _DTYPES[str(dtype)]
