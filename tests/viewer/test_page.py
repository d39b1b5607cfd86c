"""The page in real Chromium. Every test also fails on a script error or a request for anything outside."""

import json
import shutil

import pytest

import sapwood
from sapwood.runs.files import append_line, read_lines
from sapwood.viewer import write_page
from support import masked
from support.browser import browse, plotted, serving
from support.made_up_run import turn, write_jsonl, write_run
from support.runs import episodes, lines

HOSTILE = (
    '</script><!--<script>window.ran = 1</script><img src=x onerror="window.ran = 1"><a href="x">$style</a>'
)


def test_runs_are_overlaid_and_a_click_on_a_curve_opens_its_step(page, tmp_path):
    runs = [write_run(tmp_path / name, seed=seed) for seed, name in enumerate("ab")]
    append_line(runs[1] / "metrics.jsonl", {"step": 7, "reward": None, "critic": {"loss": 0.5}})
    rewards = [[line["reward"] for line in read_lines(run / "metrics.jsonl")] for run in runs]
    with serving(*runs) as url:
        page.goto(url)
        assert plotted(page, "reward") == [pytest.approx(values) for values in rewards]
        assert len(plotted(page, "seconds_0")) == 5 and plotted(page, "critic.loss") == [[None] * 6 + [0.5]]
        assert plotted(page, "eval.held_out")[0][0] == pytest.approx(0.25)
        page.goto(url + "#hide=a&smooth=0.5")
        page.wait_for_function(
            "() => document.querySelector('[data-chart=reward] .plot').data.length === 2 && "
            "document.querySelector('[data-chart=reward] .plot').data[0].name === 'b'"
        )
        assert plotted(page, "reward")[0][1] == pytest.approx((rewards[1][0] + 2 * rewards[1][1]) / 3)
        point = page.locator("[data-chart=reward] .point").nth(2).bounding_box()
        page.mouse.click(point["x"] + 2, point["y"] + 2)
        assert page.inner_text(".detail h3") == "Step 3, group 0" and page.input_value("[name=run]") == "b"
        page.click("text=Ledger")
        spent = sum(line.get("tokens_sampled", 0) for line in read_lines(runs[1] / "metrics.jsonl"))
        assert page.inner_text("#ledger td b") == f"{spent:,}"
        page.goto(url + "#tab=recipe&differences=1")
        assert page.inner_text("#recipe tbody").split() == ["seed", "0", "1"]


def test_a_long_curve_keeps_its_spike_and_shows_every_step_once_zoomed(page, tmp_path):
    run = write_run(tmp_path / "run", steps=1)
    steps = [{"step": step, "reward": 99 if step == 1234 else step % 2} for step in range(1, 3001)]
    write_jsonl(run / "metrics.jsonl", steps)
    with serving(run) as url:
        page.goto(url + "#smooth=0")
        (values,) = plotted(page, "reward")
        assert len(values) < 400 and max(values) == 99
        plotted(page, "eval.held_out")
        zoom = "plot => Plotly.relayout(plot, {'xaxis.range[0]': 100, 'xaxis.range[1]': 200})"
        page.locator("[data-chart='eval.held_out'] .plot").evaluate(zoom)
        page.wait_for_function("() => document.querySelector('[data-chart=reward] .plot').data[0].x[0] > 1")
        assert plotted(page, "reward") == [[step % 2 for step in range(99, 202)]]


def test_filters_find_the_groups_that_the_files_hold(page, tmp_path):
    run = write_run(tmp_path / "run", steps=30)
    played = [line for file in run.glob("episodes/train-*") for line in read_lines(file)]
    cases = {
        "from=3&to=5": lambda e: 3 <= e["step"] <= 5,
        "stop=length": lambda e: e["stop"] == "length",
        "least=0.05&most=0.5&from=10": lambda e: e["reward"] == 0.1 and e["step"] >= 10,
        "text=CHECK+that&to=9": lambda e: e["stop"] == "length" and e["step"] <= 9,
        "only=signal&to=25": lambda e: e["advantage"] != 0 and e["step"] <= 25,
        "only=flat&stop=stop&most=1": lambda e: e["advantage"] == 0 and e["reward"] <= 1,
        "text=" + played[0]["task"]: lambda e: e["task"] == played[0]["task"],
    }
    with serving(run) as url:
        for filters, wanted in cases.items():
            assert (
                browse(page, url, filters) == len({(e["step"], e["group"]) for e in played if wanted(e)}) > 0
            )
        assert browse(page, url, "set=held_out&to=0") == 3 and not page.locator(".trained").count()
        assert browse(page, url, "order=oldest") == 50
        page.click("text=Show more")
        page.wait_for_selector("text=60 groups")
        first = sorted(
            (e for e in played if (e["step"], e["group"]) == (1, 0)),
            key=lambda e: (-e["reward"], e["attempt"]),
        )
        shown = [float(text) for text in page.locator(".advantage").all_inner_texts()]
        assert shown == pytest.approx([e["advantage"] for e in first], abs=1e-3)
        turns = [turn for e in first for turn in e["turns"]]
        assert page.locator(".trained pre").all_text_contents() == [
            turn["action"]["content"] for turn in turns
        ]
        assert page.locator(".tool pre").all_text_contents() == [
            turn["observation"][0]["content"] for turn in turns[1::2]
        ]
        page.select_option("[name=stop]", "error")
        page.wait_for_selector("text=No episode matches")


