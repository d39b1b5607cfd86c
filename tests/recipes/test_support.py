"""The recipe `support`: its tickets, its shop, and what an export of it holds."""

import json
from collections import Counter
from statistics import fmean

import pytest
import transformers

import sapwood
from sapwood.episode import Task
from sapwood.recipes import support
from support import tiny
from support.runs import command, lines
from support.scripts import WITH_TOOLS, play

TOOLS = {
    "damaged": "refund_order",
    "unwanted": "cancel_order",
    "moved": "change_address",
}
ROWS = list(support.held_out())[:6]


def call(name, row, **changes):
    arguments = {"order_id": row["order"], **changes}
    if name == "change_address":
        arguments["city"] = row["change"].get("city", "Leeds")
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


def reward(row, *replies):
    task = Task("row", row["prompt"], columns=row)
    return play([*replies, "Bye."], task, env=support.Shop, template=WITH_TOOLS, max_tokens=500).reward


def test_only_the_right_change_to_the_right_order_is_paid():
    for row in ROWS:
        right, wrong = call(TOOLS[row["kind"]], row), call(TOOLS[row["kind"]], row, order_id=1)
        assert (reward(row, right), reward(row, wrong), reward(row, wrong, right)) == (1, 0, 1)


@pytest.mark.parametrize("names", [[], *([name] for name in TOOLS.values()), [*TOOLS.values()]])
def test_no_fixed_behaviour_scores_above_a_third(names):
    assert fmean(reward(row, "".join(call(name, row) for name in names) or "No.") for row in ROWS) <= 1 / 3


def test_a_closed_ticket_cannot_be_put_right():
    for row in ROWS:
        others = [name for name in TOOLS.values() if name not in (TOOLS[row["kind"]], "change_address")]
        assert reward(row, "".join(call(name, row) for name in [*others, TOOLS[row["kind"]]])) == 0


def test_the_sets_are_balanced_and_share_no_wording():
    def wordings(rows):
        found = set()
        for row in rows:
            city = row["change"].get("city")
            spelt = {
                text: [text.format(item=item, city=city) for item in support.ITEMS]
                for text in support.WORDINGS[row["kind"]]
            }
            found |= {text for text, forms in spelt.items() if any(form in row["prompt"] for form in forms)}
        return found

    sets = [list(source()) for source in (support.tickets, support.validation, support.held_out)]
    assert all(len(set(Counter(row["kind"] for row in rows).values())) == 1 for rows in sets)
    found = [wordings(rows) for rows in sets]
    assert [*map(len, found), len(set().union(*found))] == [54, 18, 18, 90]


def test_the_export_holds_the_tools_and_every_stop_token(tmp_path):
    # A base model, whose files do not know the token with which its template ends a reply.
    model = tiny.save_model(
        tmp_path / "base", template=WITH_TOOLS.replace("<|end|>", "<|bos|>"), max_position_embeddings=2048
    )
    small = {"prompts": 1, "group_size": 2, "max_tokens": 4}
    run = sapwood.train(
        "support", model=model, out=tmp_path / "run", steps=1, data={"eval_limit": 2}, rollout=small
    )
    assert command("export", run.path, tmp_path / "again") == 0
    shop = support.Shop()
    expected = [transformers.utils.get_json_schema(getattr(shop, name)) for name in TOOLS.values()]
    for folder in (run.model_path, tmp_path / "again"):
        assert json.loads((folder / "tools.json").read_text()) == expected
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [tiny.END, tiny.BOS]
    assert all(
        {"tool_calls", "tool_errors"} <= {*line}
        for line in [*lines(run.path), *lines(run.path, "evals.jsonl")]
    )
    assert command("verify", run.path) == 0
