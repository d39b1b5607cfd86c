"""Scores a reply by how much of the evidence it states, and penalises claims that go beyond it."""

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
from sapwood.features.grounding.quantities import in_known_forms, months_in
from sapwood.features.grounding.style import style
from sapwood.features.grounding.words import (
    NEGATIONS,
    abbreviations_in,
    denials,
    fold,
    initials,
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

MAX_WORDS = 2000
_SHOWN_CLAIMS = 5
_SENTENCE_END = regex.compile(r"(?<=\p{Sentence_Terminal})\s+|\n")
_RUBRIC = (
    "The attempt holds evidence and a text. Give the best score if everything that the text claims follows "
    "from the evidence, and less for each claim that does not. Do not mind what the text leaves out."
)


class FaithfulnessConfig(JudgeConfig):
    """The options of the judge that checks whether a text follows from its evidence."""

    rubric: str = Field(_RUBRIC, pattern=r"\S")


class GroundingConfig(Config):
    """The options of the `grounding` reward."""

    reference: float = Field(0.2, ge=0, le=1)  # The reference text's share of the content score.
    capitals: bool = True  # If True, a new capitalised word inside a sentence counts as a claim.
    negations: list[str] | None = None
    style: bool = True  # If True, triples that are merely written out lose to prose.
    fluency: Annotated[str | None, Mark.MODEL] = None
    entailment: Annotated[str | None, Mark.MODEL] = None
    judge: FaithfulnessConfig | None = None


def _premise(evidence: Evidence) -> str:
    """Writes the evidence as one text, which the entailment classifier takes as its premise."""
    sentences = []
    for fact in evidence:
        if isinstance(fact, Triple):
            relation = " ".join(words_of(unhumped(fact.relation)))
            sentences.append(f"{fact.subject}: {relation}: {fact.object}.")
        else:
            sentences.append(fact)
    return " ".join(sentences)


def keywords(evidence: Evidence) -> str:
    """Lists the subjects and objects. The relations are left out, or copying them would read well."""
    values = [(fact.subject, fact.object) if isinstance(fact, Triple) else (fact,) for fact in evidence]
    return ", ".join(dict.fromkeys(value.replace("_", " ") for pair in values for value in pair))


def _judge_input(evidence: Evidence, text: str) -> dict[str, Any]:
    return {"evidence": evidence, "text": text}


def _references(task: Task) -> list[str]:
    """Returns the row's reference texts, from its `reference` column or else from its answer."""
    return gold_answers(lookup(task.columns, "reference")) or gold_answers(task.answer)


class Grounding(Reward):
    """Rewards a text that states the row's evidence and nothing else.

    Word-level rules give the score. A language model for fluency, an entailment classifier and a judge are
    optional, and each multiplies it by a score of its own.
    """

    config_class = GroundingConfig
    value_range = (0.0, 1.0)
    uses_ledger = True

    @classmethod
    def build(cls, config: Any, context: RewardContext) -> Self:
        return cls(config, context.ledger)

    def __init__(self, config: GroundingConfig, ledger: Ledger) -> None:
        self._config = config
        self._entailment = self._fluency = None
        self._negations = NEGATIONS if config.negations is None else frozenset(map(fold, config.negations))
        self.judge = Judge(config.judge, ledger) if config.judge else None
        # Runs from before `style` and `fluency` existed must keep their hash.
        options = config.model_dump(exclude={"fluency", *(["style"] if config.style else [])})
        self.identity: dict[str, Any] = options | {"judge": self.judge and self.judge.identity}
        if config.fluency:
            from sapwood.features.grounding.fluency import Fluency  # This imports torch.

            self._fluency = Fluency(config.fluency)
            self.identity["fluency"] = self._fluency.identity
        if config.entailment:
            from sapwood.features.grounding.entailment import Entailment  # This imports torch.

            self._entailment = Entailment(config.entailment)
            self.identity["entailment"] = self._entailment.identity

    def check_task(self, task: Task) -> None:
        evidence = read_evidence(task.place, task.columns)
        if self._entailment:
            length = self._entailment.length(_premise(evidence))
            limit = self._entailment.longest * 3 // 4  # The rest is left for the sentence that is checked.
            if length > limit:
                raise BadInput(
                    f"{task.place}: its evidence has {length} tokens, and `entailment` reads {limit}"
                )

    def worst_cost(self, task: Task, reply_tokens: int) -> Mapping[str, float]:
        if not self.judge:
            return {}
        blank = _judge_input(read_evidence(task.place, task.columns), "")
        return self.judge.worst_cost(task, reply_tokens, self.judge.size(blank))

    async def close(self) -> None:
        if self.judge:
            await self.judge.close()

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        task = episodes[0].task
        texts = [episode.answer.strip() for episode in episodes]
        evidence = read_evidence(task.place, task.columns)
        distinct_texts = list(dict.fromkeys(texts))
        verdicts = [self.by_rules(task, evidence, text) for text in distinct_texts]
        if self._fluency:
            verdicts = await in_main_thread(partial(self._with_fluency, evidence, distinct_texts, verdicts))
        if self._entailment:
            checks = await in_main_thread(partial(self._by_entailment, evidence, distinct_texts))
            verdicts = [
                _combine(verdict, "entailment", check)
                for verdict, check in zip(verdicts, checks, strict=True)
            ]
        if self.judge:
            # The judge is not shown the reference, which may itself claim more than the evidence does.
            task_without_answer = replace(task, answer=None)
            blank = _judge_input(evidence, "")
            # The policy did not write the evidence, so it does not count towards the text's size limit.
            evidence_bytes = self.judge.size(blank)
            grade = partial(self.judge.grade, task_without_answer, blank=blank, extra_bytes=evidence_bytes)
            checks = await gather([grade(_judge_input(evidence, text)) for text in distinct_texts])
            verdicts = [
                _combine(verdict, "judge", check) for verdict, check in zip(verdicts, checks, strict=True)
            ]
        return [verdicts[distinct_texts.index(text)] for text in texts]

    def _with_fluency(
        self, evidence: Evidence, texts: Sequence[str], verdicts: Sequence[Verdict]
    ) -> list[Verdict]:
        assert self._fluency
        known = keywords(evidence)
        results = []
        for text, verdict in zip(texts, verdicts, strict=True):
            factor = self._fluency(known, text)
            if factor is None:
                factor, verdict = 0.0, replace(verdict, note="it is too long for `fluency` to read")
            parts = {**verdict.parts, "fluency": factor}
            results.append(replace(verdict, value=(verdict.value or 0.0) * factor, parts=parts))
        return results

    def _by_entailment(self, evidence: Evidence, texts: Sequence[str]) -> list[Verdict]:
        """Scores each text by the probability that the evidence entails its least supported sentence."""
        assert self._entailment
        sentences_by_text = [_sentences(text) for text in texts]
        premise = _premise(evidence)
        distinct_sentences = {sentence for sentences in sentences_by_text for sentence in sentences}
        claims = sorted(claim for claim in distinct_sentences if self._entailment.fits(premise, claim))
        probabilities = dict(zip(claims, self._entailment(premise, claims), strict=True))
        verdicts = []
        for sentences in sentences_by_text:
            if all(sentence in probabilities for sentence in sentences):
                lowest = min((probabilities[sentence] for sentence in sentences), default=1.0)
                verdicts.append(Verdict(lowest))
            else:  # If a sentence were truncated to fit, whatever its end claimed would go unchecked.
                verdicts.append(Verdict(0.0, note="a sentence is too long for `entailment` to read"))
        return verdicts

    def by_rules(self, task: Task, evidence: Evidence, text: str) -> Verdict:
        """Scores a text by comparing its words with the evidence, without any model."""
        triples = [fact for fact in evidence if isinstance(fact, Triple)]
        abbreviations = {word for triple in triples for value in triple for word in abbreviations_in(value)}
        words = read_words(text, abbreviations)
        if len(words) > MAX_WORDS:
            parts = {"coverage": 0.0, "unsupported": 1.0, "coherence": 0.0}
            return Verdict(0.0, parts, f"it has over {MAX_WORDS} words")

        if triples:
            relations = [words_of(unhumped(triple.relation)) for triple in triples]
            values = [
                (read_words(value), relation)
                for triple, relation in zip(triples, relations, strict=True)
                for value in (triple.subject, triple.object)
            ]
            words = in_known_forms(words, values)
            stated = read_graph(words, triples, denials(words, self._negations), self._config.capitals)
            sources = [value for triple in triples for value in (triple.subject, triple.object)]
            evidence_words = {word for relation in relations for word in relation}
            evidence_words |= {form for value in sources for form in initials(value)}
        else:
            sources = [str(fact) for fact in evidence]
            facts = [read_words(fact) for fact in sources]
            words = in_known_forms(words, [(fact, ()) for fact in facts])
            stated = read_passages(words, facts, self._negations)
            evidence_words = set()
        evidence_words |= {word for source in sources for word in (*words_of(source), *months_in(source))}

        new_words = reading.own_words(words, evidence_words) - stated.values
        claims = list(reading.inventions(words, stated, new_words, self._config.capitals))
        coverage = fmean(stated.credits)
        coherence = reading.coherence(text, task.messages[-1]["content"], words, stated, new_words)
        parts = {
            "coverage": coverage,
            "unsupported": float(bool(claims)),
            "claims": len(claims),
            "coherence": coherence,
        }
        if triples and self._config.style:
            parts["style"] = style(words, triples)
        content = coverage
        if self._config.reference and (references := _references(task)):
            parts["reference"] = max(
                reading.agreement(words_of(text), words_of(reference)) for reference in references
            )
            content += self._config.reference * (parts["reference"] - coverage)
        value = content * coherence * parts.get("style", 1.0) * reading.restraint(stated, new_words)
        value /= 1 + len(claims)
        return Verdict(value, parts, "; ".join(claims[:_SHOWN_CLAIMS]))


def _sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def _combine(verdict: Verdict, name: str, check: Verdict) -> Verdict:
    """Multiplies a verdict by the score of the classifier or the judge, which is logged as `name`."""
    note = "; ".join(filter(None, (verdict.note, check.note)))
    if verdict.value is None or check.value is None:
        return Verdict(None, verdict.parts, note)
    is_unsupported = bool(verdict.parts.get("unsupported")) or check.value < 0.5
    parts = {**verdict.parts, name: check.value, "unsupported": float(is_unsupported)}
    return Verdict(verdict.value * check.value, parts, note)