@pytest.mark.parametrize("standalone", [False, True])
def test_html_and_scripts_stay_text_everywhere(page, tmp_path, standalone):
    run = write_run(tmp_path / "<a href='x'>run", steps=1)
    said = [{"role": "user", "content": HOSTILE}]
    common = {"step": 1, "group": 0, "task": HOSTILE, "answer": HOSTILE, "stop": HOSTILE, "trained": True}
    talker = {"attempt": 0, "reward": 1, "parts": {HOSTILE: 1}, "notes": {HOSTILE: HOSTILE}}
    talker |= {
        "turns": [turn(said, HOSTILE + "\u202e", 3)],
        "last_observation": [{"role": "tool", "content": HOSTILE}],
    }
    actor = {
        "attempt": 1,
        "reward": None,
        "turns": [{"observation": [0.5], "action": {"innerHTML": HOSTILE}}],
    }
    write_jsonl(run / "episodes/train-000001.jsonl", [common | talker, common | actor])
    write_jsonl(run / "metrics.jsonl", [{"step": 1, "reward": 1, HOSTILE: 2, "stops": {HOSTILE: 1}}])
    write_jsonl(run / "warnings.jsonl", [{"step": 1, "kind": HOSTILE, "message": HOSTILE}])
    (run / "manifest.json").write_text(json.dumps({"format": 1, "model": {"name": {"innerHTML": HOSTILE}}}))
    with serving(run) as url:
        if standalone:
            write_page([run], tmp_path / "page.html")
            shutil.rmtree(run)
            url = (tmp_path / "page.html").as_uri()
        page.goto(url)
        for key in ("stops.0", "reward"):
            plotted(page, key)
            page.locator(f"[data-chart='{key}'] .nsewdrag").hover(force=True)
            assert "<a href=" in page.text_content(f"[data-chart='{key}'] .hoverlayer .legendtext")
        assert browse(page, url, "") == 1
        reply, action = page.locator(".trained pre").all_text_contents()
        assert reply == HOSTILE + "\\u202e" and json.loads(action) == {"innerHTML": HOSTILE}
        assert {
            page.text_content(part) for part in (".tool pre", ".note pre", ".reference pre", ".message")
        } == {HOSTILE}
        page.click("nav >> text=Recipe")
        page.wait_for_selector("#recipe td")
        assert page.evaluate("window.ran") is None and not page.locator("main :is(img, script, a)").count()


def test_a_real_run_is_shown_as_its_files_have_it(page, settings_for):
    settings = settings_for(steps=3, algorithm={"kl": 0.1}, budget={"sampled_tokens": 5000})
    run = sapwood.train(**settings)
    with serving(run.path) as url:
        page.goto(url)
        for key in ("reward", "parts.letters", "length", "entropy", "kl", "logprob_gap"):
            column = [line["parts"]["letters"] if "." in key else line[key] for line in lines(run.path)]
            assert plotted(page, key) == [pytest.approx(column)]
        assert plotted(page, "eval.held_out") == [[run.summary["eval"][when] for when in ("before", "after")]]
        assert "finished" in page.inner_text("#runs") and "replies are cut off" in page.inner_text(
            "#warnings"
        )
        assert browse(page, url, "from=2&to=2&least=0") == 2
        group = [one for one in episodes(run.path) if (one["step"], one["group"]) == (2, 0)]
        shown = [float(text) for text in page.locator(".advantage").all_inner_texts()]
        assert shown == pytest.approx(sorted((one["advantage"] for one in group), reverse=True), abs=0.01)
        assert page.locator(".trained pre").count() == sum(one["trained"] for one in group) > 0
        page.click("text=Ledger")
        row = page.locator("#ledger tr", has_text="sampled tokens").first.inner_text()
        assert f"{run.summary['spent']['sampled_tokens']}" in row and "5,000" in row


