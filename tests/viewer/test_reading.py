"""Finding, comparing and reading episodes."""

import pytest

from sapwood.viewer import write_page
from support.browser import browse, serving
from support.made_up_run import episode, write_jsonl, write_run

CALL = {"type": "function", "function": {"name": "refund", "arguments": {"order": 7}}}
HEBREW = "שלום עולם!"


def given(record):
    return record | {"turns": [turn | {"given": True} for turn in record["turns"]]}


def tool(content):
    return [{"role": "tool", "name": "refund", "content": content}]


# One for each step, so that the server must keep or rule out each of them on its own.
STEPS = {
    1: [episode(reward=-0.1 - 0.2, parts={"cheat": 0.0})],
    2: [episode(reward=-0.2996, parts={"cheat": 1.0})],
    3: [episode(reward=-0.301, last_observation=tool("No Error: here"))],
    4: [episode(last_observation=tool("Error: no such order"))],
    5: [episode({"content": "<think>\nLet me see.\n</think>\n\nFour.", "reasoning_content": "Let me see."})],
    6: [
        given(episode({"content": "I will refund it.", "thinking": "Pondering.", "tool_calls": [CALL]}, None))
    ],
    7: [episode({"content": "<think>And so", "reasoning_content": "And so"})],
    8: [episode(f"{HEBREW}\nHello!", prompt="10%\r20%\r\ndone")],
    9: [given(episode("Good", 1.0)), given(episode("Bad", 0.0, attempt=1))],
    10: [given(episode(reward=None, notes={"judge": "timed out"}))],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run = write_run(folder / "run", steps=len(STEPS))
    for step, episodes in STEPS.items():
        write_jsonl(run / f"episodes/train-{step:06d}.jsonl", episodes)
    return [run, write_run(folder / "other", steps=1)]


@pytest.fixture(scope="module")
def url(runs):
    with serving(*runs) as url:
        yield url


def steps_found(page, url, filters):
    browse(page, url, f"order=oldest&{filters}")
    return [int(text.removeprefix("Step ")) for text in page.locator(".row b").all_inner_texts()]


def open_step(page, url, step):
    browse(page, url, f"from={step}&to={step}")


@pytest.mark.parametrize("standalone", [False, True])
def test_episodes_are_found_by_the_reward_shown_a_part_a_tool_error_or_their_reasoning(
    page, url, runs, tmp_path, standalone
):
    if standalone:
        write_page(runs, tmp_path / "page.html")
        url = (tmp_path / "page.html").as_uri()
    cases = {
        "least=-0.3&most=-0.3": [1, 2],
        "part=cheat&least=1": [2],
        "part=cheat&most=0": [1],
        "only=tool_error": [4],
        "only=unscored": [10],
        "text=pondering": [6],
        "part=cheat": [1, 2],
    }
    assert {filters: steps_found(page, url, filters) for filters in cases} == cases
    open_step(page, url, 2)
    page.click(".chip.part")
    page.wait_for_selector("text=2 groups")
    assert page.input_value("[name=part]") == "cheat"


def test_reasoning_tool_errors_and_pairs_are_shown_as_such(page, url):
    def reply(step):
        open_step(page, url, step)
        return page.inner_text(".reasoning pre"), page.inner_text(".trained > pre")

    assert reply(5) == ("Let me see.", "Four.")
    assert reply(6) == ("Pondering.", 'I will refund it.\n{"name":"refund","arguments":{"order":7}}')
    assert reply(7) == ("And so", "empty")
    open_step(page, url, 3)
    assert not page.locator(".failed").count()
    open_step(page, url, 4)
    assert page.inner_text(".failed").split("\n") == ["tool error · refund", "Error: no such order"]
    assert page.inner_text(".attempt .chip.bad") == "1 tool error"
    open_step(page, url, 9)
    assert page.locator(".attempt > .head > b").all_inner_texts() == ["chosen", "rejected"]


def test_each_line_runs_in_its_own_direction_and_a_carriage_return_is_seen(page, url):
    open_step(page, url, 8)
    assert page.inner_text(".prompt pre") == "10%\\r\n20%\ndone"
    lefts = page.locator(".trained pre span").evaluate(
        """span => [...span.textContent].map((_, at) => {
            const range = new Range();
            range.setStart(span.firstChild, at);
            range.setEnd(span.firstChild, at + 1);
            return range.getBoundingClientRect().left;
        })"""
    )
    hebrew, english = lefts[: len(HEBREW)], lefts[len(HEBREW) + 1 :]
    assert hebrew == sorted(hebrew, reverse=True) and english == sorted(english)  # Each ends in its "!".


def test_any_two_episodes_can_be_put_side_by_side(page, url):
    def columns():
        page.locator("#compare .column").nth(1).wait_for()
        return page.locator("#compare .column").all()

    open_step(page, url, 5)
    page.click(".pin")
    page.select_option("#episodes [name=run]", "other")
    page.fill("[name=from]", "1")
    page.keyboard.press("Enter")
    page.locator("#episodes .pin", has_text="Compare").last.click()
    page.reload()
    left, right = columns()
    assert "Step 5" in left.inner_text() and "Well?" in left.inner_text() and "Four." in left.inner_text()
    assert right.inner_text().startswith("other") and "An orchard" in right.inner_text()
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    left.locator(".pin").click()
    page.wait_for_selector("text=Choose Compare on another episode")
