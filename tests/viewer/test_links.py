"""What is being read stays in view: as the run goes on, through a resume, in a link and after a reload."""

from sapwood.runs.files import append_line, write_lines
from support.browser import browse, plotted, poll, serving
from support.made_up_run import episode, write_run


def add_step(run, step, reward):
    write_lines(run / f"episodes/train-{step:06d}.jsonl", [episode(f"Step {step} got {reward}", reward)])
    append_line(run / "metrics.jsonl", {"step": step, "reward": reward})


def test_new_steps_arrive_and_a_resume_replaces_a_step_while_its_group_is_open(page, tmp_path):
    run = write_run(tmp_path / "run", steps=2, groups=1)
    add_step(run, 3, -0.83)
    with serving(run) as url:
        assert browse(page, url, "") == 3 and page.inner_text(".reward") == "-0.83"
        page.locator(".row").first.focus()
        page.evaluate("window.card = document.querySelector('.attempt')")
        add_step(run, 4, 0.5)
        poll(page)
        page.wait_for_selector(".row >> text=Step 4")
        assert page.evaluate("card.isConnected") and "Step 3" in page.inner_text(".row.on:focus")

        # The same name and the same size, and the page never sees the file missing.
        write_lines(run / "episodes/train-000003.jsonl", [episode("Step 3 got 0.171", 0.171)])
        poll(page)
        page.wait_for_selector("text=This step was run again")
        page.wait_for_selector(".row.on >> text=0.171")
        assert page.inner_text(".reward") == "0.171" and page.locator(".row").count() == 4

        # A step that is not open is replaced too.
        write_lines(run / "episodes/train-000004.jsonl", [episode("Again", 0.25)])
        poll(page)
        page.click(".row >> text=0.25")
        assert page.inner_text(".trained pre") == "Again" and page.is_hidden(".detail .notice")


def test_a_file_that_could_not_be_fetched_is_tried_again(page, tmp_path):
    run = write_run(tmp_path / "run", steps=2, groups=1)
    with serving(run) as url:
        page.route("**/train-000001.jsonl", lambda route: route.abort(), times=1)
        assert browse(page, url, "") == 1 and "could not be read" in page.inner_text("#episodes .status")
        add_step(run, 3, 0.5)
        poll(page)
        page.wait_for_selector("text=3 groups")


def test_a_link_opens_the_same_group_of_the_same_run_whatever_its_position(page, tmp_path):
    first, second = write_run(tmp_path / "a", steps=1), write_run(tmp_path / "b,c", steps=30, seed=1)
    with serving(first, second) as url:
        browse(page, url, "")
        page.select_option("#episodes [name=run]", "b,c")
        page.wait_for_selector("text=Step 30, group 0")
        newest = page.url.partition("#")[2]  # Nobody chose this group, and a link must keep it all the same.
        page.click("text=Show more")
        page.locator(".row").nth(57).click()
        page.locator("#runs input").first.uncheck()
        read, link = page.inner_text("#episodes .detail"), page.url.partition("#")[2]
        assert "Step 2, group 1" in read
    add_step(second, 31, 0.0)
    with serving(second, first) as url:
        page.goto(f"{url}#{link}")
        page.wait_for_selector(".found")
        assert page.inner_text("#episodes .detail") == read and "Step 2" in page.inner_text(".row.on")
        assert [box.is_checked() for box in page.locator("#runs input").all()] == [True, False]
        page.goto(f"{url}#{newest}")
        page.wait_for_selector("text=Step 30, group 0")
        page.goto(f"{url}#tab=episodes&run=a&open=train-000009.jsonl/0")
        page.wait_for_selector("text=train-000009.jsonl/0 is not in the run")
        page.goto(f"{url}#tab=episodes&run=gone")
        page.wait_for_selector("text=names the run gone")
        assert not page.locator(".attempt").count()


def test_zoom_and_scale_outlast_a_reload(page, tmp_path):
    plot = page.locator("[data-chart=reward] .plot")

    def axes():
        return plot.evaluate("plot => [plot.layout.xaxis.range, plot.layout.yaxis.type]")

    with serving(write_run(tmp_path / "run", steps=40, groups=1, size=2)) as url:
        page.goto(url + "#chart=training+reward")
        plotted(page, "reward")
        box = plot.bounding_box()
        page.mouse.move(box["x"] + 150, box["y"] + 80)
        page.mouse.down()
        page.mouse.move(box["x"] + 250, box["y"] + 80, steps=3)
        page.mouse.up()
        page.wait_for_url("**/*zoom=*")
        page.click("[name=log]")
        page.wait_for_function("() => document.querySelector('#curves .plot').layout.yaxis.type === 'log'")
        (start, end), _ = zoomed = axes()
        assert 5 < start < end < 35
        page.reload()
        plotted(page, "reward")
        assert axes() == zoomed
        page.mouse.dblclick(box["x"] + 200, box["y"] + 80, delay=20)
        page.wait_for_function("() => !location.hash.includes('zoom')")
        page.wait_for_function("() => document.querySelector('#curves .plot').data[0].x.length === 40")
