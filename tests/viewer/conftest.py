import importlib.util
import os

import pytest

from support.browser import CHROMIUM, chromium


@pytest.fixture(scope="module")
def browser():
    if not (CHROMIUM and importlib.util.find_spec("playwright")) and not os.environ.get("CI"):
        pytest.skip("needs Chromium and playwright")
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A tab that fails its test on a script error, or on a request for anything outside."""
    page, faults = browser.new_page(viewport={"width": 1440, "height": 900}), []
    page.set_default_timeout(90_000)
    own = ("http://127.0.0.1:", "data:", "file:")
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    yield page
    page.close()
    assert not faults
