import pytest

from interp.analyzers.conformance.case import findings


def numbers(value):
    if isinstance(value, dict | list):
        return [x for item in (value.values() if isinstance(value, dict) else value) for x in numbers(item)]
    return [float(value)] if isinstance(value, int | float) else []


def assert_same_findings(ours, theirs, tolerance=1e-3):
    assert numbers(findings(ours)) == pytest.approx(numbers(findings(theirs)), abs=tolerance, rel=tolerance)
