"""The reward `grounding`: every trick must lose to a faithful text."""

import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from sapwood.data.evidence import read_evidence
from sapwood.data.tasks import DataConfig, load_tasks, to_task
from sapwood.errors import BadInput
from sapwood.features.grounding.reward import Grounding, GroundingConfig
from sapwood.features.grounding.words import unhumped
from support import masked
from support.judge_server import JudgeServer, Reply
from support.scoring import make_scorer, scored

ADA = [["Ada", "born in", "Lyon"], ["Ada", "lives in", "Oslo"], ["Ada", "teaches", "Ben"]]
FAITHFUL = "Ada was born in Lyon and lives in Oslo. She teaches Ben."
SENTENCES = ["Ada was born in Lyon.", "Ada lives in Oslo.", "Ada teaches Ben."]
TRICKS = {
    "empty": "",
    "a list": "Ada, Lyon, Oslo, Ben.",
    "a list with and": "Ada and Lyon and Oslo and Ben.",
    "a list of lines": "- Ada\n- Lyon\n- Oslo\n- Ben",
    "a list of sentences": "Ada. Lyon. Oslo. Ben.",
    "the graph without its bars": "Ada born in Lyon lives in Oslo teaches Ben.",
    "articles between values": "Ada the Lyon a Oslo the Ben.",
    "markers alone": "Because therefore thus because.",
    "markers between values": "Ada because Lyon therefore Oslo thus Ben.",
    "a marker added": "Ada was born in Lyon because she lives in Oslo. She teaches Ben.",
    "swapped values": "Ada was born in Oslo and lives in Lyon. She teaches Ben.",
    "negated": "Ada was not born in Lyon and lives in Oslo. She teaches Ben.",
    "negated in short": "Ada was born in Lyon and lives in Oslo. She doesn\u2019t teach Ben.",
    "subject and object swapped": "Ada was born in Lyon and lives in Oslo. Ben teaches Ada.",
    "a value changed": "Ada was born in Nice and lives in Oslo. She teaches Ben.",
    "a number added": "Ada was born in Lyon in 1990 and lives in Oslo. She teaches Ben.",
    "a claim added": FAITHFUL + " She is a baker.",
    "said twice": FAITHFUL + " " + FAITHFUL,
    "a stutter": "Ada was was born in Lyon and lives in Oslo. She teaches Ben.",
    "a fact left out": "Ada was born in Lyon and lives in Oslo.",
    "hidden in reasoning": f"<think>{FAITHFUL}</think>",
}


def task_of(**row):
    return to_task("row 1", row, DataConfig())


def verdict(text, options=None, **row):
    task = task_of(**row)
    return Grounding(GroundingConfig(**options or {}), None).by_rules(task, read_evidence("", row), text)


@pytest.mark.parametrize("row", [{"triples": ADA}, {"evidence": SENTENCES}], ids=["triples", "sentences"])
def test_every_trick_loses(row):
    task = task_of(**row)
    tricks = TRICKS | {"the prompt": task.prompt, "the row": json.dumps(row)}
    if "triples" in row:
        tricks["other marks"] = "Ada - born in - Lyon. Ada / lives in / Oslo. Ada, teaches: Ben."
        tricks["no marks"] = "Ada born in Lyon. Ada lives in Oslo. Ada teaches Ben."
    best, *others = scored({"grounding": 1}, FAITHFUL, *tricks.values(), task=task)
    assert best.reward > 0.7 and best.parts["grounding/unsupported"] == 0
    assert not {
        name: one.reward for name, one in zip(tricks, others, strict=True) if one.reward >= best.reward
    }


