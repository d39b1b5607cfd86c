"""The page groups an outside agent's calls into branches."""

import sapwood
from support.browser import serving
from support.outside import say


def test_an_agents_branches_are_shown_apart(page, settings_for):
    def agent(task, model):
        first = say(model, task.messages)
        say(model, [{"role": "user", "content": "<b>A sub-agent</b>"}])
        for text in ("One way.", "Another way."):
            say(model, [*task.messages, first, {"role": "user", "content": text}])
        return "My answer."

    run = sapwood.train(**settings_for(agent=agent, steps=1, data={"eval": None, "eval_fraction": 0}))
    with serving(run.path) as url:
        page.goto(url + "#tab=episodes")
        card = page.locator("article.attempt").first
        card.wait_for()
        assert card.locator(".branch-heading").all_inner_texts() == [
            "Branch 1 · calls 1, 3",
            "Branch 2 · call 2 · starts afresh · a new conversation began",
            "Branch 3 · call 4 · continues from call 1",
        ]
        assert "<b>A sub-agent</b>" in card.locator(".branch").nth(1).inner_text()
        assert "My answer." in card.inner_text()
