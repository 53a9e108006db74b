"""Gets the circuits that a study starts from: out of a result or a file, or by tracing them."""

import os
from collections.abc import Sequence
from typing import Any

from interp.analyzers.acc.analyzer import ACC
from interp.analyzers.acc.circuit import MergedCircuit, PromptCircuit
from interp.analyzers.acc.traced import TracedCircuit
from interp.analyzers.acc.view import CircuitsResult
from interp.analyzers.base.guards import refuse_other_model
from interp.analyzers.base.result import Result
from interp.analyzers.base.resuming import resumable
from interp.engine import Model, Tokenized
from interp.errors import InterpError
from interp.store import read_results


def circuits_for(model: Model, prompts: Sequence[Tokenized], given: Any) -> list[PromptCircuit]:
    """One for each prompt. `given` is what `given_circuits` takes, an `ACC` to trace with, or None for the default."""
    if given is None or isinstance(given, ACC):
        return (given or ACC()).run(model, [prompt.prompt for prompt in prompts], resumable).found.circuits
    by_tokens: dict[tuple[int, ...], list[PromptCircuit]] = {}
    for circuit in given_circuits(model, given):
        by_tokens.setdefault(tuple(circuit.token_ids), []).append(circuit)
    found = []
    for prompt in prompts:
        answers = model.answers(prompt)
        fitting = [
            circuit
            for circuit in by_tokens.get(tuple(prompt.ids), [])
            if not answers.answer
            or (circuit.prediction.answer_ids, circuit.prediction.contrast_ids) == (answers.answer, answers.contrast)
        ]
        if not fitting:
            raise InterpError(
                f"The given circuits have none for the prompt {prompt} with this answer and contrast. Give the prompts "
                "that were traced, or leave the circuits out to trace them now."
            )
        found.append(fitting[0])
    return found


def given_circuits(model: Model, given: Any) -> list[PromptCircuit]:
    """Those of a result or its file, or a single `TracedCircuit`."""
    if isinstance(given, TracedCircuit):
        if isinstance(given.graph, MergedCircuit):
            raise InterpError("A merged graph belongs to no prompt, so it has no signals. Use one prompt's circuit.")
        return [given.graph]
    result = _as_result(given)
    # `signals_of` also refuses a model whose numbers differ, but cannot tell a light fine-tune from rounding.
    refuse_other_model(result.model, model, "Load that one, or trace the prompts again.")
    return result.found.circuits


def _as_result(given: Any) -> CircuitsResult:
    results = [given]
    if isinstance(given, str | os.PathLike):
        results = [Result.from_dict(saved) for saved in read_results(given)]
    for result in results:
        if isinstance(result, CircuitsResult):
            return result
    held = " and ".join(
        f"a result of {r.analyzer}" if isinstance(r, Result) else f"a {type(r).__name__}" for r in results
    )
    raise InterpError(f"Circuits come from a result of acc, its JSON file, or `result.circuit(i)`. This is {held}.")


def chosen_edges(circuit: PromptCircuit, edges: int | list[int] | None, top: int | None, prompts: int) -> list[int]:
    """Those that were named, or else the `top` that lead most strongly to the output."""
    if edges is None:
        return circuit.main_edges()[:top]
    if prompts > 1:
        raise InterpError(f"`edges` are indexes into one circuit, but there are {prompts} prompts. Use `top`.")
    return [edges] if isinstance(edges, int) else list(dict.fromkeys(edges))
