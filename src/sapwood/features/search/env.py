"""One episode of searching. It records what was asked and found; the reward `search` judges that."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from sapwood.data.columns import gold_ids
from sapwood.envs.base import BuiltInEnv, Report, ReportingEnv, Step
from sapwood.episode import Message, Task
from sapwood.errors import BadInput
from sapwood.features.search import protocol
from sapwood.features.search.corpus import Corpus
from sapwood.features.search.retriever import Retriever, Service
from sapwood.rewards.code_hash import hash_code
from sapwood.settings import Config, parse
from sapwood.utils.usercode import load_object

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe


class SearchOptions(Config):
    corpus: Any = Field(None, repr=False)
    retriever: Any = Field(None, repr=False)
    top_k: PositiveInt = 3
    rounds: PositiveInt = 5
    passage_characters: PositiveInt = 800
    timeout: PositiveFloat = 30.0

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.corpus is None) == (self.retriever is None):
            raise ValueError("give either `corpus` or `retriever`; the value none removes the other")
        if self.corpus is not None and hasattr(self.corpus, "__next__"):
            raise ValueError("corpus: give a list, since an iterator can be read only once")
        return self


class SearchEnv(BuiltInEnv):
    """Answer a question by searching: write <search>a query</search>, then <answer>the answer</answer>."""

    source_options = ("corpus", "retriever")

    def __init__(self, **options: Any) -> None:
        self._options = parse(SearchOptions, options, "env_options")
        self._corpus = None if self._options.corpus is None else Corpus(self._options.corpus)
        self._known_ids: Callable[[], set[str]] | None = None

    def identity(self) -> dict[str, Any]:
        if self._options.retriever is not None:
            return {"retriever": hash_code(self._options.retriever)}
        return {"corpus": self._corpus.digest} if self._corpus else {}

    @classmethod
    def check_rewards(cls, recipe: "Recipe", is_offline: bool) -> None:
        if not recipe.rewards and not is_offline:
            raise BadInput('[rewards] is empty, and env = "search" pays nothing itself: add search = 1.0')

    def maker(self, chat: bool) -> Callable[[], Any]:
        options = self._options
        return partial(SearchEpisode, options, Retriever(self._open(), options.top_k, options.timeout))

    def _open(self) -> Callable[[str, int], Any]:
        if self._corpus:
            from sapwood.features.search.index import Index

            index, self._corpus = Index(self._corpus), None
            self._known_ids = index.ids
            return index.search
        if isinstance(named := self._options.retriever, str):
            if re.fullmatch(r"[\w.-]+:\d+(/.*)?", named):
                raise BadInput(f"env_options.retriever: a URL begins with its scheme, as in http://{named}")
            return Service(named, self._options.timeout) if "://" in named else load_object(named)
        if not callable(named):
            raise BadInput(f"env_options.retriever: give a function or a URL (got {named!r:.60})")
        return named

    def check(self, tasks: Sequence[Task]) -> None:
        known = self._known_ids() if self._known_ids else None
        for task in tasks:
            if not task.messages[-1]["content"].strip():
                raise BadInput(f"{task.place}: no question; name its column in data.prompt")
            if known is not None and (missing := [one for one in gold_ids(task) if one not in known]):
                raise BadInput(
                    f"{task.place}: `gold_ids` names `{missing[0]:.60}`, which the corpus lacks; "
                    f"its ids are like `{min(known):.60}`"
                )


class SearchEpisode(ReportingEnv):
    stop_strings = protocol.STOP_STRINGS

    def __init__(self, options: SearchOptions, retriever: Retriever) -> None:
        self._options, self._retriever = options, retriever
        self._rounds: list[Mapping[str, Any]] = []
        self._turns, self._is_clean = 0, True
        self._answer: str | None = None

    async def reset(self, task: Task) -> list[Message]:
        self._tag = protocol.result_tag(task.messages)
        return protocol.with_guide(task.messages, self._options.rounds)

    async def step(self, action: Message) -> Step:
        move, turn = protocol.move_of(action), self._turns
        self._turns, self._is_clean = turn + 1, self._is_clean and move.is_clean
        if move.tag is None:
            return Step(protocol.NO_MOVE, {})
        if move.tag == "answer":
            self._answer = move.text
        if move.tag == "answer" or len(self._rounds) == self._options.rounds:
            return Step(None, {}, done=True)
        passages = await self._retriever.search(move.text)
        self._rounds.append({"turn": turn, "query": move.text, "ids": [one.id for one in passages]})
        return Step(protocol.write_result(passages, self._tag, self._options.passage_characters), {})

    step.has_deadline = True  # type: ignore[attr-defined]

    async def report(self) -> Report:
        well_formed = self._is_clean and bool(self._answer)
        return Report({}, {"rounds": self._rounds, "answer": self._answer, "well_formed": well_formed})
