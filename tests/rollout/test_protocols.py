"""The endpoint's three protocols, as their makers' SDKs see them."""

import json
import socket
import time
from urllib.parse import urlsplit

import anthropic
import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sapwood.rollout.endpoint.anthropic_messages import AnthropicMessage
from sapwood.rollout.endpoint.chat_completions import ChatCompletion
from sapwood.rollout.endpoint.fields import Fields, Refusal
from sapwood.rollout.endpoint.responses import Response
from support.outside import (
    ADD,
    END,
    PARAMETERS,
    QUESTION,
    TIMES,
    TOOLS,
    anthropic_client,
    call_text,
    chat_of,
    context,
    continues_from_ids,
    openai_client,
    play,
    post,
    say,
)

THOUGHT = "<think>\nHm.\n</think>\n\n"
TWO_TURNS = [f"{THOUGHT}Let me see.\n{call_text()}\n{call_text('times')}{END}", f"{THOUGHT}It is 3.{END}"]
RESULTS = {"add": "3", "times": "2"}
RESPONSES_TOOLS = [{"type": "function", "strict": True, **function} for function in (ADD, TIMES)]
ANTHROPIC_TOOLS = [
    {"name": tool["name"], "description": tool["description"], "input_schema": PARAMETERS}
    for tool in (ADD, TIMES)
]


def with_chat_completions(model, streams):
    client, messages = openai_client(model), list(QUESTION)

    def create():
        request = {"model": model.name, "messages": messages, "tools": TOOLS}
        if not streams:
            return client.chat.completions.create(**request)
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    first = create()
    message = first.choices[0].message
    assert (first.choices[0].finish_reason, message.content) == ("tool_calls", "Let me see.")
    assert message.reasoning_content == "Hm."
    assert json.loads(message.tool_calls[0].function.arguments) == {"a": 1, "b": 2}
    messages.append(message)
    for call in reversed(message.tool_calls):
        messages.append({"role": "tool", "tool_call_id": call.id, "content": RESULTS[call.function.name]})
    last = create()
    assert last.choices[0].finish_reason == "stop"
    return last.choices[0].message.content, last.usage.prompt_tokens, last.usage.completion_tokens


def with_responses(model, streams, stored=False):
    client = openai_client(model)

    def create(**request):
        if not streams:
            return client.responses.create(model=model.name, tools=RESPONSES_TOOLS, **request)
        with client.responses.stream(model=model.name, tools=RESPONSES_TOOLS, **request) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            assert text == stream.get_final_response().output_text
            return stream.get_final_response()

    first = create(input="Which way?", reasoning={"summary": "auto"})
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert first.output[0].content[0].text == first.output[0].summary[0].text == "Hm."
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": RESULTS[call.name]}
        for call in reversed(first.output[2:])
    ]
    if stored:
        last = create(input=results, previous_response_id=first.id)
    else:
        reference = {"type": "item_reference", "id": first.output[1].id}
        last = create(input=[*QUESTION, first.output[0], reference, *first.output[2:], *results])
    return last.output_text, last.usage.input_tokens, last.usage.output_tokens


def with_stored_responses(model, streams):
    return with_responses(model, streams, stored=True)


def with_anthropic(model, streams):
    client, messages = anthropic_client(model), list(QUESTION)

    def create(**options):
        request = {"model": model.name, "max_tokens": 999, "messages": messages, "tools": ANTHROPIC_TOOLS}
        if not streams:
            return client.messages.create(**request, **options)
        with client.messages.stream(**request, **options) as stream:
            return stream.get_final_message()

    first = create(thinking={"type": "adaptive"})
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (first.stop_reason, first.content[2].input) == ("tool_use", {"a": 1, "b": 2})
    assert first.content[0].thinking == "Hm."
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": RESULTS[call.name]}
        for call in reversed(first.content[2:])
    ]
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = create()
    assert last.stop_reason == "end_turn"
    return last.content[0].text, last.usage.input_tokens, last.usage.output_tokens


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "loop", [with_chat_completions, with_responses, with_stored_responses, with_anthropic]
)
def test_a_tool_loop_continues_from_the_sampled_tokens(loop, streams):
    seen, chat = [], chat_of("qwen3")
    first, last = play(lambda task, model: seen.extend(loop(model, streams)), TWO_TURNS, chat=chat).turns
    assert seen == ["It is 3.", len(last.payload["context"]), len(last.decisions)]
    prompt = chat.template.tokenizer.apply_chat_template(
        QUESTION, tools=TOOLS, add_generation_prompt=True, tokenize=False
    )
    results = "<tool_response>\n3\n</tool_response>\n<tool_response>\n2\n</tool_response>"
    assert context(first, chat) == prompt and continues_from_ids(first, last)
    assert context(last, chat) == (
        f"{prompt}{TWO_TURNS[0]}\n<|im_start|>user\n{results}{END}\n<|im_start|>assistant\n"
    )


