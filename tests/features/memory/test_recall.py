"""The recall environment and its reward."""

import asyncio
import math
from dataclasses import replace

import pytest
import torch
import transformers

from sapwood.data.tasks import DataConfig, load_tasks, to_task
from sapwood.envs.catalog import env_maker
from sapwood.episode import Episode, Turn
from sapwood.errors import BadInput
from sapwood.features.memory.recall_env import RecallEnv
from sapwood.features.memory.recall_reward import Recall, RecallConfig, bleu
from support import tiny

RECORD = {
    "query": "q0",
    "answer": "red fox",
    "interactions": [
        {"query": "q1", "answer": "blue fox"},
        {"query": "q2"},
        {"query": "q3", "answer": "a3", "weight": 0},
        {"query": "q4", "answer": "green cat", "fact": "old cat"},
    ],
}


def task_of(row, **data):
    return to_task("rows line 3", row, DataConfig(**data), need_prompt=False)


def play(row, replies=("x", "x"), data=None, **options):
    async def run():
        env, task, turns = env_maker("recall", options, [], 5)(), task_of(row, **data or {}), []
        seen = await env.reset(task)
        for reply in replies:
            turns.append(Turn(seen, {"role": "assistant", "content": reply}))
            if (step := await env.step(turns[-1].action)).done:
                break
            seen = step.observation
        return Episode(task, tuple(turns), trace=(await env.inner.report()).trace)

    return asyncio.run(run())


def shown(episode):
    return [", ".join(message["content"] for message in turn.observation) for turn in episode.turns]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"strategy": "single-step"}, ["q0, red fox, q1"]),
        ({}, ["q0, red fox, q1", "q2, q3, a3, q4"]),
        ({"turns": 3}, ["q0, red fox, q1"]),
        ({"teacher_forcing": True}, ["q0, red fox, q1", "blue fox, q2, q3, a3, q4"]),
        ({"strategy": "long_range"}, ["q0, red fox, q1, blue fox, q2, q3, a3, q4"]),
        ({"strategy": "long_range", "turns": 2}, ["q0, red fox, q1, blue fox, q4"]),
    ],
)
def test_what_each_strategy_shows(options, expected):
    assert shown(play(RECORD, **options)) == expected
    demonstrated = RecallEnv(**options).demonstration(task_of(RECORD))
    assert [reply["content"] for _, reply in demonstrated] == play(RECORD, **options).trace["references"]


def test_ordinary_messages_are_a_record_too():
    roles = ["user", "assistant", "user", "assistant", "user", "user", "assistant", "user", "assistant"]
    texts = ["q0", "red fox", "q1", "blue fox", "q2", "q3", "a3", "q4", "green cat"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    messages[6]["weight"] = 0
    ours, theirs = (play(row, data={"system": "Hi"}) for row in ({"messages": messages}, RECORD))
    assert shown(ours) == shown(theirs) == ["Hi, q0, red fox, q1", "q2, q3, a3, q4"]


def test_a_spreadsheet_holds_interactions_as_json_and_records_that_begin_alike_are_split(tmp_path):
    rows = [f'Hello;Hi;"[{{""Query"": ""q{n}"", ""Answer"": {n}}}]"' for n in range(10)]
    (path := tmp_path / "talks.csv").write_text("\n".join(["My talks", "Query;Answer;Interactions", *rows]))
    tasks = load_tasks(DataConfig(train=str(path)))
    assert (len(tasks.train), tasks.warnings) == (9, [])
    (held_out,) = tasks.held_out["held_out"]
    ((seen, reply),) = RecallEnv().demonstration(held_out)
    assert [one["content"] for one in seen] == ["Hello", "Hi", f"q{reply['content']}"]


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        (RECORD, {"turns": 5}, r"has 4 interactions after the first, and this needs 5 \(env_options.turns"),
        ({"query": "q", "answer": "a"}, {}, "has 0 interactions"),
        (RECORD | {"interactions": RECORD["interactions"][:1]}, {"strategy": "long_range"}, "needs 2"),
        (RECORD | {"interactions": [{"query": "q"}]}, {}, "none has an answer"),
        (RECORD | {"interactions": [{"answer": "a"}]}, {}, "interaction 2 needs text as its `query`"),
        (RECORD | {"interactions": "q, a"}, {}, "must be a list"),
        ({"interactions": RECORD["interactions"]}, {}, "needs a `query`"),
        (
            {"messages": [{"role": r, "content": "a"} for r in ("user", "tool", "user")]},
            {},
            "message 2 is neither",
        ),
    ],
)
def test_a_record_that_cannot_be_played_is_refused_with_its_place(row, options, words):
    with pytest.raises(BadInput, match=f"rows line 3: .*{words}"):
        RecallEnv(**options).check([task_of(row)])


def verdict(replies, row=RECORD, **options):
    return asyncio.run(Recall(RecallConfig(**options)).score([play(row, replies)]))[0]


@pytest.mark.parametrize(
    ("replies", "options", "turns"),
    [
        (["The blue fox.", "green cat"], {"measure": "exact"}, [1, 1]),
        (["fox", "green dog"], {}, [2 / 3, 1 / 2]),
        (["blue fox"], {}, [1]),
        # The saved facts are "red fox" and "old cat".
        (["blue fox", "green cat"], {"fact": 0.4}, [0.8, 0.8]),
        # Before the second turn the running mean holds "blue fox" alone.
        (["blue fox", "green fox"], {"earlier": 0.5}, [1, 0.5]),
        (["blue fox", "Blue fox!"], {"earlier": 0.5}, [1, 0]),
        (["fox cat", "fox cat"], {}, [0.5, 0]),
        (["green cat", "green cat"], {}, [0, 1]),
    ],
)
def test_hand_worked_rewards(replies, options, turns):
    found = verdict(replies, **options)
    assert [2 * turn.credit for turn in found.turns.values()] == pytest.approx(turns)
    assert found.value == pytest.approx(sum(turns) / 2)
    assert found.parts["last"] == (replies[1:] == ["green cat"])


def test_the_running_mean_starts_again_with_each_episode():
    reward, episode = Recall(RecallConfig(earlier=0.5)), play(RECORD, ["blue fox", "green fox"])
    assert [one.value for one in asyncio.run(reward.score([episode, replace(episode)]))] == [0.75, 0.75]


def test_bleu_by_hand():
    assert bleu("one two three four", "one two three four") == bleu("fox", "Fox") == 1
    assert bleu("", "fox") == bleu("cat", "fox") == 0
    expected = (3 / 4 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25 * math.exp(1 - 5 / 4)
    assert bleu("one two three x", "one two three four five") == pytest.approx(expected)


def test_cosine_is_that_of_the_plain_encoder(tmp_path):
    words = tiny.tokenizer()
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    encoder = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).eval()
    encoder.save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)
    one, other = (
        encoder(torch.tensor([words.encode(text)])).last_hidden_state.mean(1) for text in ("fox", "blue fox")
    )
    found = verdict(["fox", ""], embedding=str(tmp_path), cosine=0.25)
    expected = 0.75 * 2 / 3 + 0.25 * torch.cosine_similarity(one, other).item()
    assert [2 * turn.credit for turn in found.turns.values()] == pytest.approx([expected, 0], abs=1e-5)
