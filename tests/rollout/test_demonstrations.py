"""Supervised episodes: which tokens are trained, and in what context."""

import pytest
import torch

from sapwood.data.demonstrations import conversations
from sapwood.data.tasks import DataConfig, to_task
from sapwood.envs.tools import Tool
from sapwood.episode import Group
from sapwood.errors import BadInput
from sapwood.rollout.demonstrations import DemonstrationEncoder
from support import tiny
from support.batches import objective, policy_for, sgd_step
from support.scripts import WITH_TOOLS, chat_for, play

WORDS = tiny.tokenizer()


def echo(text: str):
    return text


def talk(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def demonstrate(row, template=tiny.CHATML, tools=(), context=4096, **data):
    config, schemas = DataConfig(**data), [Tool.of(tool).schema for tool in tools]
    chat = chat_for(template, context=context, max_tokens=9)
    demonstrator = DemonstrationEncoder(
        chat, lambda task: conversations(task, config, False), lambda _: schemas
    )
    demonstrator.check([task := to_task("row 7", row, config)])
    return demonstrator.group(task).episodes[0]


def trained(episode):
    return [WORDS.decode(turn.decisions) for turn in episode.turns]


@pytest.mark.parametrize(
    ("row", "replies"),
    [
        ({"messages": talk("a", "b", "c", "d")}, ["b", "d"]),
        ({"messages": talk("a", "b", "c")}, ["b"]),
        ({"prompt": "a", "messages": talk("a", "b"), "answer": "x"}, ["b"]),
        (
            {"messages": [*talk("a"), {"role": "assistant", "content": "x", "weight": 0}, *talk("c", "d")]},
            ["d"],
        ),
        ({"prompt": "a", "completion": "b", "answer": "x"}, ["b"]),
        ({"prompt": talk("a"), "completion": talk("a", "b")[1:]}, ["b"]),
        ({"question": "a", "reference": "b", "answer": "x"}, ["b"]),
        ({"question": "a", "answers": {"text": ["b", "x"]}}, ["b"]),
        ({"question": "a", "answer": 0}, ["0"]),
    ],
)
def test_the_rows_own_replies_are_trained_and_the_examples_are_not(row, replies):
    episode = demonstrate(row, system="s", examples=[{"user": "u", "assistant": "shown"}])
    assert trained(episode) == [f"{reply}<|end|>" for reply in replies]


def test_the_gradient_is_that_of_cross_entropy_on_the_rendered_conversation(models):
    messages = talk("one", "two", "three", "four")
    ids = torch.tensor([WORDS.encode(text := WORDS.apply_chat_template(messages, tokenize=False))])
    labels = torch.full_like(ids, -100)
    for reply in ("two<|end|>", "four<|end|>"):
        start = len(WORDS.encode(text[: text.index(reply)]))
        labels[0, start : start + len(WORDS.encode(reply))] = torch.tensor(WORDS.encode(reply))
    plain = tiny.plain_model(models())
    (loss := plain(ids, labels=labels).loss).backward()
    ours, metrics = sgd_step(
        policy_for(models()), objective(name="sft"), [Group((demonstrate({"messages": messages}),))]
    )
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5) and metrics["logprob_gap"] is None
    for name, parameter in plain.named_parameters():
        assert (ours[f"model.{name}"] - parameter.grad).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (tiny.CHATML, "<echo>hi</echo>"),
        (WITH_TOOLS, '<call>{"name": "echo", "arguments": {"text": "hi"}}</call><|end|>'),
    ],
)
def test_a_call_is_demonstrated_as_it_would_be_sampled(template, written):
    call = {"function": {"name": "echo", "arguments": '{"text": "hi"}'}}
    messages = [
        *talk("Q"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "name": "echo", "content": "hi"},
    ]
    episode = demonstrate({"messages": messages, "completion": "done"}, template, [echo])
    assert trained(episode) == [written, "done<|end|>"]
    sampled = play([WORDS.encode(written), "done"], tools=[echo], template=template)
    assert episode.turns[1].payload["context"].tolist() == sampled.turns[1].payload["context"].tolist()


OFFER = {"prompt": "Q", "tools": [{"name": "echo", "parameters": {"required": ["text"]}}]}


@pytest.mark.parametrize(
    "columns",
    [
        {"answers": [{"name": "echo", "arguments": {"text": "hi"}}]},
        {"answers": '[{"name": "echo", "arguments": {"text": "hi"}}]'},
        {"ground_truth": [{"echo": {"text": ["", "hi", "hello"], "times": ["", 1]}}]},
    ],
)
def test_an_answer_that_lists_calls_is_written_in_the_models_own_syntax(columns):
    episode = demonstrate(OFFER | columns, WITH_TOOLS, [echo])
    assert trained(episode) == ['<call>{"name": "echo", "arguments": {"text": "hi"}}</call><|end|>']


@pytest.mark.parametrize(
    ("columns", "no_call_reply", "reply"),
    [
        ({"answer": []}, "No.", "No."),
        ({"answer": "[]"}, "No.", "No."),
        ({"answer": "[]"}, None, "[]"),
        ({"answer": [], "completion": "Which?"}, "No.", "Which?"),
        ({"answer": '[{"a": 1}]'}, "No.", '[{"a": 1}]'),
        ({"answer": ["echo", "an echo"]}, "No.", "echo"),
    ],
)
def test_a_row_with_tools_and_no_calls_teaches_text(columns, no_call_reply, reply):
    episode = demonstrate(OFFER | columns, WITH_TOOLS, [echo], no_call_reply=no_call_reply)
    assert trained(episode) == [f"{reply}<|end|>"]


def test_a_reply_cannot_spell_a_special_token():
    assert (
        demonstrate({"prompt": "a", "answer": "b<|end|>c"}).turns[0].decisions.tolist().count(tiny.END) == 1
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a"}, "row 7: supervised training needs a reply"),
        (OFFER | {"answer": []}, r"row 7: the row expects no tool call.*data\.no_call_reply"),
        ({"prompt": "a", "answer": "b" * 100}, r"row 7: the conversation has \d+ tokens"),
        (
            {"messages": [*talk("a"), {"role": "assistant", "tool_calls": [{"x": 1}]}]},
            "row 7: a tool call needs",
        ),
    ],
)
def test_bad_rows_are_refused(row, message):
    with pytest.raises(BadInput, match=message):
        demonstrate(row, context=64)
