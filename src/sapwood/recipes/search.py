"""A made-up world for the recipe `search`. No name of the held-out half occurs in the training half."""

import itertools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple


class Relation(NamedTuple):
    subject: str
    object: str
    passage: str
    keyword: str  # finds the passage. No question uses it, so a good query is not a copy of the question
    noun: str


RELATIONS = (
    Relation("person", "town", "was born in", "born", "birthplace"),
    Relation("person", "firm", "works for", "works", "employer"),
    Relation("firm", "person", "was founded by", "founded", "founder"),
    Relation("firm", "town", "is based in", "based", "location"),
    Relation("town", "person", "is governed by", "governed", "mayor"),
)
KINDS = ("person", "firm", "town")
_STARTS = (
    "Al Bal Bar Ben Cal Cor Dal Del El Fal Gal Hal Har Kal Mal Mar Mel Mor Nor Or Pal Per Sal Tor Val Ver"
)
_ENDS = (
    "bury by dale don field ford gate ham land ley low mont ridge sey son ton ville way well wick wood worth"
)
_ENTITIES = {"train": 150, "held_out": 40}  # of each kind

Facts = dict[tuple[str, Relation], str]


@cache
def _worlds() -> dict[str, Facts]:
    draw = random.Random(0)
    names = list(map("".join, itertools.product(_STARTS.split(), _ENDS.split())))
    draw.shuffle(names)
    worlds: dict[str, Facts] = {}
    for half, count in _ENTITIES.items():
        entities = {kind: [names.pop() for _ in range(count)] for kind in KINDS}
        worlds[half] = {
            (subject, relation): draw.choice(entities[relation.object])
            for relation in RELATIONS
            for subject in entities[relation.subject]
        }
    return worlds


def passages() -> Iterator[dict[str, str]]:
    for facts in _worlds().values():
        for (subject, relation), value in facts.items():
            yield {"id": f"{subject}-{relation.keyword}", "text": f"{subject} {relation.passage} {value}."}


def _questions(half: str, count: int) -> Iterator[dict[str, Any]]:
    facts, draw = _worlds()[half], random.Random(half)
    chains = [[start] for start in facts]
    pairs = [
        [start, (value, one)] for start, value in facts.items() for one in RELATIONS if (value, one) in facts
    ]
    for chain in draw.sample(chains, count // 2) + draw.sample(pairs, count // 2):
        nouns = "".join(f"'s {relation.noun}" for _, relation in chain)
        searches = [f"<search>{subject} {relation.keyword}</search>" for subject, relation in chain]
        yield {
            "question": f"Name {chain[0][0]}{nouns}.",
            "answer": facts[chain[-1]],
            "type": "one_hop" if len(chain) == 1 else "two_hop",
            "gold_ids": [f"{subject}-{relation.keyword}" for subject, relation in chain],
            "demonstration": [*searches, f"<answer>{facts[chain[-1]]}</answer>"],
        }


def questions() -> Iterator[dict[str, Any]]:
    return _questions("train", 1500)


def held_out() -> Iterator[dict[str, Any]]:
    return _questions("held_out", 100)


def teacher(question: str, rounds: Sequence[Mapping[str, str]]) -> str | None:
    """It knows how this world words things, and reads its facts from the earlier results alone."""
    subject, *nouns = question.removeprefix("Name ").removesuffix(".").split("'s ")
    known = " ".join(one["result"] for one in rounds[:-1])
    for noun in nouns:
        if not (relation := next((one for one in RELATIONS if one.noun == noun), None)):
            return None
        if not (found := re.search(rf"\b{re.escape(subject)} {relation.passage} (\w+)", known)):
            return f"{subject} {relation.keyword}"
        subject = found[1]
    return None


def nothing(query: str, top_k: int) -> list[str]:
    """An empty retriever, to show that the answers are not memorised."""
    return []
