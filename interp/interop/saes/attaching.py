"""`interp.attach_sae`: checks an SAE's metadata against a model, and attaches it."""

from collections.abc import Mapping
from typing import Any

import torch

from interp.engine import Model, load, relative_gap, tolerance
from interp.errors import InterpError, warn
from interp.interop.saes.attached import AttachedSAE
from interp.interop.saes.origin import made_by, other_bos, other_model, trained_on
from interp.interop.saes.ports import Port, find_port, from_hf_name
from interp.interop.saes.sae_runner import SAERunner
from interp.interop.saes.sources import open_sae

_FEW_TOKENS = [1, 2, 3]
_USUAL_PROCESSING = dict.fromkeys(("fold_ln", "center_writing_weights", "fold_value_biases"), True)
"""What TransformerLens did to a model's weights unless told not to."""


def attach_sae(
    model: Any,
    sae: Any,
    *,
    sae_id: str | None = None,
    site: str | None = None,
    output_site: str | None = None,
    centre: bool | None = None,
    check_model: bool = True,
    check_site: bool = True,
) -> AttachedSAE:
    """`sae = interp.attach_sae(model, "gpt2-small-res-jb", sae_id="blocks.8.hook_resid_pre")`.

    `sae` is an SAELens `SAE`, a folder, a release or a fitted DC-SAE. `site` (and a transcoder's `output_site`) is
    needed only where the metadata names none. `centre` says whether the SAE expects a centred residual stream, where
    its file does not.
    Another model or site than the metadata's is refused unless that check is turned off, which results then record.
    """
    handle = load(model)
    if check_model and hasattr(sae, "to_sae_lens"):  # an artifact knows its model by more than a name
        sae.check(handle)
    opened, source, release = open_sae(sae, sae_id, handle.device)
    metadata = opened.cfg.metadata
    origin = trained_on(metadata, release)
    overrides = _accepted_origin(handle, origin, metadata, check_model)
    silent = release is None and _is_silent(metadata)
    processing = dict(_USUAL_PROCESSING if silent and centre else metadata.model_from_pretrained_kwargs or {})
    if centre is not None and centre != bool(processing.get("center_writing_weights")):
        processing["center_writing_weights"] = centre
        overrides.append(f"centre={centre} was given, against the metadata")

    def port(suffix: str, given: str | None) -> Port:
        found, override = _port(handle, metadata, suffix, given, processing, check_site)
        overrides.extend(filter(None, [override]))
        if silent and centre is None:
            _refuse_unknown_processing(handle, found, given or metadata[f"hook_name{suffix}"])
        return found

    reads = port("", site)
    heads = 1 if not reads.site.has_head_axis else _sample(handle, reads).shape[-2]
    sae_runner = SAERunner(opened, heads)
    named_output = metadata.hook_name_out or metadata.hf_hook_name_out or output_site
    if sae_runner.transcodes and not named_output:
        raise InterpError("This transcoder's metadata has no `hook_name_out`. Say what it predicts with `output_site`.")
    writes = port("_out", output_site) if named_output else reads
    for end, width, verb in ((reads, sae_runner.d_in, "reads"), (writes, sae_runner.d_out, "writes")):
        if handle.architecture.reads_tokens and (found := end.read(_sample(handle, end)).shape[-1]) != width:
            raise InterpError(f"This SAE {verb} vectors of width {width}, but '{end.site}' has width {found}.")

    cautions = []
    if not origin and check_model:
        cautions.append("This SAE's metadata names no model, so nothing shows that it was trained on this one.")
        warn(cautions[0])
    summed = made_by("mntss_clt_layer_transcoder", metadata, release) is not None
    return AttachedSAE(handle, sae_runner, reads, writes, source, overrides, cautions, origin, sums_layers=summed)


