import os
import shutil

import pytest

import browser


@pytest.fixture(scope="session")
def driver():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("needs Debian's chromium and chromium-driver")
    with browser.chromium() as driver:
        yield driver


@pytest.fixture
def page(driver):
    """A test also fails if the page logs anything, or asks for anything but its four files."""
    page = browser.Page(driver)
    page.emulate(1200, 900)
    yield page
    messages, requests = page.console(), page.requests()
    driver.get("about:blank")
    page.console()  # The page may have polled a hub that was gone.
    assert messages == []
    assert requests == {page.url + name for name in ("", "page.css", "page.js", "jobs.json")}
