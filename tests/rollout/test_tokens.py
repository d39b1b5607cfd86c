import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sapwood
from sapwood.episode import Stop, Task
from sapwood.errors import BadInput
from support import tiny
from support.batches import plain_scores, policy_for
from support.scripts import WITH_TOOLS, chat_for, context_of, play

WORDS = tiny.tokenizer()
STRIPPING = tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]")
TRIMMING = tiny.CHATML.replace("m.content", "m.content | trim")


def ids(text):
    return WORDS.encode(text)


def user(text):
    return [{"role": "user", "content": text}]


def echo(text: str):
    return text


class Talk:
    async def reset(self, task):
        return None

    async def step(self, action):
        return sapwood.Step("more")


def test_an_unusual_split_stays_in_every_later_context():
    pieces = [*ids("t"), *ids("h"), *ids("e"), *ids("<echo>x</echo>")]
    assert pieces != ids("the<echo>x</echo>")
    turns = play([pieces, pieces, pieces, "done"], tools=[echo]).turns
    assert [turn.decisions.tolist() for turn in turns[:3]] == [pieces] * 3
    for turn, following in itertools.pairwise(turns):
        between = ids("<|end|>\n<|start|>user\n<result>x</result><|end|>\n<|start|>assistant\n")
        assert context_of(following) == context_of(turn) + pieces + between


def test_turns_equal_the_templates_own_rendering():
    turns = play(["one", "two"], env=Talk, max_turns=2).turns
    whole = [*user("Q"), {"role": "assistant", "content": "one"}, *user("more")]
    assert context_of(turns[1]) == ids(
        WORDS.apply_chat_template(whole, add_generation_prompt=True, tokenize=False)
    )


def test_native_calls_equal_the_templates_own_rendering():
    episode = play(
        ['<call>{"name": "echo", "arguments": {"text": "hi"}}</call>', "done"],
        tools=[echo],
        template=WITH_TOOLS,
    )
    call = {"function": {"name": "echo", "arguments": {"text": "hi"}}}
    whole = [
        *user("Q"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "hi"},
    ]
    text = WORDS.decode(context_of(episode.turns[1]))
    assert '"name": "echo"' in text.partition("<|end|>")[0]
    assert text.partition("<|end|>\n")[2] == tiny.tokenizer(WITH_TOOLS).apply_chat_template(
        whole, add_generation_prompt=True, tokenize=False
    )


def test_a_template_that_drops_reasoning_starts_a_new_segment(models):
    episode = play(["<think>a</think>one", "<think>b</think>two"], env=Talk, max_turns=2, template=STRIPPING)
    assert WORDS.decode(context_of(episode.turns[1])).count("assistant\none<|end|>") == 1
    assert episode.turns[0].decisions.tolist() == ids("<think>a</think>one<|end|>")
    policy = policy_for(models())
    learned = policy.score(policy.pack([episode])[0]).logprobs
    assert learned.tolist() == pytest.approx(
        plain_scores(tiny.plain_model(models()), episode).tolist(), abs=1e-4
    )


def test_a_template_that_only_trims_keeps_the_sampled_ids():
    first, second = play([" one \n"], env=Talk, max_turns=2, template=TRIMMING).turns
    assert context_of(second)[: len(context_of(first)) + 7] == context_of(first) + ids(" one \n<|end|>")


def test_tool_output_carries_no_loss_even_if_it_looks_like_a_reply(models):
    episode = play(["<echo>MARK</echo>", "MARK"], tools=[echo])
    (pack,) = policy_for(models()).pack([episode])
    assert WORDS.decode(pack.inputs.chosen) == "<echo>MARK</echo><|end|>MARK<|end|>"
    assert WORDS.decode(pack.inputs.tokens).count("MARK") == 3


@pytest.mark.parametrize(
    ("template", "text", "use_template"),
    [
        ("<|bos|>" + tiny.CHATML, "hi", True),
        (None, "hi", True),
        (None, "<|bos|>hi", True),
        (tiny.CHATML, "<|bos|>hi", False),
        (tiny.CHATML, "hi", False),
    ],
)
def test_there_is_exactly_one_bos(template, text, use_template):
    prompt = chat_for(template, adds_bos=True, use_template=use_template).prompt_ids(user(text), [])
    assert prompt[0] == tiny.BOS and prompt.count(tiny.BOS) == 1
    assert WORDS.decode(prompt).count("<|bos|>") == 1


@given(
    st.lists(st.sampled_from([*tiny.SPECIAL, "<|", "end|>", "a", " ", "\n", "é"]), min_size=1).map("".join)
)
def test_text_from_users_and_tools_never_becomes_a_special_token(text):
    def leak():
        return text

    episode = play(["<leak></leak>", "done"], Task("row", text), tools=[leak])
    context = context_of(episode.turns[1])
    assert [token for token in context if token < 3] == [tiny.START, tiny.END] * 3 + [tiny.START]
    assert WORDS.decode(context).count(text) >= 2


def test_a_reply_that_reaches_its_cap_is_kept():
    episode = play(["abcdefg"], max_tokens=4)
    assert (episode.stop, episode.turns[0].decisions.tolist(), episode.reply) == (
        Stop.LENGTH,
        ids("abcd"),
        "abcd",
    )


def test_the_templates_end_token_stops_a_reply_even_if_the_model_does_not_list_it():
    assert chat_for(tiny.CHATML.replace("<|end|>", "<|bos|>")).format.stop_ids == {tiny.END, tiny.BOS}


def test_a_long_prompt_is_refused_with_its_row_and_a_short_one_is_untouched():
    tasks = [(Task(f"row {number}", "x" * (300 if number == 900 else 5)), []) for number in range(1000)]
    with pytest.raises(BadInput, match=r"^row 900 \(319 tokens\).*leaves 100"):
        chat_for(context=300).check_prompts(tasks)
    chat_for(context=519).check_prompts(tasks)
    assert chat_for(context=300).prompt_ids(user("x"), []) == chat_for().prompt_ids(user("x"), [])


def test_a_row_that_the_template_refuses_is_named():
    strict = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + tiny.CHATML
    )
    with pytest.raises(BadInput, match=r"row 2.*no system"):
        chat_for(strict).check_prompts(
            [(Task("row 1", "a"), []), (Task("row 2", [{"role": "system", "content": "a"}, *user("b")]), [])]
        )


@pytest.mark.parametrize("template", [tiny.CHATML, WITH_TOOLS])
def test_each_prompt_shows_only_its_own_rows_tools(template):
    for own, other in (("city", "ticker"), ("ticker", "city")):
        schema = {"name": "look", "parameters": {"type": "object", "properties": {own: {"type": "string"}}}}
        shown = WORDS.decode(
            context_of(
                play(["hi"], Task("row", "Q", columns={"tools": [schema]}), template=template).turns[0]
            )
        )
        assert own in shown and other not in shown


def test_a_model_without_a_template_can_hold_a_conversation():
    turns = play(["one"], env=Talk, max_turns=2, template=None).turns
    assert WORDS.decode(context_of(turns[1])) == "Qone<|end|>\n\nUser: more\n\nAssistant:"


def test_template_options_reach_the_template():
    chat = chat_for("{% if quiet %}shh{% endif %}" + tiny.CHATML, template_options={"quiet": True})
    assert WORDS.decode(chat.prompt_ids(user("x"), [])).startswith("shh")