def test_the_page_follows_a_run_from_before_its_first_step_through_a_resume(page, tmp_path):
    whole, run = write_run(tmp_path / "whole"), tmp_path / "run"
    run.mkdir()
    shutil.copy(whole / "manifest.json", run)
    with serving(run) as url:
        page.clock.install()
        page.goto(url)
        page.wait_for_selector("text=No step to show yet")
        shutil.copytree(whole, run, dirs_exist_ok=True)
        page.clock.fast_forward(2000)
        assert len(plotted(page, "reward")[0]) == 6 and browse(page, url, "") == 12
        write_jsonl(run / "metrics.jsonl", list(read_lines(run / "metrics.jsonl"))[:5])
        (run / "episodes/train-000006.jsonl").unlink()
        (run / "episodes/train-000002.jsonl").write_text("{oops\n")
        page.clock.fast_forward(2000)
        page.wait_for_selector("text=5 / 6")
        assert page.inner_text(".detail h3") == "Step 6, group 0"  # what is being read stays put
        page.wait_for_selector("text=train-000002.jsonl line 1: damaged")
        assert "has left the run" in page.inner_text(".detail .notice")
        page.locator(".row").first.click()
        assert page.inner_text(".detail h3") == "Step 5, group 0" and page.locator(".row").count() == 8


def test_the_optimizers_trajectory_is_drawn_against_the_baselines(page, tmp_path):
    settings = {"steps": 1, "rollout": {"prompts": 2}, "data": {"eval_limit": 2}}
    run = sapwood.train("optimizer", out=tmp_path / "run", **settings).path
    trace = list(read_lines(run / "episodes/eval-000000-held_out.jsonl"))[1]["trace"]

    def drawn(key):
        return page.locator(f"[data-chart='inner.{key}'] .plot").evaluate(
            "plot => Object.fromEntries(plot.data.map(line => [line.name, line.y]))"
        )

    with serving(run) as url:
        page.goto(f"{url}#tab=ledger")
        page.get_by_role("button", name="Optimizer").click()
        page.select_option("#optimizer [name=evaluation]", label="held out, step 0")
        page.select_option("#optimizer [name=task]", "task 51")
        page.wait_for_function(
            "loss => String(document.querySelector('#optimizer .wide .plot').data?.[0].y) == loss",
            arg=trace["loss"],
        )
        assert drawn("loss") == {"Agent": trace["loss"], **trace["baselines"]} and len(drawn("loss")) == 4
        assert [drawn(name)[name] for name in trace["actions"]] == list(trace["actions"].values())
        agent = page.locator(".ranking tbody tr", has_text="Agent")
        recorded = lines(run, "evals.jsonl")[0]["parts"]
        assert float(agent.locator("td").nth(1).inner_text()) == recorded["steps_to_threshold"]
        assert browse(page, url, "set=held_out&to=0&text=task+51") == 1
        assert page.locator(".trace tbody tr").count() == len(trace["loss"])


def test_each_rounds_verdict_and_a_teachers_branch_are_shown(page, tmp_path):
    run = write_run(tmp_path / "run", steps=1, groups=1, size=2)
    first, second = read_lines(run / "episodes/train-000001.jsonl")
    verdict = {"good": False, "novel": True, "useful": False, "reason": "<b>off topic</b>"}
    first["turns"][0]["verdict"] = verdict
    second["turns"][0] |= {
        "given": True,
        "verdict": {**verdict, "good": True, "useful": True, "reason": "fine"},
    }
    write_jsonl(run / "episodes/train-000001.jsonl", [first, second | {"branch_of": 0}])
    with serving(run) as url:
        browse(page, url, "")
        assert sorted(page.locator(".verdict").all_inner_texts()) == [
            "bad · novel, not useful · <b>off topic</b>",
            "good · novel, useful · fine",
        ]
        assert "a branch of #0" in page.inner_text(".detail") and "by the teacher" in page.text_content(
            ".detail"
        )


def test_the_order_in_which_a_reply_was_filled_in_is_shown_and_replayed(page, tmp_path):
    model = masked.save_model(tmp_path / "model", words=("a", HOSTILE.replace(" ", "/")))
    run = sapwood.train(**masked.settings(model, tmp_path / "run", steps=1, rollout={"prompts": 1}))
    recorded = [one["turns"][0]["fill"] for one in episodes(run.path)]
    with serving(run.path) as url:
        browse(page, url, "")
        first = page.locator(".fill").first
        shown = [first.locator(f".filled {part}").all_text_contents() for part in ("span", "sub")]
        assert {"tokens": shown[0], "steps": [int(step) - 1 for step in shown[1]]} in recorded
        first.locator("input").fill("1")
        assert first.locator(".filled:not(.masked) sub").all_text_contents() == ["1", "1"]
        assert page.evaluate("window.ran") is None
