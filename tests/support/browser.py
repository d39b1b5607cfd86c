"""The viewer's server on a thread, and a Chromium that looks up no name."""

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
