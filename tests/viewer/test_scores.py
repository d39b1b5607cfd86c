"""Whether a run worked: its stages, the header's score, the Evaluations tab and the optimizer's ranking."""

import json

import pytest

import sapwood
from sapwood.runs.files import append_line
from support.browser import browse, cells, plotted, poll, serving
from support.made_up_run import episode, write_eval, write_jsonl, write_run_without_evals
from support.runs import lines


@pytest.fixture
def run(tmp_path):
    return write_run_without_evals(tmp_path / "run")


def click_point(page, chart, number):
    page.click("nav >> text=Curves")
    plotted(page, chart)
    point = page.locator(f"[data-chart='{chart}'] .point").nth(number).bounding_box()
    page.mouse.click(point["x"] + 2, point["y"] + 2)
    page.wait_for_selector("#episodes:not([hidden]) .found")


def test_a_warm_start_and_rl_are_named_and_kept_apart(page, settings_for):
    rows = [{"prompt": f"task {number}", "completion": "yes"} for number in range(8)]
    settings = settings_for(data={"train": rows[:5], "eval": rows[5:]})
    warm = {"name": "warm", "steps": 2, "algorithm": {"name": "sft"}}
    stages = [warm, {"name": "rl", "steps": 2, "rewards": settings.pop("rewards")}]
    del settings["steps"]
    run = sapwood.train(**settings, stages=stages)
    scores = [[stage["eval"][when] for when in ("before", "after")] for stage in run.summary["stages"]]
    losses = [line["loss"] for line in lines(run.path)]
    with serving(run.path) as url:
        page.goto(url + "#smooth=0.5")
        _, *shown = cells(page, "#runs")
        assert [(row[0], row[2]) for row in shown] == [("warm sft", "1 to 2"), ("rl grpo", "3 to 4")]
        for row, (before, after), start in zip(shown, scores, (0, 2), strict=True):
            assert f"{before:.3g} at step {start} → {after:.3g}" in row[3]
        assert shown[0][3].startswith("log-probability -") and shown[0][5] == "\N{EN DASH}"
        assert [plotted(page, key) for key in ("logprob.held_out", "eval.held_out")] == [[s] for s in scores]
        # The smoothing starts afresh with the second stage.
        smoothed = [[first, (first + 2 * second) / 3] for first, second in (losses[:2], losses[2:])]
        assert plotted(page, "loss") == [pytest.approx(values) for values in smoothed]
        assert page.locator("[data-chart=loss] .annotation-text").all_text_contents() == [
            "warm (sft)",
            "rl (grpo)",
        ]

        click_point(page, "eval.held_out", 0)
        assert page.inner_text(".detail .stage") == "rl" and page.locator(".row").count() == 3
        assert "Step 2" in page.inner_text(".detail h3") and "demonstrated" not in page.inner_text(".attempt")
        click_point(page, "logprob.held_out", 1)
        assert page.inner_text(".detail .stage") == "warm" and "log-probability -" in page.inner_text(
            ".attempt"
        )

        assert browse(page, url, "stage=0") == 4 and "supervised" in page.inner_text(".attempt")
        assert (
            "unscored" not in page.inner_text("#episodes .browser") and not page.locator(".pip.warn").count()
        )
        assert browse(page, url, "only=unscored") == browse(page, url, "only=flat&to=2") == 0
        page.goto(url + "#chart_stage=rl&smooth=0&chart=loss")
        page.wait_for_function("() => document.querySelector('[data-chart=loss] .plot').data?.length === 1")
        assert plotted(page, "loss") == [losses[2:]]


def test_the_name_of_a_short_stage_does_not_run_into_the_next(page, run):
    write_jsonl(
        run / "metrics.jsonl", [{"step": n, "stage": int(n > 3), "loss": 1 / n} for n in range(1, 100)]
    )
    with serving(run) as url:
        page.goto(url)
        plotted(page, "loss")
        first, second = (name.bounding_box() for name in page.locator(".annotation-text").all())
        assert first["x"] < second["x"] and first["y"] >= second["y"] + second["height"] - 1


def test_the_header_says_what_a_score_rests_on_and_how_sure_its_change_is(page, run):
    def header(wait_for):
        poll(page)
        page.wait_for_selector(f"#runs >> text={wait_for}")
        return cells(page, "#runs")[0][3:5]

    def summarise(interval):
        compared = {"before": 0.25, "after": 0.75, "change": 0.5, "change_interval": interval}
        summary = {"status": "finished", "steps": 2, "stages": [{"steps": 2, "eval": compared}]}
        (run / "summary.json").write_text(json.dumps(summary))

    (run / "summary.json").write_text('{"status": "running", "steps": 0}')
    write_eval(run, 0, [0, 0, 1, 0, None])
    write_eval(run, 2, [1, 1, 1, 0, None], low=0.3, high=0.95)
    with serving(run) as url:
        page.goto(url + "#tab=recipe")
        # The gains are 1, 1, 0, 0. tests/runs/test_intervals.py checks how their interval is computed.
        assert header("at step 2") == [
            "0.25 at step 0, 1 unscored → 0.75 (0.3 to 0.95) at step 2, 4 tasks, 1 unscored",
            "+0.5 (-0.305 to 0.85) could be noise",
        ]
        assert not page.locator(".change .good").count()
        summarise([0.125, 0.875])
        assert header("0.875")[1] == "+0.5 (0.125 to 0.875)" and page.locator(".change .good").count() == 1
        summarise([None, None])
        assert header("noise")[1] == "+0.5 could be noise"
        write_eval(run, 3, [1, 1], basis="other tasks")
        assert header("at step 3")[1] == "unknown: the tasks or rewards changed"