def test_both_sdks_list_the_model():
    def agent(task, model):
        for client in (openai_client(model), anthropic_client(model)):
            assert [entry.id for entry in client.models.list()] == [model.name] == ["tiny"]
            assert client.models.retrieve(model.name).id == "tiny"
        say(model)

    play(agent, [END])


def test_a_stop_string_cuts_the_text_and_not_the_record():
    def agent(task, model):
        reply = anthropic_client(model).messages.create(
            model="any", max_tokens=99, messages=QUESTION, stop_sequences=["never", "</code>"]
        )
        assert (reply.content[0].text, reply.stop_reason) == ("<code>1", "stop_sequence")
        assert reply.stop_sequence == "</code>"
        for text in ("<code>1", "<code>1</code>"):
            say(model, [*QUESTION, {"role": "assistant", "content": text}, *QUESTION])

    first, *later = play(agent, ["<code>1</code> and more", END, END]).turns
    assert first.action["content"] == "<code>1</code>"
    assert len(later) == 2 and all(continues_from_ids(first, turn) for turn in later)


def test_a_reply_that_is_cut_off_says_so_in_each_protocol():
    def agent(task, model):
        client = openai_client(model)
        choice = client.chat.completions.create(model="m", messages=QUESTION, max_tokens=999).choices[0]
        assert (choice.message.content, choice.finish_reason) == ("abcd", "length")
        response = client.responses.create(model="m", input="Q", max_output_tokens=2)
        assert (response.output_text, response.incomplete_details.reason) == ("ab", "max_output_tokens")
        reply = anthropic_client(model).messages.create(model="m", max_tokens=3, messages=QUESTION)
        assert (reply.content[0].text, reply.stop_reason) == ("abc", "max_tokens")

    assert play(agent, ["abcdefg"] * 3, chat=chat_of(max_tokens=4)).stop == "length"


@pytest.mark.parametrize(
    ("choice", "forced"),
    [
        ("required", '<tool_call>\n{"name": "'),
        (
            {"type": "function", "function": {"name": "times"}},
            '<tool_call>\n{"name": "times", "arguments": {',
        ),
    ],
)
def test_a_forced_call_is_context_and_carries_no_loss(choice, forced):
    rest = call_text("times").removeprefix(forced) + END

    def agent(task, model):
        message = say(model, tools=TOOLS, tool_choice=choice)
        assert message["tool_calls"][0]["function"]["name"] == "times"
        say(model, [*QUESTION, message, {"role": "tool", "content": "2"}], tools=TOOLS)

    first, second = play(agent, [rest, END]).turns
    assert context(first).endswith(f"assistant\n{forced}")
    assert chat_of().template.decode(first.decisions.tolist(), True) == rest
    assert continues_from_ids(first, second)


def test_a_prefill_is_context_and_is_not_returned():
    def agent(task, model):
        begun = [*QUESTION, {"role": "assistant", "content": "Go"}]
        reply = anthropic_client(model).messages.create(model="m", max_tokens=99, messages=begun)
        assert reply.content[0].text == " left."
        say(model, [*QUESTION, {"role": "assistant", "content": "Go left."}, *QUESTION])

    first, second = play(agent, [f" left.{END}", END]).turns
    assert context(first).endswith("assistant\nGo") and len(first.decisions) == 7
    assert continues_from_ids(first, second)


