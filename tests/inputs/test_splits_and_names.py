import pytest

import interp
from interp.inputs import Row, read_groups, read_name, read_splits


def test_a_name_has_one_spelling():
    assert {read_name(cell) for cell in (7, 7.0, " 7")} == {"7"}
    assert read_name("Rene\u0301  Char") == "Ren\u00e9 Char"
    assert read_name(" ") is read_name(None) is None


def test_every_spelling_of_a_split_is_one_of_three():
    words = ["train", "Training", "fit", "validation", "valid", "VAL", "dev ", "test"]
    assert read_splits([Row({"split": word}, "") for word in words]) == [*["train"] * 3, *["validation"] * 4, "test"]


@pytest.mark.parametrize(("read", "column"), [(read_splits, "split"), (read_groups, "group")])
def test_a_column_is_filled_in_all_rows_or_none(read, column):
    assert read([Row({}, "row 1")]) is None
    with pytest.raises(interp.InterpError, match=f"row 2 has no '{column}'"):
        read([Row({column: "test"}, "row 1"), Row({}, "row 2")])
