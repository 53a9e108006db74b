"""Reports inside a real JupyterLab, which serves on the loopback alone."""

import json
import os
import subprocess
import sys
import time

import nbformat
import pytest

from tests.report.browser import launch
from tests.report.test_explorer import made_up
from tests.report.test_pages import saved

pytestmark = [pytest.mark.browser, pytest.mark.example]
OPTIONS = [
    "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser", "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--LabApp.extension_manager=readonly",
]  # fmt: skip


@pytest.fixture
def lab(tmp_path):
    """Its address and its token."""
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(homes, str(home := tmp_path / "home"))
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *OPTIONS], cwd=tmp_path, env=environment) as server:
        try:
            while not (files := [one for one in home.glob("jpserver-*.json") if one.stat().st_size]):
                assert server.poll() is None
                time.sleep(0.2)
            yield json.loads(files[0].read_bytes())
        finally:
            server.terminate()


def test_reports_fit_follow_the_theme_and_take_the_keys(lab, tmp_path):
    two = made_up(150).beside(made_up(150, seed=1))
    (tmp_path / "two.html").write_text(two.to_html(), encoding="utf-8")
    fragments = [two._repr_html_(), saved("activation-patching.json")._repr_html_()]
    cells = [nbformat.v4.new_code_cell(f"import IPython; IPython.display.HTML(open('{i}.txt').read())") for i in (0, 1)]
    for index, fragment in enumerate(fragments):
        (tmp_path / f"{index}.txt").write_text(fragment.encode("ascii", "xmlcharrefreplace").decode())
    kernel = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), tmp_path / "study.ipynb")

    with launch() as browser:
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(120_000)

        def command(name, **arguments):
            page.evaluate("([name, own]) => { window.jupyterapp.commands.execute(name, own); }", [name, arguments])

        page.goto(f"{lab['url']}lab/tree/study.ipynb?token={lab['token']}")
        page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'")
        page.evaluate("window.jupyterapp.restored.then(() => window.jupyterapp.shell.currentWidget.context.ready)")
        command("notebook:run-all-cells")
        page.wait_for_selector(".explorer .controls", state="attached")
        page.wait_for_selector(".heat td[tabindex]", state="attached")

        page.locator(".heat td").first.click()
        page.keyboard.press("ArrowDown")
        assert page.locator(".readout").first.inner_text().startswith("layer 1, head 0:")

        page.locator(".explorer .controls").scroll_into_view_if_needed()
        for width in (1536, 1366):
            page.set_viewport_size({"width": width, "height": 768})
            page.wait_for_timeout(500)
            assert page.locator(".jp-WindowedPanel-outer").evaluate("one => one.scrollWidth <= one.clientWidth")
            left, right = (one.bounding_box()["y"] for one in page.locator(".level", has_text="layer 2").all())
            assert left == pytest.approx(right, abs=2)

        command("apputils:change-theme", theme="JupyterLab Dark")
        page.wait_for_function("getComputedStyle(document.querySelector('.interp')).colorScheme === 'dark'")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        page.screenshot(path=tmp_path / "dark.png")

        command("docmanager:open", path="two.html", factory="HTML Viewer")
        page.get_by_text("Trust HTML").click()
        viewer = page.frame_locator(".jp-HTMLViewer iframe")
        viewer.get_by_text("Save SVG").first.click()
        assert viewer.locator(".saved img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 200