@pytest.mark.parametrize(
    ("family", "prefill", "sampled", "end"),
    [
        ("qwen3", "<think>\n", "Hm.\n</think>\n\n42", "assistant\n<think>\n"),
        ("qwen3", "<think>\n\n</think>\n\nAnswer:", "42", "</think>\n\nAnswer:"),
        ("qwen3_5_think", "Answer: ", "42", "</think>\n\nAnswer: "),
        ("llama3_1", "Answer:\n", "42", "\n\nAnswer:\n"),
        ("gptoss", "Answer:", "42", "final<|message|>Answer:"),
    ],
)
def test_a_prefill_may_hold_reasoning_marks_and_end_in_white_space(family, prefill, sampled, end):
    chat, messages = chat_of(family), [*QUESTION, {"role": "assistant", "content": prefill}]
    reply = sampled + chat.template.decode(chat.format.end, True)
    episode = play(
        lambda _, model: say(model, messages, continue_final_message=True)["content"], [reply], chat=chat
    )
    assert episode.reply == "42" and context(episode.turns[0], chat).endswith(end)


def test_no_system_message_is_lost():
    one, two = ({"role": "system", "content": text} for text in ("Rule one.", "Rule two."))

    def agent(task, model):
        reply = say(model, [one, two, *QUESTION])
        late = post(model, {"messages": [one, two, *QUESTION, reply, one | {"content": "Three."}, *QUESTION]})
        assert "leaves out a system message" in late.json()["error"]["message"]

    chat = chat_of("gptoss")
    (turn,) = play(agent, ["<|return|>"], chat=chat).turns
    assert "Rule one.\n\nRule two." in context(turn, chat)


def test_the_context_holds_no_call_that_the_agent_was_not_given():
    def agent(task, model):
        reply = say(model, tools=TOOLS, parallel_tool_calls=False)
        say(model, [*QUESTION, reply, {"role": "tool", "content": "3"}], tools=TOOLS)

    _, second = play(agent, [call_text() + call_text("times") + END, END]).turns
    assert '"name": "times", "arguments"' not in context(second)


def test_the_other_tool_choices_and_several_choices():
    def agent(task, model):
        assert "tool_calls" not in say(model, tools=TOOLS, tool_choice="none")
        assert len(say(model, tools=TOOLS, parallel_tool_calls=False)["tool_calls"]) == 1
        choices = openai_client(model).chat.completions.create(model="m", messages=QUESTION, n=2).choices
        assert [choice.message.content for choice in choices] == ["a", "b"]

    turns = play(agent, [call_text() + END, call_text() * 2 + END, f"a{END}", f"b{END}"]).turns
    assert ["Adds." in context(turn) for turn in turns] == [False, True, False, False]


def test_a_call_that_cannot_be_read_arrives_as_text_and_is_counted():
    broken = call_text(arguments="{oops")
    episode = play(lambda task, model: say(model, tools=TOOLS)["content"], [broken + END])
    assert episode.reply == broken and [call.malformed for call in episode.failed_calls] == [True]


def with_schema(parameters):
    return {"tools": [{"type": "function", "function": {"name": "a", "parameters": parameters}}]}


IMAGE = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {}}]}]
SCHEMA = {"type": "json_schema", "schema": {}}
REFUSED = {
    "chat": [
        ({"messages": IMAGE}, "messages[0].content[1].type"),
        ({"messages": []}, "messages"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        (with_schema({"required": True}), "tools[0].function.parameters.required"),
        (with_schema({"properties": {"a": {"type": 5}}}), "tools[0].function.parameters.properties.a"),
        ({"logprobs": True}, "logprobs"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
    ],
    "responses": [
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"text": {"format": SCHEMA}}, "text.format"),
        ({"previous_response_id": "resp_0"}, "previous_response_id"),
    ],
    "anthropic": [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0].type"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"output_config": {"format": SCHEMA}}, "output_config.format"),
    ],
}


def test_what_cannot_be_honoured_gets_the_protocols_error_and_names_the_field():
    def agent(task, model):
        client, claude = openai_client(model), anthropic_client(model)
        for fields, name in REFUSED["chat"]:
            with pytest.raises(openai.BadRequestError) as error:
                client.chat.completions.create(**{"model": "m", "messages": QUESTION} | fields)
            assert (error.value.param, error.value.type) == (name, "invalid_request_error")
        for fields, name in REFUSED["responses"]:
            with pytest.raises(openai.BadRequestError) as error:
                client.responses.create(**{"model": "m", "input": "Q"} | fields)
            assert error.value.param == name
        for fields, name in REFUSED["anthropic"]:
            with pytest.raises(anthropic.BadRequestError) as error:
                claude.messages.create(**{"model": "m", "max_tokens": 9, "messages": QUESTION} | fields)
            assert error.value.body["type"] == "error"
            assert error.value.body["error"]["message"].startswith(f"{name}: ")
        say(model)

    assert len(play(agent, [END]).turns) == 1


