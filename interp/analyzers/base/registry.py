"""Analyzers by name: the built-in ones, and those under the entry-point group `interp.analyzers`."""

from dataclasses import is_dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from interp.errors import InterpError, first_line, suggest

GROUP = "interp.analyzers"
_BUILT_IN = {
    "acc": "interp.analyzers.acc:ACC",
    "attribution": "interp.analyzers.attribution:Attribution",
    "activation-patching": "interp.analyzers.patching:ActivationPatching",
    "attribution-patching": "interp.analyzers.patching:AttributionPatching",
    "attention-knockout": "interp.analyzers.patching:AttentionKnockout",
    "heads": "interp.analyzers.heads:Heads",
    "neurons": "interp.analyzers.features:Neurons",
    "jacobian-lens": "interp.analyzers.lens:JacobianLens",
    "tuned-lens": "interp.analyzers.lens:TunedLens",
    "patchscopes": "interp.analyzers.lens:Patchscopes",
    "diff": "interp.analyzers.diff:Diff",
    "eap": "interp.analyzers.edges:EAP",
    "faithfulness": "interp.analyzers.edges:Faithfulness",
    "graph": "interp.analyzers.graph:AttributionGraph",
    "localisation": "interp.analyzers.recall:Localisation",
    "path-patching": "interp.analyzers.patching:PathPatching",
    "probe": "interp.analyzers.probes:Probe",
    "outcome": "interp.analyzers.probes:Outcome",
    "first-token": "interp.analyzers.probes:FirstToken",
    "commitment": "interp.analyzers.probes:Commitment",
    "probe-transfer": "interp.analyzers.probes:ProbeTransfer",
    "attention-profile": "interp.analyzers.probes:AttentionProfile",
    "contrast": "interp.analyzers.steering.contrast:Contrast",
    "dial": "interp.analyzers.steering.dial:DIAL",
    "generate": "interp.analyzers.steering.generation:Generate",
    "gss": "interp.analyzers.steering.gss:GSS",
    "memorisation": "interp.analyzers.steering.gss:Memorisation",
    "sae-features": "interp.analyzers.features:SAEFeatures",
    "scrubbing": "interp.analyzers.scrubbing:Scrubbing",
    "dash-attention": "interp.analyzers.dash_attention:DashRouting",
    "lens": "interp.analyzers.lens:Lens",
    "dc-sae": "interp.analyzers.dc_sae:DCSAE",
    "dc-sae-steering": "interp.analyzers.dc_sae:DCSAESteering",
    "alignment": "interp.analyzers.alignment:Alignment",
    "joint-alignment": "interp.analyzers.alignment:JointAlignment",
    "hierarchy": "interp.analyzers.alignment:Hierarchy",
    "carry": "interp.analyzers.alignment:Carry",
    "shadow": "interp.analyzers.alignment:Shadow",
    "cast": "interp.analyzers.alignment:Cast",
    "signals": "interp.analyzers.acc:Signals",
    "signal-edits": "interp.analyzers.acc:SignalEdits",
    "circuit-families": "interp.analyzers.acc:CircuitFamilies",
    "second-opinion": "interp.analyzers.second_opinion:SecondOpinion",
}
_UNLISTED_RESULTS = {
    "collisions": "interp.analyzers.recall:CollisionResult",
    "series": "interp.analyzers.series:SeriesResult",
}
"""Of studies that do not take one model and its prompts."""


def analyzer_names() -> list[str]:
    return sorted({*_BUILT_IN, *entry_points(group=GROUP).names} - _UNLISTED_RESULTS.keys())


def name_of(analyzer: Any) -> str:
    """What an analyzer or its class is saved as: its `name`, or else that of its entry point, or its class's."""
    kind = analyzer if isinstance(analyzer, type) else type(analyzer)
    if isinstance(own := getattr(analyzer, "name", None), str):
        return own
    registered = entry_points(group=GROUP, value=f"{kind.__module__}:{kind.__qualname__}").names - _BUILT_IN.keys()
    return min(registered, default=kind.__name__)


def find_analyzer(name: str) -> type[Any]:
    """The class behind a name. A plug-in cannot take a built-in name, and is imported only when asked for."""
    if name in _BUILT_IN:
        return EntryPoint(name, _BUILT_IN[name], GROUP).load()
    points = {point.value: point for point in entry_points(group=GROUP, name=name)}
    if not points or name in _UNLISTED_RESULTS:
        names = analyzer_names()
        several = [known for known in names if name in known.split("-")]
        hint = f" Did you mean {' or '.join(map(repr, several))}?" if len(several) > 1 else suggest(name, names)
        raise InterpError(f"There is no analyzer {name!r}.{hint} Analyzers: {', '.join(names)}.")
    if len(points) > 1:
        raise InterpError(f"Several plug-ins are called {name!r} ({', '.join(points)}). Uninstall all but one.")
    (point,) = points.values()
    try:
        found = point.load()
    except Exception as error:  # a plug-in's import can fail in any way
        raise InterpError(f"The plug-in {name!r} ({point.value}) failed to import: {first_line(error)}") from error
    if not (isinstance(found, type) and is_dataclass(found)):
        raise InterpError(f"The plug-in {name!r} ({point.value}) is not a dataclass of settings.")
    return found


def find_result_type(name: str) -> type[Any] | None:
    """The class that a saved result reopens as; None if its analyzer names none, or is not installed."""
    if name in _UNLISTED_RESULTS:
        return EntryPoint(name, _UNLISTED_RESULTS[name], GROUP).load()
    try:
        return getattr(find_analyzer(name), "result_type", None)
    except InterpError:
        return None
