"""ShareGPT, Alpaca and preference data, as they are published."""

import pytest

from sapwood.config.reading import read_recipe
from sapwood.data.demonstrations import conversations
from sapwood.data.prompts import unwrapped_prompt
from sapwood.data.tasks import DataConfig, load_tasks, to_task
from sapwood.errors import BadInput
from sapwood.trainer.score import score_file


def said(role, text):
    return {"role": role, "content": text}


def shared(*turns):
    return [{"from": name, "value": text} for name, text in turns]


def sides(row, pairs=False, **options):
    """For each conversation, each trained reply with the texts that come before it."""
    config = DataConfig(**options)
    return [
        [([one["content"] for one in seen], reply["content"]) for seen, reply in exchanges]
        for exchanges in conversations(to_task("row", row, config), config, pairs)
    ]


def warnings_of(rows, **options):
    return load_tasks(DataConfig(train=rows, eval_fraction=0, **options)).warnings


TALK = shared(("system", "Be brief."), ("human", "2+2?"), ("gpt", "4"), ("human", "Twice?"), ("gpt", "8"))
PLAIN = [
    said("system", "Be brief."),
    *(said("user", "2+2?"), said("assistant", "4"), said("user", "Twice?"), said("assistant", "8")),
]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"conversations": TALK}, {}),
        ({"Conversation": PLAIN}, {}),
        ({"messages": TALK}, {}),
        ({"task": "sums", "conversations": TALK}, {}),
        ({"talk": TALK}, {"prompt": "talk"}),
        ({"conversations": TALK[1:], "system": "Be brief."}, {"prompt": "conversations"}),
        ({"conversations": {key: [one[key] for one in TALK] for key in ("from", "value")}}, {}),
        ({"instruction": "Twice?", "output": "8", "system": "Be brief.", "history": [["2+2?", "4"]]}, {}),
        ({"messages": PLAIN[3:], "history": PLAIN[:3]}, {}),
        ({"messages": PLAIN, "history": [["2+2?", "4"]], "system": "Be brief."}, {}),
        ({"question": "Twice?", "answer": "8", "system_prompt": "Be brief.", "history": TALK[1:3]}, {}),
    ],
)
def test_every_form_of_a_conversation_gives_the_same_task_and_targets(row, options):
    task = to_task("row", row, DataConfig(**options))
    assert (task.prompt, task.answer) == (PLAIN[:-1], "8")
    assert sides(row, **options) == [[(["Be brief.", "2+2?"], "4"), (["Twice?"], "8")]]
    assert warnings_of([row], **options) == []


def test_a_conversation_replaces_a_text_prompt_only_if_it_holds_it():
    assert sides({"prompt": "2+2?", "conversations": TALK})[0][-1] == (["Twice?"], "8")
    row = {"question": "Who is right?", "conversations": TALK, "answer": "Both"}
    assert sides(row) == [[(["Who is right?"], "Both")]]
    assert "does not see `conversations`" in warnings_of([row])[0]
    assert to_task("row", {"text": "Sum up.", "conversation": ["Hi", "Ho"]}, DataConfig()).prompt == "Sum up."


@pytest.mark.parametrize(
    "turns",
    [
        [("function_call", '<think>Both.</think>[{"name": "f", "arguments": {"x": 1}}, {"name": "g"}]')],
        [
            (
                "function_call",
                '<think>\nBoth.\n</think>\n<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}</tool_call>'
                '\n<tool_call>{"name": "g", "arguments": {}}</tool_call>',
            )
        ],
        [
            ("tool_call", '<think>Both.</think>{"name": "f", "parameters": {"x": 1}}'),
            ("tool_call", {"name": "g"}),
        ],
    ],
)
def test_function_call_and_observation_turns(turns):
    row = {"conversations": shared(("human", "Go"), *turns, ("observation", {"ok": True}), ("gpt", "Done"))}
    calls = [{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}]
    reply = said("assistant", "") | {
        "reasoning_content": "Both.",
        "tool_calls": [{"type": "function", "function": call} for call in calls],
    }
    assert to_task("row", row, DataConfig()).prompt == [
        said("user", "Go"),
        reply,
        said("tool", '{"ok": true}'),
    ]