def given_sae(model: Model, sae: Any, **options: Any) -> AttachedSAE:
    """An analyzer's setting `sae`, which may be attached already. `options` are those of `attach_sae`."""
    if not isinstance(sae, AttachedSAE):
        return attach_sae(model, sae, **options)
    if sae.model is not model:
        raise InterpError("This SAE is attached to another model. Trace that one, or give `sae.sae`.")
    if changed := [key for key, value in options.items() if value != (attach_sae.__kwdefaults__ or {})[key]]:
        raise InterpError(f"This SAE is attached already, so {changed[0]!r} belongs in `attach_sae`.")
    return sae


def _accepted_origin(model: Model, origin: str | None, metadata: Any, check_model: bool) -> list[str]:
    if (name := other_model(model, origin, metadata)) and check_model:
        raise InterpError(
            f"{name}. If you mean it, as with a base model's SAE on its instruction-tuned version, pass "
            "check_model=False and look at the explained variance."
        )
    if (bos := other_bos(model, metadata)) and model.vocabulary.bos is None:
        wanted = bool(metadata.prepend_bos)
        raise InterpError(
            f"{bos}. Load the model with bos={wanted} (--{'' if wanted else 'no-'}bos), or with bos={not wanted} to "
            "keep it as it is."
        )
    return list(filter(None, [name, bos]))


def _port(
    model: Model, metadata: Any, suffix: str, given: str | None, processing: Mapping[str, Any], check: bool
) -> tuple[Port, str | None]:
    """The input or the output, and the override that it took. Where a release also names a module, that is what it
    was trained on, and its TransformerLens name is only the nearest hook."""
    module, head = metadata[f"hf_hook_name{suffix}"], metadata[f"hook_head_index{suffix}"]
    name = module or metadata[f"hook_name{suffix}"]
    argument = "output_site" if suffix else "site"
    if name is None:
        if given is None:
            raise InterpError("This SAE's metadata has no `hook_name`. Say where it belongs with `site`.")
        return find_port(model, given, head, processing), None
    problem = None
    try:
        named = find_port(model, from_hf_name(model, module) if module else name, head, processing)
    except InterpError as error:
        if given is None or check:
            raise InterpError(
                f"This SAE's {name!r} cannot be used. {error} To place it yourself, give `{argument}` and "
                "check_site=False."
            ) from error
        problem = error
    if given is None:
        return named, None
    chosen = find_port(model, given, head, processing)
    if problem is None and (chosen.site, chosen.conversion) == (named.site, named.conversion):
        return chosen, None
    mismatch = f"This SAE was trained on {name!r}{'' if head is None else f', head {head}'}, not on {given!r}"
    if check:
        raise InterpError(f"{mismatch}. Leave `{argument}` out or, if you mean it, pass check_site=False.")
    return chosen, mismatch


def _is_silent(metadata: Any) -> bool:
    """Whether it leaves open if the model's weights were processed. From version 6 on, SAELens records that."""
    old = int(str(metadata.sae_lens_training_version or 0).partition(".")[0]) < 6
    return old and metadata.model_from_pretrained_kwargs is None and not metadata.hf_hook_name


def _refuse_unknown_processing(model: Model, port: Port, name: str) -> None:
    """Unless it makes no difference here, as in the stream of a model with RMS norms."""
    if port.site.path is not None or not model.architecture.reads_tokens:
        return
    try:
        processed, sample = find_port(model, name, port.site.head, _USUAL_PROCESSING), _sample(model, port)
        differs = relative_gap(processed.read(sample), port.read(sample)) > tolerance(torch.float32)
    except InterpError:  # we cannot work out what the processing would do
        differs = any(isinstance(part, torch.nn.LayerNorm) for part in model.module.modules())
    if differs:
        raise InterpError(
            "This SAE's file does not say whether it was trained on centred and folded weights, as TransformerLens "
            f"used to give by default, and at {name!r} its features depend on that. Load it by its release's name, or "
            "pass centre=True or centre=False as its authors say."
        )


def _sample(model: Model, port: Port) -> torch.Tensor:
    if not model.architecture.reads_tokens:
        return torch.empty(model.n_heads, 0)
    with model.hook_set.suspended():
        return model.capture(_FEW_TOKENS, port.site)[port.site]
