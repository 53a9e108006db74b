"""Runs every check, and reports all the faults at once."""

from collections.abc import Callable
from typing import Any

from interp.analyzers.base.registry import find_analyzer, name_of
from interp.analyzers.base.settings import configure
from interp.analyzers.conformance import behaviour_checks, output_checks
from interp.analyzers.conformance.case import ConformanceCase, Fault
from interp.analyzers.conformance.samples import sample_data, sample_model, sample_prompts
from interp.engine import as_prompts, load
from interp.errors import InterpError, first_line

_CHECKS: list[Callable[[ConformanceCase], None]] = [
    behaviour_checks.model_untouched,  # first, since a change that is made once would not show on a later call
    behaviour_checks.settings,
    behaviour_checks.determinism,
    output_checks.provenance,
    output_checks.round_trip,
    output_checks.opening,
    output_checks.text_stays_text,
    behaviour_checks.clear_errors,
    behaviour_checks.edits,
]


def check_analyzer(
    analyzer: Any, /, *, model: Any = None, prompts: Any = None, data: Any = None, **settings: Any
) -> list[str]:
    """`interp.check_analyzer(MyAnalyzer(layer=1))`, in a test, raises an `InterpError` that lists every fault.

    It takes an analyzer, its class or its name, with settings as keywords, and returns the checks that it passed.
    By default it runs on `sample_model()`, `sample_prompts()` and `sample_data()` of `interp.analyzers.conformance`.
    """
    chosen = find_analyzer(analyzer) if isinstance(analyzer, str) else analyzer
    name = name_of(chosen)
    if settings or isinstance(chosen, type):
        chosen = configure(chosen, name, settings)
    handle = sample_model() if model is None else load(model)
    given = sample_prompts() if prompts is None else as_prompts(prompts) if handle.modality == "text" else prompts
    cases = {}
    if callable(getattr(chosen, "run", None)):
        cases["run"] = ConformanceCase(chosen, "run", handle, given)
    if callable(getattr(chosen, "fit", None)):
        cases["fit"] = ConformanceCase(chosen, "fit", handle, sample_data() if data is None else data)
    if not cases:
        raise InterpError(f"{name} is not an analyzer: it has neither `run(model, prompts)` nor `fit(model, data)`.")

    verdicts: dict[str, Exception | None] = {}
    for verb, case in cases.items():
        verdicts |= _verdicts(verb, case)
    if "fit" in cases and not any(verdicts.values()):
        artifact = output_checks.reopen(cases["fit"])
        if callable(getattr(artifact, "run", None)):
            verdicts |= _verdicts("artifact.run", ConformanceCase(artifact, "run", handle, given, fitter=chosen))
    if faults := {check: fault for check, fault in verdicts.items() if fault is not None}:
        lines = "".join(f"\n  {check}: {_explained(fault)}" for check, fault in faults.items())
        first = next(iter(faults.values()))
        raise InterpError(f"{name} fails {len(faults)} of its checks:{lines}") from first.__cause__ or first
    return list(verdicts)


def _verdicts(verb: str, case: ConformanceCase) -> dict[str, Exception | None]:
    verdicts: dict[str, Exception | None] = {}
    for check in [*_CHECKS, *([output_checks.artifact_knows_its_model] if case.verb == "fit" else [])]:
        try:
            check(case)
        except Exception as error:  # the analyzer is anybody's code
            try:
                _ = case.outcome
            except Exception as failure:
                return {f"{verb} works": failure}
            verdicts[f"{verb} {check.__name__}"] = error
        else:
            verdicts[f"{verb} {check.__name__}"] = None
    return verdicts


def _explained(fault: Exception) -> str:
    if isinstance(fault, Fault):
        return str(fault)
    if isinstance(fault, InterpError):
        return f"It refused: {first_line(fault)} If it needs other inputs, pass `model`, `prompts` or `data`."
    return f"It raised {type(fault).__name__}: {first_line(fault)}"
