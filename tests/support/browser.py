"""The viewer's server on a thread, a Chromium that looks up no name, and ways to read the page."""

import contextlib
import shutil
import threading

from sapwood.viewer.server import Viewer

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextlib.contextmanager
def serving(*runs):
    with Viewer(runs, 0) as viewer:
        threading.Thread(target=viewer.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield viewer.url
        finally:
            viewer.shutdown()


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    assert CHROMIUM, "Chromium is not on PATH"
    offline = [
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--no-proxy-server",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[*offline, "--disable-gpu"])
        with contextlib.closing(browser):
            yield browser


def plotted(page, key):
    """The values of each line of a chart, once it is drawn."""
    card = page.locator(f"[data-chart='{key}']")
    card.scroll_into_view_if_needed()
    card.locator(".js-line").first.wait_for(state="attached")
    return card.locator(".plot").evaluate(
        "plot => plot.data.filter(line => line.name && line.meta).map(line => line.y)"
    )


def browse(page, url, filters):
    """The number of groups found."""
    page.goto(f"{url}#tab=episodes&{filters}")
    page.evaluate("() => new Promise((done) => setTimeout(done))")  # lets the page hear of the new address
    page.wait_for_selector("#episodes .found")
    return page.locator("#episodes .row").count()


def cells(page, table):
    """The text of each cell of a table's body, by row."""
    page.wait_for_selector(f"{table} tbody tr")
    read = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return page.locator(f"{table} tbody tr").evaluate_all(read)


def poll(page):
    """Has the page read the run folder again, without the wait."""
    page.evaluate("dispatchEvent(new Event('visibilitychange'))")
