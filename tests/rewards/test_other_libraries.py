"""Rewards that were written for TRL or verl get what those libraries give them."""

import pytest

from sapwood.episode import Task
from sapwood.errors import BadInput
from sapwood.runs.records import eval_metrics
from sapwood.runs.terminal import describe_score
from support.scripts import Stage
from support.templates import chat_of, play, source_of, tokenizer_for

CALL = '<tool_call>\n{"name": "double", "arguments": {"number": 2}}\n</tool_call>'
REPLIES = [f"<think>\nHm.\n</think>\n\n{CALL}<|im_end|>", "<think>\nSo.\n</think>\n\nFour<|im_end|>"]
TASK = Task("row", [{"role": "user", "content": "2+2?"}], "Four", {"extra_info": {"split": "a"}})


def double(number: int) -> int:
    """Doubles.

    Args:
        number: Which.
    """
    return 2 * number


def test_with_tools_trls_messages_are_those_of_its_own_parser():
    from trl.chat_template_utils import add_response_schema, parse_response

    seen = []

    def reward(completions, **columns):
        seen.extend(completions[0])
        return [1]

    episode = play(chat_of(tokenizer_for(source_of("qwen3"))), REPLIES, TASK, [double], rewards={reward: 1})
    theirs = add_response_schema(tokenizer_for(source_of("qwen3")))
    first, last = (
        parse_response(
            theirs, turn.decisions.tolist(), prefix=turn.payload["context"].tolist(), tools=[double]
        )
        for turn in episode.turns
    )
    assert seen == [first, {"role": "tool", "name": "double", "content": "4"}, last]
    assert last["content"] == "Four"


def single(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    assert solution_str.index("</tool_call>") < solution_str.index("\n4\n") < solution_str.index(ground_truth)
    return extra_info["num_turns"] + bonus * (extra_info["split"] == "a")


def batch(data_sources, solution_strs, ground_truths, extra_infos, **given):
    return [
        single(*one, **given)
        for one in zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)
    ]


@pytest.mark.parametrize("function", [single, batch])
def test_verls_forms_see_tool_output_turns_and_further_arguments(function):
    chat, rewards = chat_of(tokenizer_for(source_of("qwen3"))), {function: {"reward_kwargs": {"bonus": 0.5}}}
    assert play(chat, REPLIES, TASK, [double], rewards=rewards).reward == 4.5


def test_further_arguments_must_fit_and_are_part_of_the_fingerprint():
    def fingerprint(**given):
        return Stage([], rewards={single: {"reward_kwargs": given}}).scorer.fingerprint()["single"]

    assert fingerprint() == Stage([], rewards={single: 1}).scorer.fingerprint()["single"]
    assert len({fingerprint(), fingerprint(bonus=1), fingerprint(bonus=2)}) == 3
    with pytest.raises(BadInput, match="bonsu"):
        fingerprint(bonsu=1)


def test_a_reward_that_gives_none_is_counted_even_in_a_group_of_one():
    def shy(completion):
        return None

    score = eval_metrics(Stage(["a"], rewards={shy: 1, "length": 1}).play())
    assert (score["unscored"], score["unscored_by"]) == (0, {"shy": 1})
    assert "1 with no `shy`" in describe_score(score)
