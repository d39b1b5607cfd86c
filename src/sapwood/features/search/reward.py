"""The reward of a search agent: for its answer, and for each query that was novel and useful."""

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
from sapwood.rewards.replies import no_answer
from sapwood.runs.health import WINDOW
from sapwood.runs.ledger import Ledger
from sapwood.settings import Config, nearest
from sapwood.utils.background import gather
from sapwood.utils.outage import Outage

_CORRECT_F1 = 0.8
_MOST_REPEATS = 1
# In tenths, so that equal episodes get exactly equal rewards.
_CORRECT, _FORMAT, _MOST_ROUNDS_COUNTED = 10, 1, 3

_RUBRIC = (
    "The attempt is the latest query of an agent that searches for the answer to the task, with its result "
    "and the rounds before it. Give 1 if the query was needed, in the light of those earlier rounds, and its "
    "result answers it. Give 0 otherwise."
)


class UsefulnessConfig(JudgeConfig):
    rubric: str = Field(_RUBRIC, pattern=r"\S")
    max_score: int = Field(1, ge=1, le=1000)


class SearchConfig(Config):
    process: bool = True
    judge: UsefulnessConfig | None = None
    by: str | None = None


@dataclass(frozen=True)
class _Round:
    turn: int
    novel: bool
    useful: bool | None  # None if nothing could tell
    reason: str

    @property
    def good(self) -> bool | None:
        return self.novel and self.useful


def answer_f1(guess: str, gold: str) -> float:
    said = {normalise(guess), normalise(gold)}
    return float(len(said) == 1) if said & {"yes", "no"} else token_f1(guess, gold)


def _trace(episode: Episode) -> Mapping[str, Any] | None:
    """A reply that was only written down, as for `sapwood score`, has searched nothing."""
    if episode.trace is not None or len(episode.turns) > 1:
        return episode.trace
    move = read_move(episode.answer)
    answer = move.text if move.tag == "answer" else None
    return {"rounds": [], "answer": answer, "well_formed": bool(answer) and move.is_clean}


class Search(Reward):
    config_class = SearchConfig
    needs_env = "search"
    uses_ledger = True

    @classmethod
    def build(cls, config: Any, context: RewardContext) -> Self:
        return cls(config, context.ledger, context.max_turns)

    def __init__(self, config: SearchConfig, ledger: Ledger, turns: int) -> None:
        self._config, self._most_rounds = config, turns
        self.judge = Judge(config.judge, ledger) if config.judge else None
        self._outage = Outage("the judge of `search`")
        self.identity = {"process": config.process, "judge": self.judge and self.judge.identity}

    def check_task(self, task: Task) -> None:
        if not gold_answers(task.answer):
            raise no_answer(task, "search")
        if (by := self._config.by) and lookup(task.columns, by) is MISSING:
            raise BadInput(
                f"{task.place}: no column `{by}` (rewards.search.by); {nearest(by, [*task.columns])}"
            )
        if not gold_ids(task) and self._config.process and not self.judge:
            raise BadInput(
                f"{task.place}: nothing can tell which queries are useful. Give the row `gold_ids`, "
                "give the reward a `judge`, or set rewards.search.process = false"
            )

    def worst_cost(self, task: Task, reply_tokens: int) -> Mapping[str, float]:
        once = self.judge.worst_cost(task, reply_tokens) if self.judge else {}
        return {unit: amount * self._most_rounds for unit, amount in once.items()}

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
        if (trace := _trace(episode)) is None:
            return Verdict(None, note="its searches were not made by the `search` environment")
        rounds = await gather(
            [self._round(episode, trace["rounds"], at) for at in range(len(trace["rounds"]))]
        )
        parts = self._measures(episode.task, trace, rounds)
        # The first three that go against the outcome count: bad ones if it is correct, and good ones if not.
        correct, process = bool(parts["correct"]), self._config.process
        counted = [one for one in rounds if process and one.good is not correct][:_MOST_ROUNDS_COUNTED]
        each = -1 if correct else 1
        turns = {
            one.turn: TurnVerdict(
                each * (one in counted) / 10,
                {"good": one.good, "novel": one.novel, "useful": one.useful, "reason": one.reason},
            )
            for one in rounds
        }
        if process and (unjudged := [one for one in rounds if one.good is None]):
            return Verdict(None, parts, unjudged[0].reason, turns)
        tenths = _CORRECT * correct + each * len(counted) + _FORMAT * trace["well_formed"]
        return Verdict(tenths / 10, parts, turns=turns)

    def _measures(self, task: Task, trace: Mapping[str, Any], rounds: Sequence[_Round]) -> dict[str, Any]:
        guess, answers, gold = trace["answer"] or "", gold_answers(task.answer), set(gold_ids(task))
        f1 = max(answer_f1(guess, answer) for answer in answers)
        found = {name for one in trace["rounds"] for name in one["ids"]}
        judged = [one.good for one in rounds if one.good is not None]
        parts = {
            "correct": float(f1 >= _CORRECT_F1),
            "exact": float(normalise(guess) in map(normalise, answers)),
            "f1": f1,
            "format": float(trace["well_formed"]),
            "searches": len(rounds),
            "good_queries": sum(judged) / len(judged) if judged else None,
            "recall": len(gold & found) / len(gold) if gold else None,
        }
        if self._config.by and not is_blank(kind := lookup(task.columns, self._config.by)):
            parts[f"f1/{kind!s:.40}"] = f1
        return parts

    async def _round(self, episode: Episode, rounds: Sequence[Mapping[str, Any]], at: int) -> _Round:
        turn, ids = rounds[at]["turn"], rounds[at]["ids"]
        seen = {name for earlier in rounds[:at] for name in earlier["ids"]}
        new = [name for name in ids if name not in seen]
        if not new or len(ids) - len(new) > _MOST_REPEATS:
            repeats = f"{len(ids) - len(new)} of its {len(ids)} passages had been retrieved before"
            return _Round(turn, False, None, repeats if ids else "it found nothing")
        if self.judge and self._config.process:
            return _Round(turn, True, *await self._ask(self.judge, episode, rounds[: at + 1]))
        if not (gold := gold_ids(episode.task)):
            return _Round(turn, True, None, "the row has no `gold_ids`")
        brought = ", ".join(name for name in new if name in gold)
        return _Round(turn, True, bool(brought), f"new gold passages: {brought or 'none'}")

    async def _ask(
        self, judge: Judge, episode: Episode, rounds: Sequence[Mapping[str, Any]]
    ) -> tuple[bool | None, str]:
        *earlier, latest = [
            {"query": one["query"], "result": episode.result_of(one["turn"])} for one in rounds
        ]
        # The policy chose its queries and how many to make, but not the length of one result.
        blank = {"earlier rounds": [], **latest, "query": ""}
        verdict = await judge.grade(episode.task, {"earlier rounds": earlier, **latest}, blank=blank)
        if verdict.value is None:
            self._outage.failed(verdict.note)
            return None, verdict.note
        self._outage.worked()
        return verdict.value > 0.5, verdict.note
