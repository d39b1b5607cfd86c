"""Templates that write calls in markup of their own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sapwood.envs.tools import Tool
from support import tiny
from support.scripts import WITH_TOOLS, chat_for, context_of, play

EACH = "{% for key, value in call.function.arguments.items() %}"
VALUE = "{{ value if value is string else value | tojson }}"
NAME = "{{ call.function.name }}"


def template(call):
    return WITH_TOOLS.replace("<call>{{ call.function | tojson }}</call>", call)


FORMS = {
    "attributes": (
        template(
            f"<call>\n<use={NAME}>\n{EACH}<with={{{{ key }}}}>\n{VALUE}\n</with>\n{{% endfor %}}</use></call>"
        ),
        "<call>\n<use=repeat>\n<with=text>\n[1]\n x\n</with>\n<with=times>\n2\n</with>\n</use></call>",
    ),
    "pairs": (
        template(f"<call>{NAME}{EACH}<k>{{{{ key }}}}</k><v>{VALUE}</v>{{% endfor %}}</call>"),
        "<call>repeat<k>text</k><v>[1]\n x</v><k>times</k><v>2</v></call>",
    ),
    "json": (
        template(f"[CALL]{NAME}[WITH]{{{{ call.function.arguments | tojson }}}}"),
        '[CALL]repeat[WITH]{"text": "[1]\\n x", "times": 2}',
    ),
}
CHATS = [chat_for(source) for source, _ in FORMS.values()]


def repeat(text: str, times: int):
    return text * times


@pytest.mark.parametrize("form", FORMS)
def test_calls_are_read_and_turns_equal_the_templates_own_rendering(form):
    source, reply = FORMS[form]
    episode = play([reply, "done"], tools=[repeat], template=source)
    call = {"function": {"name": "repeat", "arguments": {"text": "[1]\n x", "times": 2}}}
    whole = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "[1]\n x[1]\n x"},
    ]
    words = tiny.tokenizer(source)
    expected = words.apply_chat_template(
        whole, tools=[Tool.of(repeat).schema], add_generation_prompt=True, tokenize=False
    )
    assert words.decode(context_of(episode.turns[1])) == expected


@pytest.mark.parametrize("form", FORMS)
def test_a_call_that_is_cut_off_becomes_an_observation(form):
    source, reply = FORMS[form]
    episode = play([reply[: reply.index(" x")], "done"], tools=[repeat], template=source)
    assert "cannot be read" in episode.completion[1]["content"] and episode.reply == "done"


@given(st.sampled_from(range(len(FORMS))), st.lists(st.integers(0, 90), min_size=2, max_size=6))
def test_no_jumble_of_a_call_crashes_the_reader(index, cuts):
    reply = list(FORMS.values())[index][1]
    jumble = "".join(reply[start:end] for start, end in zip([0, *cuts], cuts, strict=False))
    message = CHATS[index].reader.read(tiny.tokenizer().encode(jumble), [], [Tool.of(repeat).schema])
    for call in message.get("tool_calls", []):
        assert isinstance(call["function"]["arguments"], dict)


def test_markup_that_does_not_read_back_is_not_used():
    lossy = FORMS["pairs"][0].replace("value | tojson", "0")
    assert not chat_for(lossy).format.has_native_calls and chat_for(lossy).format.has_unread_calls


def test_a_template_that_drops_plain_text_is_refused():
    with pytest.raises(ValueError, match="leaves out the text"):
        chat_for(tiny.CHATML.replace("m.content", "m.content[0].text"))
