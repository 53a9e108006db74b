from interp.report import Curve, Table
from interp.stats import Estimate


def test_a_table_of_rows_drops_empty_columns_and_marks_empty_cells():
    table = Table.of([{"layer": 0, "loss": None, "kl": None}, {"layer": 1, "loss": "1.20", "kl": None}])
    assert (table.columns, table.rows) == (["layer", "loss"], [["0", "-"], ["1", "1.20"]])


def test_a_curve_of_estimates_has_their_band_and_a_gap_for_a_missing_one():
    curve = Curve.of("auc", [0, 1, 2], [Estimate(0.5, 0.25, 0.75), None, Estimate(0.0, None, None)], scale=100)
    assert (curve.y, curve.low, curve.high) == ([50, None, 0], [25, None, None], [75, None, None])
