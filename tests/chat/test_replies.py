"""Replies as real models write them, where that differs from what their templates write."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood.chat.literals import read_literal
from sapwood.chat.reasoning import answer_of
from sapwood.envs.tools import Tool
from sapwood.episode import Stop, Task
from support.templates import chat_of, play, source_of, tokenizer_for

CHATS = {}
USER = [{"role": "user", "content": "Which way?"}]


def chat(name):
    if name not in CHATS:
        CHATS[name] = chat_of(tokenizer_for(source_of(name), ["<|constrain|>"]))
    return CHATS[name]


def note(text: str, tags: list[str] | None = None, by: str | None = None) -> str:
    """Keeps a note.

    Args:
        text: What it says.
        tags: Its labels.
        by: Its author.
    """
    return json.dumps([text, tags, by])


SCHEMAS = [Tool.of(note).schema]


def read(own, text):
    encode = own.template.encode
    return own.reader.read(encode(text), own.prompt_ids(USER, SCHEMAS), SCHEMAS)


def results(name, reply):
    end = chat(name).template.decode(chat(name).format.end, True)
    episode = play(chat(name), [reply + end, end], tools=[note])
    return [one["content"] for one in episode.completion if one["role"] == "tool"]


HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary"
QWEN = "</think><tool_call>\n<function=note>\n<parameter=text>\n{}\n</parameter>\n{}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("qwen2_5", r'<tool_call>{"name": "note", "arguments": "{\"text\": \"a\"}"}</tool_call>', ["a"]),
        (
            "qwen2_5",
            r'<tool_call>{"name": "note", "arguments": {"text": "a", "tags": "[\"b\"]"}}',
            ["a", ["b"]],
        ),
        (
            "qwen3",
            '<tool_call>{"name": "note", "arguments": {"text": "</think><tool_call>"}}',
            ["</think><tool_call>"],
        ),
        ("gptoss", HARMONY + ' to=functions.note <|constrain|>json<|message|>{"text": "a"}<|call|>', ["a"]),
        ("mistral_large_4", '[THINK]Hm.[/THINK][TOOL_CALLS]note[CALL_ID]a1b2c3d4e[ARGS]{"text": "a"}', ["a"]),
        ("olmo3_instruct", "<function_calls>note(text='it\\'s)', by=None)</function_calls>", ["it's)"]),
        ("llama3_1", '<|python_tag|>{"name": "note", "parameters": {"text": "a"}}', ["a"]),
        ("qwen3_5_think", QWEN.format("  x = 1\n", "<parameter=by>\nNone\n</parameter>\n"), ["  x = 1\n"]),
        ("qwen3_5_think", QWEN.format("<b></parameter></b>", ""), ["<b></parameter></b>"]),
        (
            "qwen3_5_think",
            QWEN.format("1.10", "<parameter=by>\ntrue\n</parameter>\n"),
            ["1.10", None, "true"],
        ),
        (
            "glm4_7",
            "</think><tool_call>note<arg_key>text</arg_key><arg_value>\na\n</arg_value></tool_call>",
            ["\na\n"],
        ),
        ("gemma4", '<|tool_call>call:note{text:<|"|>a "b" \\n}<|"|>}<tool_call|>', ['a "b" \\n}']),
    ],
)
def test_arguments_reach_the_tool_as_they_were_meant(name, reply, expected):
    assert [*map(json.loads, results(name, reply))] == [[*expected, None, None][:3]]


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("olmo3_instruct", '<function_calls>note(text="a")\nnote(text="b")</function_calls>'),
        ("lfm2_2_5", "<|tool_call_start|>[note(text='a'), note(text='b')]<|tool_call_end|>"),
        ("mistral_large_4", '[TOOL_CALLS]note[ARGS]{"text": "a"}[TOOL_CALLS]note[ARGS]{"text": "b"}'),
        (
            "llama3_1",
            '{"name": "note", "parameters": {"text": "a"}}; {"name": "note", "parameters": {"text": "b"}}',
        ),
    ],
)
def test_several_calls_are_each_run(name, reply):
    assert [json.loads(result)[0] for result in results(name, reply)] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "reply", "error"),
    [
        ("qwen3_coder", '<tool_call>{"name": "note"}</tool_call>', "no call follows <tool_call>"),
        ("gptoss", HARMONY + " to=python<|message|>{}<|call|>", "there is no tool `python`"),
        ("olmo3_instruct", "<function_calls>note(text=__import__('os'))</function_calls>", "is not a value"),
        ("qwen2_5", '<tool_call>{"name": "note", "arguments": "a"}', "must be a JSON object"),
        ("llama3_1", '</think>{"name": "note", ', "not valid JSON"),
        ("gemma4", "<|tool_call>call:note" + "{a:" * 600, "cannot be read"),
    ],
)
def test_a_malformed_call_is_an_error_and_never_an_answer(name, reply, error):
    (result,) = results(name, reply)
    assert result.startswith("Error:") and error in result


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(JSON_VALUES)
def test_literals_are_read_as_json_and_python_write_them(value):
    assert read_literal(json.dumps(value)) == read_literal(repr(value)) == value


PIECES = [
    *("<think>", "</think>", "<tool_call>", "<function=", "<parameter=", "</parameter>", "</function>", ">"),
    *(
        "<|channel|>",
        "analysis",
        "final",
        "<|message|>",
        "<|end|>",
        " to=",
        "note",
        "text",
        "{",
        "}",
        '"',
        ":",
    ),
    *(
        "<function_calls>",
        "(",
        ")",
        "=",
        "[",
        "<|tool_call>call:",
        '<|"|>',
        "<|channel>thought",
        "<channel|>",
    ),
]


@settings(deadline=None)
@given(
    st.sampled_from(["gptoss", "gemma4", "qwen3_5_think", "olmo3_instruct", "llama3_1", "smollm2"]),
    st.lists(st.sampled_from(PIECES), min_size=1),
)
def test_no_jumble_crashes_the_reader(name, pieces):
    message = read(chat(name), "".join(pieces))
    assert isinstance(answer_of(message), str)
    assert all(isinstance(call["function"]["arguments"], dict) for call in message.get("tool_calls", []))


@pytest.mark.parametrize(
    ("name", "reply", "said"),
    [
        ("deepseek_r1_distill", "a STOP b</think>c STOP d", "a STOP b</think>c STOP"),
        ("qwen3", "<think>a STOP</think>c STOP d", "<think>a STOP</think>c STOP"),
        ("qwen3", "a STOP<think>", "a STOP"),
        ("gemma4", "<|channel>thought STOP<channel|>c STOP d", "<|channel>thought STOP<channel|>c STOP"),
    ],
)
def test_a_stop_string_ends_a_reply_only_outside_its_reasoning(name, reply, said):
    words = tokenizer_for(source_of(name))
    episode = play(chat_of(words, stop=["STOP"]), [reply])
    assert (words.decode(episode.turns[0].decisions), episode.stop) == (said, Stop.STOP)


def test_special_tokens_do_not_run_reasoning_into_the_answer():
    message = read(chat("gptoss"), HARMONY.replace("commentary", "final") + "<|message|>South<|return|>")
    assert message == {
        "role": "assistant",
        "content": "<think>Hm.</think>South",
        "reasoning_content": "Hm.",
        "answer": "South",
    }
    assert answer_of(read(chat("gptoss"), "<|channel|>analy")) == ""


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("a</think>b", "b"),
        ("<think>a</think>b<think>but", ""),
        ("[THINK]a", ""),
        ("<|channel>thought\na<channel|>b", "b"),
        ("<|channel|>analysis<|message|>a", ""),
        (
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b<|return|>",
            "b",
        ),
    ],
)
def test_a_written_reply_is_read_without_a_template(text, answer):
    assert answer_of({"content": text}) == answer


def with_parser(name, parser):
    from trl import chat_template_utils

    words = tokenizer_for(source_of(name))
    words.response_template = getattr(chat_template_utils, parser) if isinstance(parser, str) else parser
    return chat_of(words)


def test_the_tokenizers_parser_reads_what_only_it_knows():
    fields = {
        "thinking": {"open": "((", "close": "))", "content": "text"},
        "tool_calls": {"open": "@@", "close": "@@", "repeats": True, "content": "json"},
        "content": {"close": "<|im_end|>", "content": "text"},
    }
    own = with_parser("qwen2_5", {"start_anchor": "<|im_start|>assistant\n", "fields": fields})
    message = read(own, '((Hm.))South@@{"name": "note", "arguments": {"text": "a"}}@@<|im_end|>')
    assert (message["reasoning_content"], message["answer"]) == ("Hm.", "South")
    assert message["tool_calls"][0]["function"] == {"name": "note", "arguments": {"text": "a"}}
    assert answer_of(read(own, "((South")) == ""


def test_a_published_parser_neither_pays_unfinished_reasoning_nor_trims_arguments():
    own = with_parser("nemotron_3_nano", "nemotron_3_template")
    assert answer_of(read(own, "South")) == ""
    assert answer_of(read(own, "Hm.</think>South<|im_end|>")) == "South"
    (call,) = read(own, QWEN.format("  x", "") + "<|im_end|>")["tool_calls"]
    assert call["function"]["arguments"] == {"text": "  x"}


def target(name, message, tools=()):
    (turn,) = chat(name).encode_demonstration([(USER, {"role": "assistant", **message})], tools)
    return chat(name).template.decode(turn.decisions, True)


def test_a_demonstration_in_the_familys_own_tokens_is_trained_as_those_tokens():
    written = '[TOOL_CALLS]note[ARGS]{"text": "[INST]"}'
    own = chat("mistral_large_4")
    (turn,) = own.encode_demonstration([(USER, {"role": "assistant", "content": written})], SCHEMAS)
    special = [own.template.decode([id_], True) for id_ in turn.decisions if id_ > 255]
    assert special == ["[TOOL_CALLS]", "[ARGS]", "<eos>"]
    assert turn.action["tool_calls"][0]["function"]["arguments"] == {"text": "[INST]"}


def test_a_target_that_only_mentions_the_familys_tokens_keeps_them_as_text():
    whole = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b<|return|>"
    for content, special_tokens in ((whole, 7), (f"It wrote {whole}", 3)):
        (turn,) = chat("gptoss").encode_demonstration([(USER, {"role": "assistant", "content": content})], ())
        assert content in chat("gptoss").template.decode(turn.decisions, True)
        assert sum(turn.decisions > 255) == special_tokens


def test_a_target_that_cannot_be_whole_is_refused():
    call = {"type": "function", "function": {"name": "note", "arguments": {"text": "a"}}}
    with pytest.raises(ValueError, match="only 1 of a reply's 2 tool calls"):
        target("gptoss", {"content": "", "tool_calls": [call, call]}, SCHEMAS)
    with pytest.raises(ValueError, match="never closed"):
        target("qwen3", {"content": "<think>Hm"})


@pytest.mark.parametrize("content", ["<think>\nHm.\n</think>\n\n7", "Hm.\n</think>\n\n7"])
def test_reasoning_is_opened_once(content):
    assert target("deepseek_r1_distill", {"content": content}).startswith("Hm.\n</think>\n\n7<")
    assert target("deepseek_r1_distill_v2", {"content": content}).count("<think>") == 1


def test_a_format_that_does_not_speak_of_reasoning_is_checked_on_the_answer():
    rewards, task = {"format": {"tags": ["answer"]}}, Task("row", "Which way?")
    replies = ["Hm.</think><answer>7</answer>", "<answer>7</answer>"]
    assert [play(chat("qwen3_5_think"), [one], task, rewards=rewards).reward for one in replies] == [1, 0]