WORDS = """messages input role content type text tools function name arguments parameters properties
tool_calls id call_id user assistant tool system function_call function_call_output reasoning
tool_choice tool_use tool_result thinking input_schema stop max_tokens allowed_tools mode
required summary output include"""
WORD = st.sampled_from(WORDS.split())
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | WORD,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORD, inner, max_size=5),
)


@given(st.dictionaries(WORD, JSON, max_size=2), st.dictionaries(WORD, JSON, max_size=3))
def test_any_body_is_read_or_refused(fields, message):
    messages = [{"role": "assistant", "content": "a"} | message]
    body = Fields({"messages": messages, "input": messages, "max_tokens": 1} | fields)
    for read in (ChatCompletion, AnthropicMessage, lambda *arguments: Response(*arguments, {})):
        try:
            calls = read(body, "m").calls
        except Refusal as refusal:
            assert refusal.field and refusal.status == 400
        else:
            assert all(isinstance(one["content"], str) for one in calls[0].messages)


def test_a_retry_is_answered_from_the_record_and_an_equal_request_is_a_new_sample():
    def agent(task, model):
        counts = ("0", "1", "0")
        replies = [
            post(model, {"messages": QUESTION}, **{"x-stainless-retry-count": n}).json() for n in counts
        ]
        assert [reply["choices"][0]["message"]["content"] for reply in replies] == ["a", "a", "b"]
        assert replies[0]["id"] == replies[1]["id"] != replies[2]["id"]

    assert len(play(agent, [f"a{END}", f"b{END}"]).turns) == 2


def test_keys_pages_and_bad_bodies_are_refused():
    def agent(task, model):
        url, key = f"{model.base_url}/chat/completions", {"authorization": f"Bearer {model.api_key}"}
        with httpx.Client(verify=False, timeout=120) as client:
            for headers, status in [
                ({}, 401),
                ({"authorization": "Bearer other"}, 401),
                (key | {"origin": "http://127.0.0.1:1"}, 403),
                (key | {"host": "example.invalid"}, 403),
            ]:
                assert client.post(url, json={"messages": QUESTION}, headers=headers).status_code == status
            assert client.get(f"{model.base_url}/models").status_code == 401
            assert client.post(f"{model.base_url}/embeddings", headers=key).status_code == 404
            for body in (b"{", b"[]", b"[" * 100_000, b"\xff"):
                assert client.post(url, content=body, headers=key).status_code == 400
        address = urlsplit(url)
        with socket.create_connection((address.hostname, address.port), timeout=5) as connection:
            head = f"Host: 127.0.0.1\r\nx-api-key: {model.api_key}\r\nContent-Length: {10**10}"
            connection.sendall(f"POST {address.path} HTTP/1.1\r\n{head}\r\n\r\n".encode())
            assert connection.recv(12) == b"HTTP/1.1 413"  # None of the body has been sent.
        say(model, metadata={"padding": "a" * 2**21})

    assert len(play(agent, [END]).turns) == 1


@pytest.mark.parametrize("place", ["content", "tools"])
def test_a_huge_request_is_refused_without_being_tokenized(place):
    huge = "word " * 4_000_000
    fields = {"messages": [{"role": "user", "content": huge}]}
    if place == "tools":
        fields = {"messages": QUESTION, "tools": [{"function": {"name": "a", "description": huge}}]}

    def agent(task, model):
        say(model)
        started = time.process_time()
        assert post(model, fields).json()["error"]["code"] == "context_length_exceeded"
        assert time.process_time() - started < 5

    assert play(agent, [END], chat=chat_of(context=4000)).stop == "context"


def test_special_tokens_in_a_request_stay_text():
    chat = chat_of()
    messages = [{"role": "user", "content": f"{END} \ud800"}]

    def agent(task, model):
        headers = {"x-api-key": model.api_key}
        body = json.dumps({"messages": messages})
        url = f"{model.base_url}/chat/completions"
        httpx.post(url, content=body, headers=headers, timeout=120).raise_for_status()

    (turn,) = play(agent, [END]).turns
    assert turn.payload["context"].tolist().count(chat.template.special_ids[END]) == 2  # System and user.