def test_alpacas_input_follows_the_instruction_in_the_rows_that_have_one():
    inputs = ["", None, float("nan"), "cat", 0]
    sets = load_tasks(
        DataConfig(train=[{"instruction": "Spell", "Input": one} for one in inputs], eval_fraction=0)
    )
    assert [task.prompt for task in sets.train] == ["Spell", "Spell", "Spell", "Spell\n\ncat", "Spell\n\n0"]
    assert sets.warnings == []
    assert to_task("row", {"instruction": "", "input": "cat"}, DataConfig()).prompt == "cat"


@pytest.mark.parametrize(("instructions", "held_out"), [(1, 5), (2, 25)])
def test_rows_are_split_by_their_instruction_or_if_there_is_one_by_their_inputs(instructions, held_out):
    rows = [{"instruction": f"Do {n % instructions}", "input": f"word {n}"} for n in range(50)]
    sets = load_tasks(DataConfig(train=rows))
    assert (len(sets.train), len(sets.held_out["held_out"]), sets.warnings) == (50 - held_out, held_out, [])


def test_the_history_comes_after_the_examples_and_rewards_still_get_text():
    row = {"prompt": "c", "history": [["a", "b"]], "system": "s", "answer": "d"}
    examples = [{"user": "u", "assistant": "v"}]
    assert sides(row, examples=examples) == [[(["s", "u", "v", "a"], "b"), (["c"], "d")]]
    assert unwrapped_prompt(to_task("row", row, DataConfig())) == "c"
    assert to_task("row", row, DataConfig(prompt="{system} {history[0][0]} {prompt}")).prompt == "s a c"


def test_the_same_words_after_another_history_are_no_overlap():
    train, held_out = ([{"prompt": "Why?", "history": [[topic, "Yes"]]}] for topic in ("Rain", "Snow"))
    assert load_tasks(DataConfig(train=train, eval=held_out)).warnings == []
    assert "also occurs in training" in load_tasks(DataConfig(train=train, eval=train)).warnings[0]


@pytest.mark.parametrize(
    ("row", "options", "name"),
    [
        ({"question": "q", "context": "Ada came."}, {}, "context"),
        ({"question": "q", "context": "Ada came."}, {"prompt": "question"}, "context"),
        ({"messages": [said("user", "q")], "documents": [{"text": "Ada came."}]}, {}, "documents"),
        ({"question": "q", "instruction": "Answer in French."}, {}, "instruction"),
        ({"instruction": "q", "input": "cat"}, {"prompt": "instruction"}, "input"),
        ({"question": "q", "system": "Own"}, {"system": "Other"}, "system"),
        ({"messages": PLAIN, "system": "Other"}, {}, "system"),
        ({"question": "q", "system": "Own"}, {"chat": False}, "system"),
        ({"question": "q", "history": "Smokes."}, {"prompt": "{question}"}, "history"),
    ],
)
def test_a_column_that_is_left_out_is_reported_once_whichever_rows_have_it(row, options, name):
    (warning,) = warnings_of([{**row, name: ""}, row, row], **options)
    assert warning.startswith("data.train row 2 (and 1 more): ") and f"does not see `{name}`" in warning


def test_held_out_rows_are_looked_at_too_and_columns_that_are_shown_pass():
    train = [{"question": "Red or blue?", "choices": ["Red", "blue"]}]
    (warning,) = load_tasks(DataConfig(train=train, eval=[{"question": "q", "passage": "Ada"}])).warnings
    assert warning.startswith("data.eval row 1: ")


START = "\n\nHuman: Tea?\n\nAssistant: Yes.\n\nHuman: Milk?\n\nAssistant:"
TRANSCRIPTS = {"chosen": f"{START} Just a drop.", "rejected": f"{START} Just a dram."}


