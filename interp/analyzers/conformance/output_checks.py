"""Checks of what an analyzer returns: its record, its file and its views."""

import base64
import io
import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich.console import Console

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.result import Result
from interp.analyzers.base.settings import defaults
from interp.analyzers.conformance.case import ConformanceCase, Fault, findings, first_difference
from interp.analyzers.conformance.samples import ESCAPE, TAG, sample_model, sample_prompts
from interp.errors import InterpError
from interp.report import Fold, Verdict, print_blocks
from interp.store import read_results

_UNRELATED = 271828
"""The seed of a model that no artifact was fitted on."""
_DESCRIPTION = re.compile(r"<[A-Za-z_][\w.]*\.[\w.<>]+>")
"""What `to_plain` leaves of an object that JSON cannot hold."""


def provenance(case: ConformanceCase) -> None:
    outcome = case.outcome
    missing = defaults(case.analyzer).keys() - outcome.settings.keys()
    some_are_for_run = case.verb == "fit" and hasattr(case.analyzer, "run") and outcome.settings
    if missing and not some_are_for_run:
        raise Fault(f"It does not record its setting {min(missing)!r}. Pass `self` to `of`.")
    if outcome.model != case.model.describe():
        raise Fault("It does not record its model. Pass the model that it was given to `of`.")
    if isinstance(outcome, Artifact):
        if outcome.fingerprint is None:
            raise Fault("Its artifact would not know its model. Pass the model to `Artifact.of`.")
    elif case.model.modality == "text":
        recorded = [prompt.get("token_ids") for prompt in outcome.prompts]
        if not any(prompt.ids in recorded for prompt in case.model.tokenize(list(case.inputs))):
            raise Fault("It does not record the token ids of its prompts. Pass the prompts to `Result.of`.")


def round_trip(case: ConformanceCase) -> None:
    outcome = case.outcome
    if lost := next((text for text in _strings(findings(outcome)) if _DESCRIPTION.fullmatch(text)), None):
        raise Fault(f"A finding is a {lost}, of which only that name is kept. Return tensors, numbers, lists or dicts.")
    reopened = reopen(case)
    outcome = outcome.without_texts() if isinstance(outcome, Artifact) else outcome
    if key := first_difference(outcome.to_dict() | findings(outcome), reopened.to_dict() | findings(reopened)):
        raise Fault(f"{key!r} is not the same once saved and opened. Build the outcome with `of`, and leave it alone.")
    if reopened.to_html() != outcome.to_html():
        raise Fault("Its page is not the same once saved and opened. Draw it from the findings alone.")
    if isinstance(outcome, Result):
        reopened.to_frame()


def reopen(case: ConformanceCase) -> Any:
    """As `interp.open` would if the analyzer were installed, which it need not be yet."""
    outcome = case.outcome
    attribute, base = ("artifact_type", Artifact) if isinstance(outcome, Artifact) else ("result_type", Result)
    declared = getattr(case.fitter or case.analyzer, attribute, base)
    # An artifact that is checked alone does not know its fitter's class.
    if declared is not type(outcome) and (case.fitter or not isinstance(case.analyzer, Artifact)):
        raise Fault(
            f"It returns a {type(outcome).__name__}, which would reopen as a {declared.__name__}. Add "
            f"`{attribute}: ClassVar[type] = {type(outcome).__name__}` to "
            f"{type(case.fitter or case.analyzer).__name__}."
        )
    with TemporaryDirectory() as folder:
        if isinstance(outcome, Artifact):
            return type(outcome).open(outcome.save(Path(folder, "artifact")))
        (saved,) = read_results(outcome.save(Path(folder, "result.json")))
    return type(outcome)(**vars(Result.from_dict(saved)))


def opening(case: ConformanceCase) -> None:
    """It opens with one sentence, the finding beside its control, and has something to show under that."""
    own = case.outcome.findings()
    verdicts = [block for block in own if isinstance(block, Verdict)]
    if not all(isinstance(case.outcome.view(paged)[1], Verdict) for paged in (False, True)):
        raise Fault("It does not open with its verdict. Override `findings`, and leave `view` alone.")
    if not verdicts and any(isinstance(b, Verdict) for fold in own if isinstance(fold, Fold) for b in fold.blocks):
        raise Fault("Its Verdict is inside a Fold, where nobody would see it. Return it among the findings themselves.")
    for verdict in verdicts:
        if not verdict.finding.strip():
            raise Fault("Its Verdict has no reason. Give one sentence, with the finding and its control.")
        if not all(any(block is one for one in own) for block in verdict.main):
            raise Fault("Its Verdict is `showing` a block that is not among the findings, so a terminal would lack it.")


def text_stays_text(case: ConformanceCase) -> None:
    outcome = case.outcome
    for page in (outcome.to_html(), outcome._repr_html_()):
        images = [base64.b64decode(image).decode() for image in re.findall(r"svg\+xml;base64,([\w+/=]+)", page)]
        if any(TAG in text for text in (page, *images)):
            raise Fault("A token became HTML in its page. Draw it with the blocks of `interp.report`.")
    terminal = io.StringIO()
    print_blocks(outcome.view(), Console(file=terminal, force_terminal=True, force_jupyter=False, width=100))
    if any(ESCAPE[:2] in text for text in (terminal.getvalue(), repr(outcome))):
        raise Fault("A token's escape code reached the terminal. Pass text through `interp.report.printable`.")


def artifact_knows_its_model(case: ConformanceCase) -> None:
    artifact, other = reopen(case), sample_model(seed=_UNRELATED)
    uses = {"run": lambda one: one.run(other, sample_prompts()), "edits": lambda one: list(one.edits(other))}
    for verb, use in uses.items():
        if not callable(getattr(artifact, verb, None)):
            continue
        try:
            use(artifact)
        except InterpError:
            continue
        raise Fault(f"Its artifact's `{verb}` accepts another model. Begin it with `self.check(model)`.")
    if callable(getattr(artifact, "edits", None)):
        with case.model.edit(artifact):
            pass


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
