"""Checks of what an analyzer does: to itself, to the model, and with input that it cannot use."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import nn

from interp.analyzers.base.artifact import Artifact
from interp.analyzers.base.settings import configure, defaults
from interp.analyzers.conformance.case import ConformanceCase, Fault, findings, first_difference
from interp.engine import Add, Model, Prompt, load
from interp.errors import InterpError, first_line
from interp.store import to_plain


class _Interrupt(BaseException):
    """Stands for Ctrl-C."""


def settings(case: ConformanceCase) -> None:
    analyzer, kind = case.analyzer, type(case.analyzer)
    if not is_dataclass(analyzer) or not kind.__dataclass_params__.frozen:
        raise Fault("It is not a frozen dataclass. Decorate it with `@dataclass(frozen=True)`.")
    if not kind.__doc__ or kind.__doc__.startswith(f"{kind.__name__}("):
        raise Fault("It has no docstring, whose first line `interp list` shows.")
    configure(analyzer, kind.__name__, {})

    def held() -> dict[str, Any]:
        return {key: to_plain(getattr(analyzer, key), brief=True) for key in defaults(analyzer)}

    before = held()
    case.call()
    if key := first_difference(before, held()):
        raise Fault(f"It changed its own setting {key!r}. Work on a copy.")


def determinism(case: ConformanceCase) -> None:
    if key := first_difference(findings(case.outcome), findings(case.call(global_seed=1))):
        raise Fault(
            f"{key!r} differs between two calls. Draw random numbers from a generator made from a `seed` setting, "
            "and leave times out."
        )


def model_untouched(case: ConformanceCase) -> None:
    before = _footprint(case.model)
    _ = case.outcome
    if key := first_difference(before, _footprint(case.model)):
        raise Fault(f"It changed {key}. Use `model.edit` and `model.capture`, which leave nothing behind.")

    def interrupt(*_: Any) -> None:
        raise _Interrupt

    with suppress(_Interrupt), _embedding(case.model).register_forward_hook(interrupt):
        case.call()
    if key := first_difference(before, _footprint(case.model)):
        raise Fault(f"When interrupted, it left {key} changed. Undo changes in a `with` block or a `finally`.")


def clear_errors(case: ConformanceCase) -> None:
    """It may work or refuse, but only an `InterpError` reaches a user without a traceback."""
    cases: dict[str, dict[str, Any]] = {"a model that is a bare nn.Linear": {"model": load(nn.Linear(2, 2))}}
    if case.verb == "fit":
        cases["data of one row"] = {"inputs": ["a"]}
        cases["data with the wrong columns"] = {"inputs": [{"colour": "red", "size": size} for size in range(8)]}
    elif case.model.modality == "text":
        first = case.inputs[0]
        cases["a single prompt"] = {"inputs": [first]}
        cases["prompts without answers"] = {"inputs": [Prompt(prompt.text) for prompt in case.inputs]}
        cases["a prompt of one token"] = {"inputs": [Prompt([1], 2, 3, [4])]}
        cases["a pair of unequal lengths"] = {"inputs": [replace(first, corrupt=[1])]}
        cases["an answer of several tokens"] = {"inputs": [replace(first, answer=" zq xj vk")]}
        if context := case.model.vocabulary.context:
            cases["a prompt past the context"] = {"inputs": [Prompt([1] * (context + 1), 2, 3, [4] * (context + 1))]}
    for name, arguments in cases.items():
        try:
            case.call(**arguments).to_html()
        except InterpError:
            continue
        except Exception as error:
            raise Fault(
                f"Given {name}, it raised {type(error).__name__}: {first_line(error)} Raise an `interp.InterpError` "
                "that names the cause and the remedy."
            ) from error


def edits(case: ConformanceCase) -> None:
    """If its findings move when the embeddings are shifted in the weights, they must move under the same edit."""
    embedding = _embedding(case.model)
    if "embed" not in case.model.sites or not isinstance(embedding, nn.Embedding):
        return
    shift = torch.randn(embedding.embedding_dim, generator=torch.Generator().manual_seed(0))
    shift = shift.to(embedding.weight) * embedding.weight.detach().std()
    try:
        with case.model.edit(Add("embed", shift)):
            edited = case.call()
    except InterpError:
        return
    if not (edited.fitted_under if isinstance(edited, Artifact) else edited.edits):
        raise Fault("Under `model.edit` it did not record the edit. Pass the model that it was given to `of`.")
    if first_difference(findings(case.outcome), findings(edited)):
        return
    with suppress(InterpError), _shifted(embedding, shift):
        if key := first_difference(findings(case.outcome), findings(case.call())):
            raise Fault(
                f"{key!r} depends on the embeddings, yet ignores an active edit of them. Run the model through "
                "`model.capture`, or raise an `interp.InterpError` when `model.edits` is not empty."
            )


def _embedding(model: Model) -> nn.Module:
    """Or, where a model has none, a module that every pass goes through."""
    with suppress(AttributeError, NotImplementedError):
        return model.architecture.module.get_input_embeddings()  # type: ignore[operator]
    return model.module


@contextmanager
def _shifted(embedding: nn.Embedding, shift: torch.Tensor) -> Iterator[None]:
    own = embedding.weight
    embedding.weight = nn.Parameter(own.detach() + shift)  # a new one, which a tied unembedding does not share
    try:
        yield
    finally:
        embedding.weight = own


def _footprint(model: Model) -> dict[str, Any]:
    marks: dict[str, Any] = {
        "torch's gradient mode": torch.is_grad_enabled(),
        "the model's active edits": len(model.edits),
        "the model's attention kernel": model.describe()["attention"],
        "the tokenizer's padding": [getattr(model.tokenizer, key, None) for key in ("padding_side", "pad_token")],
    }
    for name, weight in model.module.named_parameters():
        values = None if weight.is_meta else (float(weight.detach().sum()), float(weight.detach().abs().sum()))
        marks[f"the weight {name}"] = id(weight), weight.requires_grad, weight.dtype, repr(values)
        marks[f"the gradient of {name}"] = None if weight.grad is None else repr(float(weight.grad.sum()))
    for name, part in model.module.named_modules():
        hooks = [list(table) for key, table in vars(part).items() if "hooks" in key and isinstance(table, dict)]
        marks[f"the hooks of {name or 'the model'}"] = hooks
        marks[f"the mode or attributes of {name or 'the model'}"] = part.training, sorted(vars(part))
    return marks