@pytest.mark.parametrize("options", [{}, {"prompt": "chosen"}])
def test_a_transcript_is_cut_before_its_last_reply(options):
    turns = ["Tea?", "Yes.", "Milk?"]
    assert sides(TRANSCRIPTS, True, **options) == [[(turns, "Just a drop.")], [(turns, "Just a dram.")]]
    as_text = sides(TRANSCRIPTS, True, chat=False, **options)
    assert as_text == [[([START], " Just a drop.")], [([START], " Just a dram.")]]
    assert to_task("row", TRANSCRIPTS, DataConfig(chat=False, **options)).prompt == START


@pytest.mark.parametrize(
    ("start", "chosen", "rejected", "is_guess"),
    [
        ("The sky is", " grey.", " green.", True),
        ("The sky is", " blue", " blue today", True),
        ("Add 1 and 2.\n", "It is 3.", "It is 33.", True),
        ("天是什么颜色。", "是蓝色", "是绿色", True),
        ("Q: 1+2?\nA:", " It is 3", " It is 4", False),
        ("[INST] 1+2? [/INST]", " Easy.\nAnswer: 3", " Easy.\nAnswer: 4", False),
        ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "Hi you", "Hi yourself", False),
        ("Human: Hi\nAssistant:", " Hello", " ", False),
    ],
)
def test_other_texts_are_cut_at_a_mark_a_line_or_a_word(start, chosen, rejected, is_guess):
    row = {"chosen": start + chosen, "rejected": start + rejected}
    assert sides(row, True, chat=False) == [[([start], chosen)], [([start], rejected)]]
    assert ["nothing marks" in one for one in warnings_of([row], chat=False)] == [True] * is_guess


GOOD, BAD = shared(("gpt", "8"), ("gpt", "9"))


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": TALK[:-1], "chosen": GOOD, "rejected": BAD},
        {"chosen": [*TALK[:-1], GOOD], "rejected": [*PLAIN[:-1], BAD]},
        {"system": "Be brief.", "chosen": [*TALK[1:-1], GOOD], "rejected": [*TALK[1:-1], BAD]},
        {
            "system": "Be brief.",
            "history": [["2+2?", "4"]],
            "question": "Twice?",
            "chosen": 8,
            "rejected": "9",
        },
        {
            "system": "Be brief.",
            "prompt": "Twice?",
            "chosen": "Human: 2+2?\n\nAssistant: 4\n\nHuman: Twice?\n\nAssistant: 8",
            "rejected": "Human: 2+2?\n\nAssistant: 4\n\nHuman: Twice?\n\nAssistant: 9",
        },
    ],
)
def test_only_the_replies_that_differ_are_compared(row):
    turns = ["Be brief.", "2+2?", "4", "Twice?"]
    assert sides(row, True) == [[(turns, "8")], [(turns, "9")]]


def test_replies_that_begin_alike_stay_whole_beside_their_prompt():
    row = {"prompt": "Write a scene.", **TRANSCRIPTS}
    assert sides(row, True)[0] == [(["Write a scene."], TRANSCRIPTS["chosen"])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": "Yes", "rejected": "Yeah"}, "do not begin with the same one"),
        ({"chosen": f"{START} a", "rejected": f"{START} b".replace("Tea", "Coffee")}, "the same prompt"),
        ({"conversations": shared(("humna", "Hi"))}, "message 1 .* did you mean `human`"),
        ({"conversations": [{"speaker": "Ann"}]}, "`conversations` must list messages"),
        ({"conversations": shared(("human", "a"), ("function_call", "f(1)"))}, "a tool call .*message 2"),
    ],
)
def test_bad_rows(row, message):
    with pytest.raises(BadInput, match=f"^row: .*{message}"):
        to_task("row", row, DataConfig())


def test_conversations_are_scored_and_a_reply_is_not_its_own_reference():
    rows = [
        {"conversations": TALK[:-1], "completion": BAD, "answer": "8"},
        {"conversations": TALK[:-1], "completion": '[{"from": "gpt", "value": "8"}]', "answer": "8"},
        {"conversations": TALK, "answer": "8"},
        {"conversations": TALK, "answer": "9"},
    ]
    recipe = read_recipe(None, rewards=["exact"])
    assert [episode.reward for episode in score_file(recipe, rows)] == [0, 1, 1, 0]
    with pytest.raises(BadInput, match="answer"):
        list(score_file(recipe, [{"conversations": TALK}]))