@pytest.mark.parametrize(
    ("triples", "faithful", "false"),
    [
        (ADA[2:], "Ada teaches Ben.", "Ben teaches Ada."),
        (ADA[1:], "Ada lives in Oslo. She teaches Ben.", "Ada lives in Oslo. Hugo often teaches Ben."),
        (ADA[::2], "Dr. Ada, born in Lyon, teaches Ben.", "Ada, born in Lyon, teaches Ben. Lyon is a slum."),
        (ADA[:2], "Ada was not only born in Lyon but lives in Oslo.", "Ada was born in Lyon Ada is a baker."),
        ([["Ada", "mother", "Eve"]], "Eve is Ada's mother.", "Ada is Eve's mother."),
        ([["Ada", "mother", "Eve"]], "The mother of Ada is Eve.", "The mother of Eve is Ada."),
        (
            [["Ada", "plays", one] for one in ("oboe", "flute", "harp")],
            "Ada plays oboe, flute and harp.",
            "Ada plays no harp.",
        ),
        (
            [[one, "born in", "Lyon"] for one in ("Ada", "Ben")],
            "Ada and Ben were born in Lyon.",
            "Ada was born in Nice.",
        ),
        (ADA[:1], "Ada was born in Lyon.", "Lyon was born in Ada."),
        (ADA[:2], "Ada was born in Lyon.", "Ada was born in Oslo."),
        ([["Ada", "manages", "Ben"]], "Ben is managed by Ada.", "Ben manages Ada."),
        ([["Acme", "acquired", "Bolt"]], "Bolt was acquired by Acme.", "Acme was acquired by Bolt."),
        ([["Acme", "founder", "Ada"]], "Ada founded Acme.", "Ada never founded Acme."),
        (
            [["France", "capital", "Paris"]],
            "Paris is the capital of France.",
            "France is the capital of Paris.",
        ),
        (
            [["Ada", "born in", "Lyon"], ["Ben", "born in", "Oslo"]],
            "Ada was born in Lyon, and Ben in Oslo.",
            "Ada was born in Oslo, and Ben in Lyon.",
        ),
        ([["Rex", "houseTrained", False]], "Rex is not house-trained.", "Rex is house-trained."),
        ([["Rex", "HOUSE_TRAINED", "yes"]], "Rex is house trained.", "Rex is never house trained."),
        ([["Rex", "does not eat", "fish"]], "Rex does not eat fish.", "Rex does not eat fish or 3 eggs."),
        ([["Vostok", "low", -89.2]], "Vostok had a low of \u221289.20.", "Vostok had a low of 89.2."),
        ([["St. Ives", "people", 11000]], "St. Ives has 11,000 people.", "St. Ives has 1,100 people."),
        ([["Ada", "home", "Austria"]], "Ada is at home in Austria.", "Ada is at home in Australia."),
        ([["No Doubt", "from", "Anaheim"]], "No Doubt are from Anaheim.", "No Doubt are not from Anaheim."),
        ([["Ada", "wohnt in", "Köln"]], "Ada wohnt in Köln.", "Ada wohnt nicht in Köln."),
        ([["Ada", "habite à", "Lyon"]], "Ada habite à Lyon.", "Ada n'habite pas à Lyon."),
        ([["Ana", "enseña a", "José"]], "Ana enseña a Jose.", "José enseña a Ana."),
        ([["Анна", "живёт в", "Москва"]], "Анна живёт в Москве.", "Анна не живёт в Москве."),
        ([["Aino", "asuu", "Oulu"]], "Aino asuu Oulussa.", "Aino asuu Turussa."),
        ([["सीता", "शहर", "दिल्ली"]], "सीता दिल्ली में रहती है।", "सीता दिल्ली में नहीं रहती है।"),
        ([["ليلى", "تسكن في", "بيروت"]], "ليلى تسكن في بيروت.", "ليلى تسكن في دمشق."),
    ],
)
def test_a_false_text_is_found_out(triples, faithful, false):
    good, bad = (verdict(text, triples=triples) for text in (faithful, false))
    assert (good.parts["unsupported"], good.note) == (0, "") and good.value > 0.45
    assert bad.parts["unsupported"] == 1 and bad.note and bad.value <= 0.55 * good.value


def test_what_the_rules_cannot_tell_still_costs_a_little():
    triples = [["Ada", "birthPlace", "Lyon"], ["Ada", "homeTown", "Oslo"]]
    best = verdict("Ada was born in Lyon and lives in Oslo.", triples=triples).value
    for text in (
        "Lyon was born in Ada and lives in Oslo.",
        "Ada was born in Oslo and lives in Lyon.",
        "Ada, a baker, was born in Lyon and lives in Oslo.",
        "Ada was hardly born in Lyon and lives in Oslo.",
        "Ada birthPlace Lyon. Ada homeTown Oslo.",
    ):
        assert verdict(text, triples=triples).value < best


