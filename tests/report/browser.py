"""Chromium, driven by Playwright. Without one the tests skip, unless INTERP_REQUIRE_BROWSER is set."""

import os
import shutil
from contextlib import contextmanager

import pytest

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip


@contextmanager
def chromium():
    if (path := next(filter(None, map(shutil.which, _NAMES)), None)) is None:
        lacking = f"No browser to test the explorer in: none of {', '.join(_NAMES)} is on PATH."
        (pytest.fail if os.environ.get("INTERP_REQUIRE_BROWSER") else pytest.skip)(lacking)
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=path, args=_FLAGS) as browser:
        yield browser


@contextmanager
def opened(browser, file, **options):
    """On leaving, the page must have asked for nothing but itself, raised nothing and shown no dialog."""
    page, trouble = browser.new_page(viewport={"width": 1300, "height": 1000}, **options), []
    page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))
    page.on("console", lambda message: trouble.append(message.text))  # such as a breach of the page's policy
    page.on("pageerror", trouble.append)
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.goto(file.as_uri())
    yield page
    page.close()
    assert not trouble
