"""Times the viewer on a long run, in Chromium: python benchmarks/viewer.py [RUN]

Without RUN it writes a made-up run of 100,000 episodes. Each repeat has a new server and an empty cache.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.browser import chromium, serving
from support.made_up_run import write_run

EVERY_VISIBLE_CHART = """() => {
    const plots = [...document.querySelectorAll("#curves .plot")];
    const visible = plots.filter((plot) => plot.getBoundingClientRect().top < innerHeight);
    return visible.length > 0 && visible.every((plot) => plot.querySelector(".js-line"));
}"""
CASES = {
    "open, until every chart on the screen is drawn": ("", EVERY_VISIBLE_CHART),
    "open on the newest episodes": ("#tab=episodes", "document.querySelector('.attempt')"),
    "open on the episodes of step 1": ("#tab=episodes&from=1&to=1", "document.querySelector('.attempt')"),
    "open on the ledger": ("#tab=ledger", "document.querySelector('#ledger td')"),
    "open on a text that no episode holds": ("#tab=episodes&text=zzzz", "document.querySelector('.found')"),
    "open on a reward that no episode has": ("#tab=episodes&least=9", "document.querySelector('.found')"),
}


def seconds_to_open(browser, run, address, ready):
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.wait_for_timeout(1000)  # the browser is still starting this tab, and closing the last
    start = time.perf_counter()
    with serving(run) as url:
        page.goto(url + address, wait_until="commit")
        page.wait_for_function(ready if ready.startswith("()") else f"() => !!{ready}", timeout=300_000)
        page.evaluate("() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        seconds = time.perf_counter() - start
        page.close()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        run = options.run or write_run(Path(scratch) / "run", steps=3125, groups=4, size=8)
        files = list(run.glob("episodes/train-*.jsonl"))
        episodes = sum(file.read_bytes().count(b"\n") for file in files)
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        print(
            f"{episodes:,} episodes in {len(files):,} steps, {megabytes:.0f} MB; Chromium {browser.version}"
        )
        for name, case in CASES.items():
            times = [seconds_to_open(browser, run, *case) for _ in range(options.repeats)]
            print(f"{name}: median {statistics.median(times):.2f} s, slowest {max(times):.2f} s", flush=True)


if __name__ == "__main__":
    main()