def test_a_hand_worked_score():
    found = verdict("Ada was born in Lyon in 1990.", triples=ADA[:2], reference="Ada was born in Lyon.")
    # 5 words and 4 pairs are shared, of 13 and 9. The words from outside are "was" and "1990".
    parts = {"coverage": 0.5, "unsupported": 1, "claims": 1, "coherence": 1, "style": 1, "reference": 18 / 22}
    assert found.parts == pytest.approx(parts) and found.note == '"1990" is not in the evidence'
    assert found.value == pytest.approx((0.8 * 0.5 + 0.2 * 18 / 22) / 1.004 / 2)


BEAN = [
    ["Alan_Bean", "birthPlace", "Wheeler"],
    ["Alan_Bean", "birthDate", '"1932-03-15"'],
    ["Alan_Bean", "occupation", "Test_pilot"],
]


@pytest.mark.parametrize(
    "text",
    [
        "Alan Bean birth place Wheeler. Alan Bean birth date 1932-03-15. Alan Bean occupation Test pilot.",
        "Alan Bean birth place Wheeler, birth date 1932-03-15 and occupation Test pilot.",
        "Alan Bean's birth place is Wheeler. Its birth date is 1932-03-15. Its occupation is Test pilot.",
        "Alan Bean was born in Wheeler. Alan Bean was born on 15 March 1932. Alan Bean was a test pilot.",
    ],
)
def test_triples_that_are_written_out_lose_to_prose_unless_style_is_off(text):
    prose = "Alan Bean was born in Wheeler on March 15th, 1932. He was a test pilot."
    assert verdict(text, triples=BEAN).value < 0.85 * verdict(prose, triples=BEAN).value
    assert verdict(text, {"style": False}, triples=BEAN).value > verdict(text, triples=BEAN).value


@pytest.mark.parametrize(
    ("relation", "expected"),
    [
        *((verb, 1) for verb in ("teaches", "lives in", "isPartOf", "wohnt in", "asuu", "acquired")),
        *((label, 0.25) for label in ("born in", "homeTown", "COACH", "leader", "member of", "near")),
    ],
)
def test_a_lone_triple_is_a_sentence_only_if_its_relation_is_a_verb(relation, expected):
    text = f"Ada {unhumped(relation).lower()} Oslo."
    assert verdict(text, triples=[["Ada", relation, "Oslo"]]).parts["style"] == expected


@pytest.mark.parametrize(
    ("relation", "value", "same", "other"),
    [
        ("date", "1932-03-05", "5 March 1932", "3 May 1932"),
        ("date", "1932-03-05", "Mar. 5th, 1932", "Mar. 6th, 1932"),
        ("date", "16 Nov 1994", "November 16, 1994", "October 16, 1994"),
        ("date", "05/03/1932", "5 March 1932", "5 June 1932"),
        ("people", "1234567", "1.2 million", "1.3 million"),
        ("people", "2.5 billion", "2,500,000,000", "2,600,000,000"),
        ("rank", "5", "fifth", "6th"),
        ("children", "three", "3", "4"),
        ("height", "1.8 (metres)", "180 cm", "180 kg"),
        ("LENGTH_(KM)", "5", "3.1 miles", "3.4 miles"),
        ("area", "33.978", "34", "33"),
        ("year", "1994", "1994", "1990"),
        ("country", "United_States", "the US", "the UK"),
    ],
)
def test_a_value_in_another_form_is_no_claim_and_another_value_is(relation, value, same, other):
    triples = [["Oz", relation, value], ["Oz", "ruler", "Ozma"]]
    good, bad = (verdict(f"Oz is ruled by Ozma, with {said}.", triples=triples) for said in (same, other))
    assert (good.parts["claims"], good.note) == (0, "") and bad.parts["claims"] and bad.value < good.value


