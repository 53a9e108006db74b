import re

import pytest

from interp.analyzers.base.registry import _BUILT_IN, find_analyzer
from interp.analyzers.base.settings import meanings
from interp.inputs.tasks import TASKS
from interp.questions import QUESTIONS
from tests.manual import ROOT
from tests.reference import PAGES


def test_links_lead_to_a_file_and_to_a_heading_in_it():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("notebooks/*.ipynb")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name} links to {file}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_a_generated_page_is_current(page):
    assert (ROOT / "docs" / page).read_text(encoding="utf-8") == PAGES[page](), "Run `python -m tests.reference`."


def test_every_analyzer_answers_one_question_and_every_setting_is_explained():
    assert sorted(name for names in QUESTIONS.values() for name in names) == sorted(_BUILT_IN)
    kinds = [*map(find_analyzer, _BUILT_IN)]
    kinds += [*(kind.artifact_type for kind in kinds if hasattr(kind, "artifact_type")), *TASKS.values()]
    assert not [(kind.__name__, key) for kind in kinds for key, text in meanings(kind).items() if not text]
