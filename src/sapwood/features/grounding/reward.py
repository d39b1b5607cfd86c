"""Scores a reply by how much of the evidence it states, and how little else."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Annotated, Any, Self

import regex
from pydantic import Field

from sapwood.data.columns import lookup
from sapwood.data.evidence import Evidence, Triple, read_evidence
from sapwood.episode import Episode, Task
from sapwood.errors import BadInput
from sapwood.features.grounding import reading
from sapwood.features.grounding.graphs import read_graph
from sapwood.features.grounding.passages import read_passages
from sapwood.features.grounding.words import (
    NEGATIONS,
    abbreviations_in,
    denials,
    fold,
    read_words,
    unhumped,
    words_of,
)
from sapwood.rewards.base import Reward, RewardContext, Verdict
from sapwood.rewards.judge import Judge, JudgeConfig
from sapwood.rewards.qa import gold_answers
from sapwood.runs.ledger import Ledger
from sapwood.settings import Config, Mark
from sapwood.utils.background import gather, in_main_thread

MOST_WORDS = 2000
_SHOWN_CLAIMS = 5
_SENTENCE_END = regex.compile(r"(?<=\p{Sentence_Terminal})\s+|\n")
_RUBRIC = (
    "The attempt holds evidence and a text. Give the best score if everything that the text claims follows "
    "from the evidence, and less for each claim that does not. Do not mind what the text leaves out."
)


class FaithfulnessConfig(JudgeConfig):
    rubric: str = Field(_RUBRIC, pattern=r"\S")


class GroundingConfig(Config):
    reference: float = Field(0.2, ge=0, le=1)
    capitals: bool = True
    negations: list[str] | None = None
    entailment: Annotated[str | None, Mark.MODEL] = None
    judge: FaithfulnessConfig | None = None


def _premise(evidence: Evidence) -> str:
    return " ".join(
        f"{fact.subject}: {' '.join(words_of(unhumped(fact.relation)))}: {fact.object}."
        if isinstance(fact, Triple)
        else fact
        for fact in evidence
    )


def _for_judge(evidence: Evidence, text: str) -> dict[str, Any]:
    return {"evidence": evidence, "text": text}


def _references(task: Task) -> list[str]:
    return gold_answers(lookup(task.columns, "reference")) or gold_answers(task.answer)


class Grounding(Reward):
    config_class = GroundingConfig
    uses_ledger = True

    @classmethod
    def build(cls, config: Any, context: RewardContext) -> Self:
        return cls(config, context.ledger)

    def __init__(self, config: GroundingConfig, ledger: Ledger) -> None:
        self._config, self._entails = config, None
        self._negations = NEGATIONS if config.negations is None else frozenset(map(fold, config.negations))
        self.judge = Judge(config.judge, ledger) if config.judge else None
        self.identity: dict[str, Any] = config.model_dump() | {"judge": self.judge and self.judge.identity}
        if config.entailment:
            from sapwood.features.grounding.entailment import Entailment  # imports torch

            self._entails = Entailment(config.entailment)
            self.identity["entailment"] = self._entails.identity

    def check_task(self, task: Task) -> None:
        evidence = read_evidence(task.place, task.columns)
        if self._entails:
            length, room = self._entails.length(_premise(evidence)), self._entails.longest * 3 // 4
            if length > room:
                raise BadInput(
                    f"{task.place}: its evidence has {length} tokens, and `entailment` reads {room}"
                )

    def worst_cost(self, task: Task, reply_tokens: int) -> Mapping[str, float]:
        if not self.judge:
            return {}
        blank = _for_judge(read_evidence(task.place, task.columns), "")
        return self.judge.worst_cost(task, reply_tokens, self.judge.size(blank))

    async def close(self) -> None:
        if self.judge:
            await self.judge.close()

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        task, texts = episodes[0].task, [episode.answer.strip() for episode in episodes]
        evidence, distinct = read_evidence(task.place, task.columns), [*dict.fromkeys(texts)]
        verdicts = [self.by_rules(task, evidence, text) for text in distinct]
        if self._entails:
            entailed = await in_main_thread(partial(self._entailed, evidence, distinct))
            verdicts = [
                _with_meaning(one, "entailment", said) for one, said in zip(verdicts, entailed, strict=True)
            ]
        if self.judge:
            shown = replace(task, answer=None)  # a reference may itself claim too much
            blank = _for_judge(evidence, "")
            # The evidence is not the policy's doing, so it takes none of the text's room.
            grade = partial(self.judge.grade, shown, blank=blank, extra_bytes=self.judge.size(blank))
            asked = [grade(_for_judge(evidence, text)) for text in distinct]
            verdicts = [
                _with_meaning(one, "judge", said)
                for one, said in zip(verdicts, await gather(asked), strict=True)
            ]
        return [verdicts[distinct.index(text)] for text in texts]

    def _entailed(self, evidence: Evidence, texts: Sequence[str]) -> list[Verdict]:
        """Of each text's least supported sentence."""
        assert self._entails
        split = [[one for one in _SENTENCE_END.split(text) if one.strip()] for text in texts]
        premise, distinct = _premise(evidence), {claim for own in split for claim in own}
        claims = sorted(claim for claim in distinct if self._entails.fits(premise, claim))
        chances = dict(zip(claims, self._entails(premise, claims), strict=True))
        # If a sentence were cut to fit, whatever its end claimed would go unchecked.
        return [
            Verdict(min((chances[claim] for claim in own), default=1.0))
            if all(claim in chances for claim in own)
            else Verdict(0.0, note="a sentence is too long for `entailment` to read")
            for own in split
        ]

    def by_rules(self, task: Task, evidence: Evidence, text: str) -> Verdict:
        triples = [fact for fact in evidence if isinstance(fact, Triple)]
        shortened = {word for fact in triples for value in fact for word in abbreviations_in(value)}
        if len(words := read_words(text, shortened)) > MOST_WORDS:
            return Verdict(
                0.0,
                {"coverage": 0.0, "unsupported": 1.0, "coherence": 0.0},
                f"it has over {MOST_WORDS} words",
            )
        if triples:
            found = read_graph(words, triples, denials(words, self._negations), self._config.capitals)
            known = {word for s, r, o in triples for part in (s, unhumped(r), o) for word in words_of(part)}
        else:
            facts = [read_words(str(fact)) for fact in evidence]
            found = read_passages(words, facts, self._negations)
            known = {word.text for fact in facts for word in fact}
        own = reading.own_words(words, known) - found.values
        claims = [*reading.inventions(words, found, own, self._config.capitals)]
        content = fmean(found.credits)
        coherence = reading.coherence(text, task.messages[-1]["content"], words, found, own)
        parts = {"coverage": content, "unsupported": float(bool(claims)), "claims": len(claims)}
        parts["coherence"] = coherence
        if self._config.reference and (references := _references(task)):
            parts["reference"] = max(reading.agreement(words_of(text), words_of(one)) for one in references)
            content += self._config.reference * (parts["reference"] - content)
        value = content * coherence * reading.restraint(found, own) / (1 + len(claims))
        return Verdict(value, parts, "; ".join(claims[:_SHOWN_CLAIMS]))


def _with_meaning(verdict: Verdict, name: str, meaning: Verdict) -> Verdict:
    note = "; ".join(filter(None, (verdict.note, meaning.note)))
    if verdict.value is None or meaning.value is None:
        return Verdict(None, verdict.parts, note)
    unsupported = float(bool(verdict.parts.get("unsupported")) or meaning.value < 0.5)
    parts = {**verdict.parts, name: meaning.value, "unsupported": unsupported}
    return Verdict(verdict.value * meaning.value, parts, note)