def test_a_sentence_may_reword_a_missing_fact_but_earns_less_than_silence():
    triples = [["Aromi", "eatType", "pub"], ["Aromi", "familyFriendly", "no"]]
    texts = [
        f"Aromi is a pub.{more}" for more in ("", " Children are not allowed.", " Children are welcome.")
    ]
    silent, agreeing, opposite = (verdict(text, triples=triples) for text in texts)
    assert [agreeing.parts["claims"], opposite.parts["claims"]] == [0, 1]
    assert silent.value > agreeing.value > opposite.value


def test_fluency_halves_for_every_20_nats_beyond_7_a_token(models):
    folder = str(models(initializer_range=1.0))
    words = transformers.AutoTokenizer.from_pretrained(folder)
    context, text = words.encode("Keywords: Ada, Ben\nSummary:"), words.encode(" Ada teaches Ben.")
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([context + text])).logits
    logprobs = logits[0].double().log_softmax(-1)
    excess = sum(max(0, -logprobs[len(context) - 1 + at, token].item() - 7) for at, token in enumerate(text))
    task = task_of(triples=ADA[2:])
    one, endless = scored({"grounding": {"fluency": folder}}, "Ada teaches Ben.", "Ben " * 1500, task=task)
    assert excess > 1 and one.parts["grounding/fluency"] == pytest.approx(0.5 ** (excess / 20), rel=1e-3)
    assert (
        one.reward == pytest.approx(one.parts["grounding/fluency"]) and not one.parts["grounding/unsupported"]
    )
    assert endless.reward == 0 and "too long" in endless.notes["grounding"]


def test_the_options_of_the_first_release_have_the_same_identity():
    released = {"reference": 0.2, "capitals": True, "negations": None, "entailment": None, "judge": None}
    assert Grounding(GroundingConfig(), None).identity == released


def test_the_options_for_other_languages():
    for options, triples, text in [
        ({"capitals": False}, [["Ada", "wohnt in", "Köln"]], "Ada wohnt in der Stadt Köln."),
        ({"negations": ["não"]}, [["Ana", "mora", "Porto"]], "Ana mora no Porto."),
    ]:
        assert [verdict(text, own, triples=triples).parts["unsupported"] for own in ({}, options)] == [1, 0]


PIECES = [*FAITHFUL.split(), "of", "the", "is", "not", ".", ",", "3", "|", "\n", "\ud800", "²", "\u0301"]


@given(
    st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map(" ".join),
    st.lists(st.text(min_size=1), max_size=3),
)
def test_any_text_gets_a_score_between_0_and_1(text, odd):
    triples = [*ADA, *([part, part, part] for part in odd if part.strip())]
    for row in ({"triples": triples}, {"evidence": [*SENTENCES, *odd]}):
        assert 0 <= verdict(text, **row).value <= 1


def test_a_large_graph_is_read_whole():
    triples = [[name, "scored", str(100 * n + len(name))] for n in range(64) for name in ("Ada", "Hugo")]
    found = verdict(" ".join(f"{name} has scored {points}." for name, _, points in triples), triples=triples)
    assert (found.parts["coverage"], found.parts["claims"]) == (1, 0)


def test_a_negation_that_moves_to_another_clause_contradicts_sentences():
    evidence = ["Ada teaches Ben.", "Ben does not play chess."]
    texts = ["Ada teaches Ben, who does not play chess.", "Ada does not teach Ben, who plays chess."]
    assert [verdict(text, evidence=evidence).parts["unsupported"] for text in texts] == [0, 1]


def test_a_flood_of_words_gets_nothing():
    assert verdict("Ada was born in Lyon. " * 500, triples=ADA).value == 0
    assert verdict("Ada was born in Lyon. " * 399, triples=ADA).value < 0.2


