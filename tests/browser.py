"""A real browser, for the tests of reports."""

import os
import shutil

import pytest


@pytest.fixture
def open_page():
    """Opens a file in Chromium, offline. The test fails if the page logs an error, opens a dialog or asks for more."""
    playwright = pytest.importorskip("playwright.sync_api", reason="browser tests need the playwright package")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("browser tests need chromium on the PATH")
    faults = []
    with playwright.sync_playwright() as driver:
        # Chromium hangs if it inherits the sanitizer that `sanitize.sh` preloads.
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        browser = driver.chromium.launch(executable_path=chromium, env=environment)

        def open_file(path):
            address = path.resolve().as_uri()
            page = browser.new_page(offline=True, viewport={"width": 1200, "height": 900})
            page.on("console", lambda message: message.type == "error" and faults.append(message.text))
            page.on("pageerror", lambda error: faults.append(str(error)))
            page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
            page.on("request", lambda sent: sent.url.startswith((address, "data:")) or faults.append(sent.url))
            page.goto(address)
            faults.extend(page.evaluate("[...document.images].filter(i => !i.naturalWidth).map(i => i.alt)"))
            return page

        yield open_file
        browser.close()
    assert faults == []
