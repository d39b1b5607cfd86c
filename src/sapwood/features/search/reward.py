"""Rewards a search agent for its answer, and for queries that were novel and useful."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field

from sapwood.data.columns import MISSING, gold_ids, is_blank, lookup
from sapwood.episode import Episode, Task
from sapwood.errors import BadInput
from sapwood.features.search.protocol import read_move
from sapwood.protocols import Metrics
from sapwood.rewards.base import Reward, RewardContext, TurnVerdict, Verdict
from sapwood.rewards.judge import Judge, JudgeConfig
from sapwood.rewards.qa import gold_answers, normalise, token_f1
from sapwood.rewards.replies import missing_answer_error
from sapwood.runs.health import WINDOW
from sapwood.runs.ledger import Ledger
from sapwood.settings import Config, nearest
from sapwood.utils.background import gather
from sapwood.utils.outage import Outage

_CORRECT_F1 = 0.8  # An answer counts as correct from this F1 on.
_MAX_REPEATS = 1  # A novel query may retrieve this many passages that the episode has seen before.
_MAX_ROUNDS_COUNTED = 3
# The reward is added up in whole tenths, so that equally good episodes get exactly equal rewards.
_CORRECT_TENTHS = 10
_FORMAT_TENTHS = 1

_RUBRIC = (
    "The attempt is the latest query of an agent that searches for the answer to the task, with its result "
    "and the rounds before it. Give 1 if the query was needed, in the light of those earlier rounds, and its "
    "result answers it. Give 0 otherwise."
)


class UsefulnessConfig(JudgeConfig):
    """The options of the judge that decides whether a query was useful."""

    rubric: str = Field(_RUBRIC, pattern=r"\S")
    max_score: int = Field(1, ge=1, le=1000)


class SearchConfig(Config):
    """The options of the `search` reward."""

    process: bool = True  # If False, only the answer and the format are scored.
    judge: UsefulnessConfig | None = None
    by: str | None = None  # F1 is also logged for each value of this column.


@dataclass(frozen=True)
class _Round:
    """The assessment of one query. It is good if it was both novel and useful."""

    turn: int
    novel: bool
    useful: bool | None  # This is None if usefulness was not assessed, or could not be.
    reason: str

    @property
    def good(self) -> bool | None:
        return self.novel and self.useful


def answer_f1(guess: str, gold: str) -> float:
    """Returns the token F1 of an answer, except that a yes or a no must match exactly."""
    answers = {normalise(guess), normalise(gold)}
    if answers & {"yes", "no"}:
        return float(len(answers) == 1)
    return token_f1(guess, gold)


def _trace(episode: Episode) -> Mapping[str, Any] | None:
    """Returns the record of the episode's searches, or None if it has several turns and no record.

    A single reply that no environment played, as in `sapwood score`, counts as an answer with no searches.
    """
    if episode.trace is not None or len(episode.turns) > 1:
        return episode.trace
    move = read_move(episode.answer)
    answer = move.text if move.tag == "answer" else None
    return {"rounds": [], "answer": answer, "well_formed": bool(answer) and move.is_clean}


class Search(Reward):
    """Pays 1 for a correct answer and 0.1 for the format, and adjusts that for up to three queries.

    A correct episode loses 0.1 for each bad query, and a wrong episode gains 0.1 for each good query.
    """

    config_class = SearchConfig
    value_range = (0.0, (_CORRECT_TENTHS + _FORMAT_TENTHS) / 10)
    needs_env = "search"
    uses_ledger = True

    @classmethod
    def build(cls, config: Any, context: RewardContext) -> Self:
        return cls(config, context.ledger, context.max_turns)

    def __init__(self, config: SearchConfig, ledger: Ledger, max_turns: int) -> None:
        self._config = config
        self._max_rounds = max_turns
        self.judge = Judge(config.judge, ledger) if config.judge else None
        self._outage = Outage("the judge of `search`")
        self.identity = {"process": config.process, "judge": self.judge and self.judge.identity}

    def check_task(self, task: Task) -> None:
        if not gold_answers(task.answer):
            raise missing_answer_error(task, "search")
        by = self._config.by
        if by and lookup(task.columns, by) is MISSING:
            raise BadInput(
                f"{task.place}: no column `{by}` (rewards.search.by); {nearest(by, [*task.columns])}"
            )
        if not gold_ids(task) and self._config.process and not self.judge:
            raise BadInput(
                f"{task.place}: nothing can tell which queries are useful. Give the row `gold_ids`, "
                "give the reward a `judge`, or set rewards.search.process = false"
            )

    def worst_cost(self, task: Task, reply_tokens: int) -> Mapping[str, float]:
        cost_per_round = self.judge.worst_cost(task, reply_tokens) if self.judge else {}
        return {unit: amount * self._max_rounds for unit, amount in cost_per_round.items()}

    def warnings(self, recent: Sequence[Metrics]) -> Iterator[tuple[str, str]]:
        if len(recent) >= WINDOW and all(step.get("parts", {}).get("search/recall") == 0 for step in recent):
            yield (
                "no_recall",
                f"For {len(recent)} steps no search has found a passage of `gold_ids`. Either "
                "the agent does not search, or the retriever names its passages differently.",
            )

    async def close(self) -> None:
        if self.judge:
            await self.judge.close()

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        return await gather([self._score(episode) for episode in episodes])

    async def _score(self, episode: Episode) -> Verdict:
        trace = _trace(episode)
        if trace is None:
            return Verdict(None, note="its searches were not made by the `search` environment")
        searches = trace["rounds"]
        rounds = await gather([self._assess(episode, searches, index) for index in range(len(searches))])
        parts = self._measures(episode.task, trace, rounds)
        correct = bool(parts["correct"])

        # Only rounds that go against the outcome count: bad ones if it is correct, and good ones if not.
        counted = []
        if self._config.process:
            counted = [round_ for round_ in rounds if round_.good is not correct][:_MAX_ROUNDS_COUNTED]
        tenths_per_round = -1 if correct else 1
        turns = {}
        for round_ in rounds:
            credit = tenths_per_round / 10 if round_ in counted else 0.0
            facts = {
                "good": round_.good,
                "novel": round_.novel,
                "useful": round_.useful,
                "reason": round_.reason,
            }
            turns[round_.turn] = TurnVerdict(credit, facts)

        unjudged = [round_ for round_ in rounds if round_.good is None]
        if self._config.process and unjudged:
            return Verdict(None, parts, unjudged[0].reason, turns)
        tenths = _CORRECT_TENTHS if correct else 0
        tenths += tenths_per_round * len(counted)
        tenths += _FORMAT_TENTHS if trace["well_formed"] else 0
        return Verdict(tenths / 10, parts, turns=turns)

    def _measures(self, task: Task, trace: Mapping[str, Any], rounds: Sequence[_Round]) -> dict[str, Any]:
        """Returns the figures that are logged as the reward's parts."""
        guess = trace["answer"] or ""
        answers = gold_answers(task.answer)
        gold = set(gold_ids(task))
        f1 = max(answer_f1(guess, answer) for answer in answers)
        retrieved = {passage_id for search in trace["rounds"] for passage_id in search["ids"]}
        judged = [round_.good for round_ in rounds if round_.good is not None]
        parts = {
            "correct": float(f1 >= _CORRECT_F1),
            "exact": float(normalise(guess) in map(normalise, answers)),
            "f1": f1,
            "format": float(trace["well_formed"]),
            "searches": len(rounds),
            "good_queries": sum(judged) / len(judged) if judged else None,
            "recall": len(gold & retrieved) / len(gold) if gold else None,
        }
        if self._config.by:
            category = lookup(task.columns, self._config.by)
            if not is_blank(category):
                parts[f"f1/{category!s:.40}"] = f1
        return parts

    async def _assess(self, episode: Episode, searches: Sequence[Mapping[str, Any]], index: int) -> _Round:
        """Decides whether `searches[index]` was novel and, if so, whether it was useful."""
        turn, ids = searches[index]["turn"], searches[index]["ids"]
        seen_ids = {passage_id for earlier in searches[:index] for passage_id in earlier["ids"]}
        new_ids = [passage_id for passage_id in ids if passage_id not in seen_ids]
        repeats = len(ids) - len(new_ids)
        if not ids:
            return _Round(turn, novel=False, useful=None, reason="it found nothing")
        if not new_ids or repeats > _MAX_REPEATS:
            reason = f"{repeats} of its {len(ids)} passages had been retrieved before"
            return _Round(turn, novel=False, useful=None, reason=reason)
        if self.judge and self._config.process:
            useful, reason = await self._ask_judge(self.judge, episode, searches[: index + 1])
            return _Round(turn, novel=True, useful=useful, reason=reason)
        gold = gold_ids(episode.task)
        if not gold:
            return _Round(turn, novel=True, useful=None, reason="the row has no `gold_ids`")
        new_gold = ", ".join(passage_id for passage_id in new_ids if passage_id in gold)
        reason = f"new gold passages: {new_gold or 'none'}"
        return _Round(turn, novel=True, useful=bool(new_gold), reason=reason)

    async def _ask_judge(
        self, judge: Judge, episode: Episode, searches: Sequence[Mapping[str, Any]]
    ) -> tuple[bool | None, str]:
        """Returns whether the judge finds the last search useful, or None if it fails, and its note."""
        *earlier, latest = [
            {"query": search["query"], "result": episode.result_of(search["turn"])} for search in searches
        ]
        # `blank` is the part whose size the policy does not control. The policy chose its queries and how
        # many to make, but not the length of a single result.
        blank = {"earlier rounds": [], **latest, "query": ""}
        verdict = await judge.grade(episode.task, {"earlier rounds": earlier, **latest}, blank=blank)
        if verdict.value is None:
            self._outage.failed(verdict.note)
            return None, verdict.note
        self._outage.worked()
        return verdict.value > 0.5, verdict.note