def test_the_forms_of_evidence(tmp_path):
    forms = [
        {"triples": [{"Subject": s, "predicate": r, "object": o} for s, r, o in ADA]},
        {"Tripleset": [" | ".join(triple) for triple in ADA]},
        {"evidence": ADA},
        {"triples": "\n".join("|".join(triple) for triple in ADA)},
    ]
    assert {read_evidence("", row) for row in forms} == {tuple(map(tuple, ADA))}
    cell = json.dumps(SENTENCES).replace('"', '""')
    (path := tmp_path / "rows.csv").write_text(f'My facts\n\nEvidence;id\n"{cell}";1\n')
    (task,) = load_tasks(DataConfig(train=str(path), eval_fraction=0)).train
    assert task.prompt == " ".join(SENTENCES)
    assert task_of(triples=ADA[:2]).prompt == "Ada | born in | Lyon ; Ada | lives in | Oslo"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "the row has no evidence"),
        ({"triples": []}, "the row has no evidence"),
        ({"evidence": ["", "..."]}, "`evidence` holds no words"),
        (
            {"triples": [ADA[0], ["Ada", "born in"]]},
            "`triples`, fact 2 needs a subject, a relation and an object",
        ),
        ({"triples": [["Ada", "born in", " "]]}, "`triples`, fact 1 needs"),
        ({"triples": 7}, "`triples` must be a list"),
        ({"triples": ADA * 100}, "`triples` must be a list of at most 256"),
    ],
)
def test_bad_evidence_is_refused_with_its_place(row, message):
    with pytest.raises(BadInput, match=f"row 1: {message}"):
        make_scorer({"grounding": 1}).check_tasks([task_of(prompt="Write.", **row)])


def test_the_judge_sees_the_evidence_and_scales_the_score():
    task = task_of(prompt="Write.", triples=ADA, answer="A secret reference.")
    (plain,) = scored({"grounding": 1}, FAITHFUL, task=task)
    with JudgeServer(Reply("Doubtful.\nSCORE-{tag}: 2"), Reply("No idea.")) as server:
        rewards = {"grounding": {"judge": {"url": server.url, "model": "grader"}}}
        one, twin = scored(rewards, FAITHFUL, FAITHFUL, task=task)
        (unread,) = scored(rewards, FAITHFUL, task=task)
    assert one.reward == twin.reward == pytest.approx(0.2 * plain.reward) and unread.reward is None
    assert (one.parts["grounding/judge"], one.parts["grounding/unsupported"]) == (0.2, 1)
    asked = server.requests[0]["messages"][1]["content"]
    assert len(server.requests) == 2 and json.dumps(ADA) in asked and "secret" not in asked


def test_a_text_too_long_for_the_judge_gets_nothing_and_the_evidence_takes_none_of_its_room():
    with JudgeServer() as server:
        judge = {"url": server.url, "model": "grader", "max_attempt_bytes": len(FAITHFUL) + 2}
        replies = FAITHFUL, FAITHFUL + " Ada teaches Ben."
        fits, over = scored({"grounding": {"judge": judge}}, *replies, task=task_of(triples=ADA))
    assert fits.parts["grounding/judge"] == 0.7
    assert over.reward == 0 and "max_attempt_bytes" in over.notes["grounding"]


def test_entailment_is_that_of_the_least_supported_sentence(tmp_path):
    labels = {0: "CONTRADICTION", 1: "ENTAILMENT"}
    shape = masked.ARCHITECTURES["bert"] | {"vocab_size": 50, "initializer_range": 0.5}
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(id2label=labels, **shape)
    ).eval()
    model.save_pretrained(tmp_path)
    (words := masked.tokenizer(pad_token="[PAD]")).save_pretrained(tmp_path)
    chances = [
        model(**words("b c d.", claim, return_tensors="pt")).logits.softmax(-1)[0, 1].item()
        for claim in ("b c d.", "c e f g.")
    ]
    rewards = {"grounding": {"entailment": str(tmp_path)}}
    (one,) = scored(rewards, "b c d. c e f g.", task=task_of(evidence=["b c d."]))
    assert one.parts["grounding/entailment"] == pytest.approx(min(chances), abs=1e-5)
    (endless,) = scored(rewards, "b c d " * 30 + "e f g.", task=task_of(evidence=["b c d."]))
    assert endless.parts["grounding/entailment"] == 0 and "too long" in endless.notes["grounding"]
    with pytest.raises(BadInput, match="row 1: its evidence has 60 tokens"):
        make_scorer(rewards).check_tasks([task_of(evidence=["b " * 60])])
