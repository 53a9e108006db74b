"""The attention viewer in a browser."""

import interp
from tests.interop.peers import raw
from tests.report.browser import launch, opened

TEXT = " a <b> c"


def test_pointing_at_a_token_shows_that_row_of_the_chosen_head(tmp_path):
    model = raw("llama")
    acts = model.capture(TEXT, "pattern.*")
    interp.trace(model, TEXT, "heads", length=4).save(tmp_path / "heads.html")
    (tmp_path / "capture.html").write_text(f"<meta charset=utf-8>{acts._repr_html_()}", encoding="utf-8")
    with launch() as browser:
        for name in ("heads.html", "capture.html"):
            with opened(browser, tmp_path / name) as page:
                assert page.locator(".attention .small button").count() == 12
                page.locator(".attention .small button", has_text="1.2").click()
                words = page.locator(".attention .text button")
                words.nth(4).hover()
                shown = [float(word.get_attribute("title")) for word in words.all()]
                assert max(abs(a - b) for a, b in zip(shown, acts["pattern.1.2"][0, 4].tolist(), strict=True)) < 0.008
                assert "Head 1.2" in page.inner_text(".attention .said")
                assert "".join(words.all_text_contents()).endswith(TEXT)
