"""`interp.attach_sae`: holds an SAE's metadata against a model."""

from collections.abc import Mapping
from typing import Any

import torch

from interp.engine import Model, load, relative_gap, tolerance
from interp.errors import InterpError, warn
from interp.interop.saes.attached import AttachedSAE
from interp.interop.saes.coder import Coder
from interp.interop.saes.origin import other_bos, other_model
from interp.interop.saes.ports import STREAM, Port, find_port
from interp.interop.saes.sources import open_sae

_FEW_TOKENS = [1, 2, 3]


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
    opened, source = open_sae(sae, sae_id, handle.device)
    metadata = opened.cfg.metadata
    overrides = _accepted_origin(handle, metadata, check_model)
    processing = dict(metadata.model_from_pretrained_kwargs or {})
    if centre is not None and centre != bool(processing.get("center_writing_weights")):
        processing["center_writing_weights"] = centre
        overrides.append(f"centre={centre} was given, against the metadata")

    def port(suffix: str, given: str | None) -> Port:
        found, override = _port(handle, metadata, suffix, given, processing, check_site)
        overrides.extend(filter(None, [override]))
        return found

    reads = port("", site)
    heads = 1 if not reads.site.has_head_axis else _sample(handle, reads).shape[-2]
    coder = Coder(opened, heads)
    if coder.transcodes and not (metadata.hook_name_out or output_site):
        raise InterpError("This transcoder's metadata has no `hook_name_out`. Say what it predicts with `output_site`.")
    writes = port("_out", output_site) if metadata.hook_name_out or output_site else reads
    for end, width, verb in ((reads, coder.d_in, "reads"), (writes, coder.d_out, "writes")):
        if handle.anatomy.reads_tokens and (found := end.read(_sample(handle, end)).shape[-1]) != width:
            raise InterpError(f"This SAE {verb} vectors of width {width}, but '{end.site}' has width {found}.")

    cautions = _cautions(handle, metadata, reads, centre, check_model)
    for caution in cautions:
        warn(caution)
    return AttachedSAE(handle, coder, reads, writes, source, overrides, cautions)


def _accepted_origin(model: Model, metadata: Any, check_model: bool) -> list[str]:
    if (name := other_model(model, metadata)) and check_model:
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
    """The input or the output, and the override that it took."""
    name, head = metadata[f"hook_name{suffix}"], metadata[f"hook_head_index{suffix}"]
    argument = "output_site" if suffix else "site"
    if name is None:
        if given is None:
            raise InterpError("This SAE's metadata has no `hook_name`. Say where it belongs with `site`.")
        return find_port(model, given, head, processing), None
    problem = None
    try:
        named = find_port(model, name, head, processing)
        _refuse_two_sites(model, named, metadata[f"hf_hook_name{suffix}"], processing)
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


def _refuse_two_sites(model: Model, port: Port, module_name: str | None, processing: Mapping[str, Any]) -> None:
    """Some releases also name a module, and their TransformerLens name is only the nearest hook to it."""
    path = (module_name or "").removesuffix(".output")
    if not path or any(processing.values()) or path not in dict(model.module.named_modules()):
        return
    other = find_port(model, f"module:{path}", None, {})
    ours, theirs = (end.read(_sample(model, end)) for end in (port, other))
    if ours.shape != theirs.shape or relative_gap(ours, theirs) > tolerance(model.precision):
        raise InterpError(f"Its metadata also names the module {path!r}, whose output differs.")


def _sample(model: Model, port: Port) -> torch.Tensor:
    if not model.anatomy.reads_tokens:
        return torch.empty(model.n_heads, 0)
    with model.wiring.suspended():
        return model.capture(_FEW_TOKENS, port.site)[port.site]


def _cautions(model: Model, metadata: Any, port: Port, centre: bool | None, check_model: bool) -> list[str]:
    cautions = []
    if not metadata.model_name and check_model:
        cautions.append("This SAE's metadata names no model, so nothing shows that it was trained on this one.")
    family = model.anatomy.known_family
    old = int(str(metadata.sae_lens_training_version or 0).partition(".")[0]) < 6
    silent = old and metadata.model_from_pretrained_kwargs is None and centre is None
    if silent and port.site.kind in STREAM and port.writable and family is not None and family.norm == "layer":
        cautions.append(
            "This SAE's file does not say whether it was trained on a centred residual stream, as TransformerLens "
            "used to give by default. It gets the raw one. Load it by its release's name, or pass centre=True "
            "or centre=False as its authors say."
        )
    return cautions
