"""Every chat template that TRL ships, against the template's own rendering."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import pytest

import sapwood
from sapwood.envs.tools import Tool
from sapwood.episode import Stop, Task
from support.templates import NAMES, chat_of, play, source_of, tokenizer_for

THINK = ("<think>", "</think>")
JSON, TAGGED, PYTHON, TAGS = "JSON", "a tag for each argument", "Python calls", "Sapwood's tags"


@dataclass(frozen=True)
class Family:
    """What was read from the templates by eye, for the trials to be checked against."""

    title: str
    names: str
    marks: tuple[str, str] | None
    calls: str
    answer: str = ""  # the mark that opens an answer


FAMILIES = [
    Family("Cohere", "cohere2?", None, TAGS),
    Family("DeepSeek V3", "deepseekv3_v[34]", None, TAGS),
    Family("DeepSeek R1, V3.1 and V3.2", r"deepseek(v3|_r1_distill)(_v[256])?", THINK, TAGS),
    Family("DeepSeek V4.1", r"deepseekv4.*", THINK, TAGGED),
    Family("Gemma 1 to 3", "gemma3?", None, TAGS),
    Family(
        "Gemma 4", r"gemma4.*|diffusion_gemma", ("<|channel>thought", "<channel|>"), "name, then an object"
    ),
    Family("GLM 4.5 to 5.3", "glm.*", THINK, TAGGED),
    Family(
        "gpt-oss",
        "gptoss",
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        "name, then JSON",
        "<|channel|>final<|message|>",
    ),
    Family(
        "Inkling",
        "inkling",
        ("<|content_thinking|>", "<|end_message|><|message_model|>"),
        JSON,
        "<|content_text|>",
    ),
    Family("Laguna", "laguna.*", THINK, TAGGED),
    Family("LFM2, first templates", "lfm2(_v3)?", None, TAGS),
    Family("LFM2", "lfm2_v2", None, PYTHON),
    Family("LFM2.5", "lfm2_2_5.*", THINK, PYTHON),
    Family("Llama 3", "llama3|llama3_1_v2", None, TAGS),
    Family("Llama 3.1 and 3.2", "llama3_[12]", None, JSON),
    Family("Mistral, first templates", r"mistral(_v\d)?", None, TAGS),
    Family(
        "Mistral Medium 3.5 and Large 4",
        "mistral_(large|medium).*",
        ("[THINK]", "[/THINK]"),
        "name, then JSON",
    ),
    Family(
        "Muse", "muse.*", ("to=self<|message|>", "<|eom|><|start|>assistant"), TAGGED, " to=user<|message|>"
    ),
    Family("Nemotron 3", "nemotron.*", THINK, TAGGED),
    Family("OLMo 3 Instruct", "olmo3_instruct.*", None, PYTHON),
    Family("OLMo 3 Think", "olmo3_think.*", THINK, TAGS),
    Family("Phi 3 and 4", "phi.*", None, TAGS),
    Family("Qwen2, Qwen2.5-VL and SmolLM2", "qwen2(_base|_5_vl)?|smollm2|smolvlm_v2", None, TAGS),
    Family(
        "Qwen2.5, Qwen3-Instruct and Qwen3-VL", "qwen2_5(_base|_v2)?|qwen3_(vl|instruct_2507)", None, JSON
    ),
    Family("Qwen3", "qwen3(_v2|_thinking_2507|_instruct_2507_v2)?", THINK, JSON),
    Family("Qwen3-Coder", "qwen3_coder.*", None, TAGGED),
    Family("Qwen3.5 to 3.8", r"qwen3_\d.*", THINK, TAGGED),
]
REFUSED = "idefics[23]|llava_next|smolvlm"  # they read a message only as a list of parts


def _matches(pattern, name):
    return re.fullmatch(pattern, name.removesuffix("_training"))


FOLLOWED = [name for name in NAMES if not _matches(REFUSED, name)]
QUESTION = {"role": "user", "content": "Which way?"}
THOUGHT = "North is 42, or is it"
ARGUMENTS = {"code": "007", "note": "Say <think> & 1 < 2,\n  then go", "stops": [1, 2], "fast": True}


def route(code: str, note: str, stops: list[int], fast: bool = False) -> str:
    """Plans a route.

    Args:
        code: The route's code.
        note: For the driver.
        stops: Where to stop.
        fast: Whether to hurry.
    """
    route.calls.append({"code": code, "note": note, "stops": stops, "fast": fast})
    return "Planned"


class Case:
    def __init__(self, name):
        self.family = next((one for one in FAMILIES if _matches(one.names, name)), None)
        if self.family is None:
            pytest.skip(f"{name} came with a later TRL, and is not in the table yet")
        self.words = tokenizer_for(source_of(name))
        self.chat = chat_of(self.words)
        self.marks = self.family.marks or THINK
        self.prompt = self.render([QUESTION])
        self.opened = self.prompt.rstrip().endswith(self.marks[0])
        self.closed = self.prompt.rstrip().endswith(self.marks[1]) and not self.family.answer
        self.end = self.words.decode(self.chat.format.end)

    def render(self, messages, tools=None, prompt=True):
        return self.words.apply_chat_template(messages, tools, add_generation_prompt=prompt, tokenize=False)

    def reply(self, message, tools=None):
        """The template's own text for it, if that goes on from the template's own prompt."""
        prompt, whole = self.render([QUESTION], tools), self.render([QUESTION, message], tools, False)
        return whole.removeprefix(prompt) if whole.startswith(prompt) else None

    def thinking(self, thought):
        return ("" if self.opened else self.marks[0]) + thought

    def text(self, ids):
        return self.words.decode(ids)


case_of = lru_cache(None)(Case)
# The scope runs all tests of one template in a row, while transformers still has it compiled.
each_template = pytest.mark.parametrize("name", FOLLOWED, scope="module")


def says(content, thought=None, **more):
    fields = {"reasoning_content": thought, "thinking": thought} if thought else {}
    return {"role": "assistant", "content": content, **fields, **more}


class OneMore(sapwood.Env):
    async def step(self, action):
        return sapwood.Step("And then?")


@pytest.mark.parametrize("name", sorted({*NAMES} - {*FOLLOWED}))
def test_a_template_that_cannot_be_followed_is_refused_with_the_reason(name):
    with pytest.raises(ValueError, match="leaves out the text of a user's message"):
        chat_of(tokenizer_for(source_of(name)))


@each_template
def test_the_answer_is_graded_and_the_reasoning_is_not(name):
    case = case_of(name)
    reply = f"{case.thinking(THOUGHT)}{case.marks[1]}{case.family.answer}South"
    own = case.reply(says("South", THOUGHT))
    for text in (reply + case.end, *([own + case.end] if own and THOUGHT in own else [])):
        episode = play(case.chat, [text], Task("row", "Which way?", "South"), rewards={"exact": 1})
        assert (episode.answer.strip(), episode.reward, episode.stop) == ("South", 1, Stop.STOP)
        assert episode.turns[0].action["reasoning_content"] == THOUGHT


@each_template
def test_reasoning_that_is_cut_off_has_no_answer(name):
    case = case_of(name)
    for text in (case.thinking("South"), case.thinking("South") + case.end):
        episode = play(case.chat, [text], Task("row", "Which way?", "South"), rewards={"f1": 1})
        assert (episode.answer, episode.reward) == ("", 0)


@each_template
@pytest.mark.parametrize("given", ["plain", "field", "inline"])
def test_a_supervised_target_is_one_well_formed_reply(name, given):
    case = case_of(name)
    message = {
        "plain": says("South"),
        "field": {**says("South"), "reasoning_content": THOUGHT},
        "inline": says(f"<think>\n{THOUGHT}\n</think>\n\nSouth"),
    }[given]
    case.chat.warnings.clear()
    (turn,) = case.chat.encode_demonstration([([QUESTION], message)], ())
    target = case.text(turn.decisions)
    assert case.text(turn.payload["context"]) == case.prompt and target.endswith(case.end)

    has_place = not case.closed and (case.family.marks or given == "inline")
    keeps_reasoning = given != "plain" and THOUGHT in target
    assert keeps_reasoning or not has_place or given == "plain"
    assert bool(case.chat.warnings) == (given != "plain" and not keeps_reasoning)
    own = case.reply(says("South", THOUGHT if keeps_reasoning else None))
    if own and (THOUGHT in own) == keeps_reasoning and (case.marks[1] in own or not case.opened):
        assert target == (own if case.end in own else own + case.end)[: len(target)]
    elif keeps_reasoning or case.opened:
        assert (target.count(case.marks[0]), target.count(case.marks[1])) == (not case.opened, 1)
    assert play(case.chat, [target]).answer.strip() == "South"


@each_template
def test_a_tool_turn(name):
    case, route.calls = case_of(name), []
    assert case.chat.format.syntax.name == case.family.calls
    call = {"id": "call00000", "type": "function", "function": {"name": "route", "arguments": ARGUMENTS}}
    schema = [Tool.of(route).schema]
    (demonstrated,) = case.chat.encode_demonstration([([QUESTION], says("", tool_calls=[call]))], schema)
    written = case.text(demonstrated.decisions)
    final = case.marks[1] * case.opened + case.family.answer + "South" + case.end
    episode = play(case.chat, [written, final], tools=[route])
    assert route.calls == [ARGUMENTS] and not episode.failed_calls
    assert episode.turns[0].decisions.tolist() == demonstrated.decisions.tolist()
    assert episode.answer.strip() == "South"
    if case.family.calls != TAGS:
        result = {"role": "tool", "tool_call_id": "call00000", "name": "route", "content": "Planned"}
        first, second = (case.text(turn.payload["context"]) for turn in episode.turns)
        expected = case.render([QUESTION, says("", tool_calls=[call]), result], [route])
        assert first == case.render([QUESTION], [route])
        assert second == expected or _without_empty_reasoning(case, second, expected)


def _without_empty_reasoning(case, ours, theirs):
    """A template may space an empty block in its history otherwise than it opens one in its prompt."""
    block = rf"{re.escape(case.marks[0])}\s*{re.escape(case.marks[1])}\s*"
    return case.opened and re.sub(block, "|", ours) == re.sub(block, "|", theirs)


@each_template
def test_a_call_inside_reasoning_does_nothing(name):
    case, route.calls = case_of(name), []
    call = {"type": "function", "function": {"name": "route", "arguments": {**ARGUMENTS, "note": "a"}}}
    schema = [Tool.of(route).schema]
    (turn,) = case.chat.encode_demonstration([([QUESTION], says("", tool_calls=[call]))], schema)
    draft = case.text([id_ for id_ in turn.decisions if id_ not in case.chat.format.stop_ids])
    reply = f"{case.thinking(draft.rpartition(case.marks[1])[2])}{case.marks[1]}{case.family.answer}South"
    episode = play(case.chat, [reply + case.end], tools=[route])
    assert (route.calls, episode.answer.strip()) == ([], "South")


@each_template
def test_the_next_turn_sees_what_the_template_keeps_of_the_last(name):
    case = case_of(name)
    thought = THOUGHT if case.family.marks and not case.closed else None
    (turn,) = case.chat.encode_demonstration([([QUESTION], says("South", thought))], ())
    reply = case.text(turn.decisions)
    context = case.text(play(case.chat, [reply] * 4, env=OneMore).turns[1].payload["context"])
    has_field = THOUGHT in case.render([QUESTION, says("a", thought)], None, False)
    inline = thought and case.marks == THINK and not has_field
    said = says(f"<think>\n{thought}\n</think>South") if inline else says("South", thought)
    expected = case.render([QUESTION, said, {"role": "user", "content": "And then?"}])
    assert "".join(context.split()) == "".join(expected.split())


def test_every_family_has_a_template():
    """Without one, the tests above would pass over the family in silence."""
    assert [one.title for one in FAMILIES if not any(_matches(one.names, name) for name in FOLLOWED)] == []


def test_the_docs_have_this_table():
    page = (Path(__file__).parents[2] / "docs" / "templates.md").read_text(encoding="utf-8")
    for family in FAMILIES:
        mark = f"`{family.marks[0]}`".replace("|", r"\|") if family.marks else "none"
        assert f"| {family.title} | {mark} | {family.calls} |" in page