def test_pass_at_k_scores_by_column_and_a_tasks_replies_before_and_after(page, run):
    def by(easy, hard):
        return {"easy": {"mean": easy, "count": 2}, "<b>hard": {"mean": hard, "count": 1}}

    (run / "recipe.toml").write_text('[eval]\nby = "level"\n')
    write_eval(run, 0, [[0, 0], [0, 1], [1, 1]], samples=2, pass_at={"1": 0.5, "2": 0.667}, by=by(0.25, 1))
    write_eval(run, 2, [[1, 1], [1, 0], [0, 1]], samples=2, pass_at={"1": 0.667, "2": 1}, by=by(0.75, 0.5))
    with serving(run) as url:
        page.goto(url + "#chart=held-out")
        assert plotted(page, "eval.held_out.pass_at.0") == [[0.5, 0.667], [0.667, 1]]
        assert plotted(page, "eval.held_out.by.0") == [[0.25, 0.75], [1, 0.5]]
        assert "3 tasks \N{MULTIPLICATION SIGN} 2 samples" in page.inner_text("#runs")
        page.click("nav >> text=Evaluations")
        assert cells(page, ".scores")[1:] == [
            ["pass@1", "0.5", "0.667", "+0.167"],
            ["pass@2", "0.667", "1", "+0.333"],
            ["level: <b>hard (1 task)", "1", "0.5", "-0.5"],
            ["level: easy (2 tasks)", "0.25", "0.75", "+0.5"],
        ]

        def replies():
            return [
                side.locator("pre").all_inner_texts() for side in page.locator("#evaluations .column").all()
            ]

        page.wait_for_selector("text=1 fell, 1 rose, 1 unchanged")
        assert replies() == [["held_out 0 reply 2"] * 2, ["held_out 2 reply 2"] * 2]  # The one that fell.
        assert browse(page, url, "set=held_out&open=eval-000002-held_out.jsonl/1") == 6
        assert "no signal" not in page.inner_text("#episodes .detail")
        page.click("text=Before and after")
        page.wait_for_selector("#evaluations .prompt >> text=Question 1")
        write_eval(run, 3, [0, 0, 0])
        page.reload()
        page.wait_for_selector("#evaluations .column")
        assert replies() == [["held_out 0 reply 1"] * 2, ["held_out 2 reply 1"] * 2]


def test_the_optimizer_is_ranked_over_all_tasks_and_its_learning_rate_has_a_scale(page, run):
    def task(number, agent, adam):
        trace = {"task_spec": {"threshold": 0.1}, "loss": agent, "baselines": {"Adam": adam}}
        trace["actions"] = {"lr_scale": [0.35] * (len(agent) - 1)}
        return episode(group=number, task=f"task {number}", turns=[], trace=trace)

    def solved_in(steps):
        return [1.0] * steps + [0.05]

    # The agent wins the first task, and loses the others. Its last run diverges, which is not a quick finish.
    tasks = [(solved_in(2), solved_in(10)), (solved_in(18), solved_in(10)), ([1.0, 1000.0], solved_in(10))]
    write_jsonl(run / "episodes/eval-000002-held_out.jsonl", [task(n, *one) for n, one in enumerate(tasks)])
    append_line(run / "metrics.jsonl", {"step": 3, "parts": {"steps_to_threshold": 40}})
    with serving(run) as url:
        page.goto(url + "#tab=optimizer")
        # The agent saves 8, -8 and -90 steps, whose standard deviation is 52.57.
        assert cells(page, ".ranking") == [
            ["Adam", "10", "100%", "-30 ± 30.4", "1 / 0 / 2"],
            ["Agent", "40", "67%", "", ""],
        ]
        assert page.input_value("[name=task]") == "task 1"
        ticks = page.locator("[data-chart='inner.lr_scale'] .ytick")
        ticks.first.wait_for()
        assert ticks.all_text_contents() == ["0.2", "0.5", "1"]
        shares = page.locator("[data-chart='inner.solved'] .plot").evaluate(
            "plot => plot.data.map(line => line.y)"
        )
        assert [[line[step] for step in (1, 2, 10, 100)] for line in shares] == [
            [0, 0, 1, 1],
            [0, 1 / 3, 1 / 3, 2 / 3],
        ]
