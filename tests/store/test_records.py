import math
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import pytest

from interp.stats import Estimate, Floats, Ints
from interp.store import Omittable, from_plain, to_plain

T = TypeVar("T")


@dataclass
class Pair(Generic[T]):
    real: T
    control: T


@dataclass
class Count:
    count: int


@dataclass
class Record:
    scores: dict[str, Pair[Estimate]]
    grid: Floats
    ranks: Ints
    loss: float
    either: list[Estimate | Count | None]
    note: str | None = None
    curve: Omittable[list[float]] = None


SAVED = {
    "scores": {
        "auc": {"real": {"value": 0.9, "low": 0.8, "high": 1.0}, "control": {"value": 0.5, "low": None, "high": None}}
    },
    "grid": [[1.0, None]],
    "ranks": [2, 1],
    "loss": None,
    "either": [{"count": 3}, None],
    "note": None,
}


def test_a_record_is_built_from_its_annotations_and_saves_as_it_was():
    record = from_plain(Record, SAVED)
    assert record.scores == {"auc": Pair(Estimate(0.9, 0.8, 1.0), Estimate(0.5, None, None))}
    np.testing.assert_array_equal(record.grid, [[1.0, np.nan]])
    assert record.ranks.dtype.kind == "i"
    assert math.isnan(record.loss)
    assert record.either == [Count(3), None]
    assert to_plain(record) == SAVED


def test_an_omittable_key_is_saved_only_with_a_value():
    assert to_plain(from_plain(Record, SAVED | {"curve": [0.5]})) == SAVED | {"curve": [0.5]}


def test_a_newer_key_is_passed_over_and_a_missing_one_is_named():
    assert from_plain(Count, {"count": 1, "newer": 2}) == Count(1)
    with pytest.raises(KeyError, match="control"):
        from_plain(Pair[int], {"real": 1})
