"""Chromium, or with INTERP_BROWSER=firefox Firefox. Without it the tests skip, unless INTERP_REQUIRE_BROWSER is set."""

import os
import shutil
from contextlib import contextmanager

import pytest

_PROGRAMS = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "firefox": ("firefox", "firefox-esr")}
_KIND = os.environ.get("INTERP_BROWSER", "chromium")
_FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip
_QUIET = ["toolkit.telemetry.enabled", "network.captive-portal-service.enabled", "network.connectivity-service.enabled"]
_OPTIONS = {
    "chromium": {"args": _FLAGS},
    "firefox": {"channel": "moz-firefox", "firefox_user_prefs": dict.fromkeys(_QUIET, False)},
}


def only_in_chromium(what):
    if _KIND != "chromium":
        pytest.skip(f"Playwright cannot drive {what} in a stock Firefox.")


@contextmanager
def launch():
    if (path := next(filter(None, map(shutil.which, _PROGRAMS[_KIND])), None)) is None:
        lacking = f"No browser to test the explorer in: none of {', '.join(_PROGRAMS[_KIND])} is on PATH."
        (pytest.fail if os.environ.get("INTERP_REQUIRE_BROWSER") else pytest.skip)(lacking)
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, getattr(driver, _KIND).launch(executable_path=path, **_OPTIONS[_KIND]) as browser:
        yield browser


@contextmanager
def opened(browser, file, **options):
    """On leaving, the page must have asked for nothing but itself, raised nothing and shown no dialog."""
    page, trouble = browser.new_page(viewport={"width": 1300, "height": 1000}, **options), []
    page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))
    page.on("console", lambda message: trouble.append(message.text))  # such as a breach of the page's policy
    page.on("pageerror", lambda error: trouble.append(error))  # Playwright 1.59 takes no built-in method
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.goto(file.as_uri())
    yield page
    page.close()
    assert not trouble
