"""What the page says of runs that failed, moved, were damaged or were saved unfinished, and how it looks."""

import re
import shutil

import pytest

from sapwood.runs.files import append_line
from sapwood.runs.folder import RunFolder
from sapwood.viewer import write_page
from support.browser import browse, plotted, poll, serving
from support.made_up_run import write_run


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run")


def test_a_traceback_takes_one_line_until_it_is_unfolded(page, run):
    frames = "".join(f'  File "mine.py", line {number}\n' for number in range(40))
    trace = f"A reward failed:\n{frames}KeyError: 'answer'\n"
    append_line(run / "warnings.jsonl", {"step": 1, "kind": "unscored", "message": trace})
    for step, message in ((0, "The list changed."), (2, "The file changed.")):
        append_line(run / "warnings.jsonl", {"step": step, "kind": "resume", "message": message})
    with serving(run) as url:
        page.goto(url + "#tab=ledger")
        assert page.inner_text("#warnings summary") == "A reward failed: … KeyError: 'answer'"
        assert page.locator("#warnings").bounding_box()["height"] < 80
        for summary in page.locator("#warnings summary").all():
            summary.click()
        append_line(run / "warnings.jsonl", {"step": 3, "kind": "skipped", "message": "A step was skipped."})
        poll(page)
        page.wait_for_selector("text=A step was skipped.")
        assert frames in page.inner_text("#warnings") and "Step 0: The list" in page.inner_text("#warnings")


def test_only_a_killed_run_is_called_killed(page, run, tmp_path):
    def status_becomes(status, explanation):
        poll(page)
        page.wait_for_selector(f"#runs .chip >> text='{status}'")
        assert explanation in page.inner_text("#warnings")

    with serving(run) as url:
        page.goto(url + "#tab=recipe")
        status_becomes("finished", "")
        run.rename(tmp_path / "moved")
        status_becomes("missing", f"{run} has been moved or deleted")
        assert "6 / 6" in page.inner_text("#runs")
        shutil.copytree(tmp_path / "moved", run)
        (run / "summary.json").write_text("[1")
        status_becomes("damaged", "summary.json: cannot be read")
        (run / "summary.json").write_text('{"status": "running"}')
        (run / "recipe.toml").write_text(f'out = "{run}"')
        status_becomes("killed", "The same command resumes it")
        (run / "recipe.toml").write_text('out = "/cluster/run"')
        status_becomes("unfinished", "moved or copied from /cluster/run")
        (run / "summary.json").unlink()
        status_becomes("damaged", "summary.json or manifest.json is missing")


def test_a_page_saved_during_a_run_does_not_say_running(page, run, tmp_path):
    folder = RunFolder(run)
    folder.lock()
    write_page([run], tmp_path / "page.html")
    folder.unlock()
    page.goto((tmp_path / "page.html").as_uri() + "#tab=ledger")
    assert page.inner_text("#runs .chip") == "unfinished when saved"
    assert re.fullmatch(r"Saved on 20\d\d-\d\d-\d\d \d\d:\d\d UTC", page.inner_text("#connection span"))


def test_a_bad_line_hides_only_itself(page, run):
    def damage(name, bad):
        lines = (run / name).read_bytes().splitlines()
        (run / name).write_bytes(
            b"".join(bad.get(number, line) + b"\n" for number, line in enumerate(lines, 1))
        )

    damage("metrics.jsonl", {2: b'{"step": 2, "rew\xff', 3: b"null", 5: b'{"step": "five"}'})
    damage("evals.jsonl", {1: b'{"step": 0}'})
    damage("episodes/train-000001.jsonl", {1: b"{oops", 2: b"null"})
    with serving(run) as url:
        page.goto(url + "#smooth=0&chart=reward")
        plotted(page, "reward")
        assert page.locator("[data-chart=reward] .plot").evaluate("plot => plot.data[0].x") == [1, 4, 6]
        assert re.search(
            r"metrics.jsonl line 2: .* 3 damaged lines are left out", page.inner_text("#warnings")
        )
        assert "evals.jsonl line 1" in page.inner_text("#warnings") and "at step 1 →" in page.inner_text(
            "#runs"
        )
        assert browse(page, url, "to=1") == 2 and page.locator(".attempt").count() == 2
        assert "train-000001.jsonl line 1: damaged" in page.inner_text("#episodes .status")


def luminance(color):
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in color]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_the_raw_curve_of_every_run_stands_out_in_the_dark(page, tmp_path):
    def channels(css):
        return [int(value) / 255 for value in re.findall(r"\d+", css)]

    page.emulate_media(color_scheme="dark")
    with serving(*(write_run(tmp_path / str(number), steps=2) for number in range(8))) as url:
        page.goto(url + "#smooth=0.7&chart=training+reward")
        plotted(page, "reward")
        card = page.locator("[data-chart=reward]")
        behind = channels(card.evaluate("card => getComputedStyle(card).backgroundColor"))
        strokes = card.locator(".js-line").evaluate_all(
            "lines => lines.map(({style}) => [style.stroke, Number(style.strokeOpacity)])"
        )
    assert len(strokes) == 16
    for stroke, opacity in strokes:
        seen = [
            opacity * line + (1 - opacity) * back for line, back in zip(channels(stroke), behind, strict=True)
        ]
        assert (luminance(seen) + 0.05) / (luminance(behind) + 0.05) >= 3  # WCAG's contrast for graphics.
