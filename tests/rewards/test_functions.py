import asyncio
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from signal import signal as set_handler

import numpy as np
import pytest

from sapwood.data.tasks import DataConfig, to_task
from sapwood.errors import BadInput
from support.scoring import attempt, make_scorer, rewards_of, scored, scoring, task_with

USER = [{"role": "user", "content": "q"}]


@pytest.mark.parametrize(
    ("prompt", "system", "completion"),
    [("q", None, "4"), ("q", "Be brief.", "4"), (USER, None, [{"role": "assistant", "content": "4"}])],
)
def test_what_a_trl_function_is_given(prompt, system, completion):
    given = {}

    def reward(**arguments):
        given.update(arguments)
        arguments["log_metric"]("mean", 0.5)
        arguments["log_extra"]("parsed", ["four"])
        return np.ones(1)

    task = to_task("here", {"prompt": prompt, "level": 2}, DataConfig(system=system))
    with scoring({reward: 1}) as score:
        ((episode,),) = score([attempt("4", task, env="world")])
    assert given.pop("trainer_state").global_step == 0
    assert {key: value for key, value in given.items() if not callable(value)} == {
        "prompts": [prompt],
        "completions": [completion],
        "completion_ids": [[0, 1, 2]],
        "environments": ["world"],
        "level": [2],
    }
    assert (episode.parts, episode.notes) == ({"reward": 1, "reward/mean": 0.5}, {"reward": "parsed: four"})


def test_a_verl_function():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
        assert (data_source, extra_info, kwargs) == ("sums", {"index": 7, "num_turns": 2}, {})
        return {"score": 2.0 * (solution_str == ground_truth), "acc": True, "pred": solution_str}

    row = {
        "prompt": USER,
        "data_source": "sums",
        "reward_model": {"ground_truth": "4"},
        "extra_info": {"index": 7},
    }
    right, wrong = scored({compute_score: 1}, "4", "5", task=to_task("here", row, DataConfig()))
    assert (right.parts, wrong.reward) == ({"compute_score": 2, "compute_score/acc": 1}, 0)


def test_a_plain_function_takes_arguments_by_name():
    async def parts(reply, prompt, answer, messages, level, bonus=0.25):
        assert [message["content"] for message in messages] == [prompt, reply]
        return {"right": reply == answer, "level": level, "bonus": bonus}

    (episode,) = scored({parts: 2}, "4", task=task_with(Level=3))
    assert (episode.reward, episode.parts["parts/right"]) == (8.5, 1)


def test_a_column_that_only_other_rows_have_is_none():
    scorer = make_scorer({lambda completions, **columns: [columns["tests"] == [None]]: 1})
    scorer.check_tasks([task_with(), task_with(tests=["a"])])
    assert asyncio.run(scorer.score([attempt("4")]))[0].reward == 1


def test_an_argument_that_no_column_supplies_is_refused():
    with pytest.raises(BadInput, match=r"takes `levle`.*did you mean `level`"):
        make_scorer({lambda completions, levle: 1: 1}).check_tasks([task_with(level=1)])
    with pytest.raises(BadInput, match="no row has an answer"):
        make_scorer({lambda solution_str, ground_truth: 1: 1}).check_tasks([task_with(None)])


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda completion: "1", "must return a number"),
        (lambda completion: {"verdict": "good"}, "must return a number"),
        (lambda completion: next(iter(())), "StopIteration"),
        (lambda completion: sys.exit(0), "SystemExit"),
        (lambda completions: [1, 1], "a list of 1 rewards"),
        (lambda completions: 1.0, "a list of 1 rewards"),
    ],
)
def test_a_result_that_is_no_reward_is_unscored(function, note):
    (episode,) = scored({function: 1, "exact": 1}, "4")
    assert episode.reward is None and note in episode.notes["function"]


def test_slow_functions_overlap_across_replies_and_groups():
    everyone = threading.Barrier(32)
    with scoring({lambda completion: everyone.wait(20) >= 0: 1}) as score:
        assert {episode.reward for group in score(*[[attempt("a")] * 8] * 4) for episode in group} == {1}


def nap(completion):
    time.sleep(float(completion))
    return 1


def test_time_in_the_queue_does_not_count():
    start = time.monotonic()
    assert rewards_of({nap: {"timeout": 0.5, "concurrency": 1}}, *["0.02"] * 50) == [1] * 50
    assert time.monotonic() - start >= 1


def test_calls_that_hang_give_up_their_places():
    assert rewards_of({nap: {"timeout": 0.3, "concurrency": 2}}, "9", "9", "9", "0") == [None, None, None, 1]


def with_alarm(completion):
    try:
        previous = set_handler(signal.SIGALRM, signal.SIG_IGN)
        set_handler(signal.SIGALRM, previous)
        return nap(completion)
    except:  # noqa: E722
        return 0


async def async_with_alarm(completion):
    return with_alarm(completion)


@pytest.mark.parametrize("function", [with_alarm, async_with_alarm])
def test_a_function_that_needs_signals_moves_to_the_main_thread(function):
    assert rewards_of({function: {"timeout": 0.3}}, "0", "9", "0") == [1, None, 1]
    assert asyncio.run(make_scorer({function: 1}).score([attempt("0")]))[0].reward == 1


def test_without_a_main_thread_it_is_unscored_and_not_wrong():
    with ThreadPoolExecutor(1) as pool:
        (episode,) = pool.submit(scored, {with_alarm: 1}, "0").result()
    assert episode.reward is None and "main thread" in episode.notes["with_alarm"]


def test_math_verify_inside_try_except_scores_correctly():
    from math_verify import parse, verify

    def accuracy(completions, answer, **_):
        try:
            return [
                float(verify(parse(gold), parse(text)))
                for text, gold in zip(completions, answer, strict=True)
            ]
        except Exception:
            return [0.0] * len(completions)

    assert rewards_of({accuracy: 1}, "It is 4", "It is 5") == [1, 0]
