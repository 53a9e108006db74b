import re

from tests.surface import RECORD, ROOT, surface

ADVICE = "If that is meant, and breaks no program, record it with `python -m tests.surface`."


def test_the_public_surface_is_the_recorded_one():
    recorded, found = set(RECORD.read_text(encoding="utf-8").splitlines()), list(surface())
    assert not recorded - {line for _, line in found}, f"These are gone or changed. {ADVICE}"
    assert not {line for member, line in found if member is None} - recorded, f"These are new. {ADVICE}"


def test_it_holds_the_verbs_with_their_arguments():
    assert re.search(r"^interp\.trace\(model, prompts, analyzer=None, \*", RECORD.read_text(encoding="utf-8"), re.M)


def test_built_in_analyzers_leave_the_engines_own_members_alone():
    """Conformance is no analyzer: it disturbs the model behind the engine's back."""
    sources = [path for path in (ROOT / "interp/analyzers").rglob("*.py") if "conformance" not in path.parts]
    assert len(sources) > 100
    assert [
        path for path in sources if re.search(r"\.(architecture|hook_set|accepted)\b", path.read_text("utf-8"))
    ] == []
