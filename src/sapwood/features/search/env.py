"""An environment in which the model answers a question by searching a collection of passages.

It gives no reward. It records the queries and what they found, for the `search` reward to score.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from sapwood.data.columns import gold_ids
from sapwood.envs.base import BuiltInEnv, Report, ReportingEnv, Step, has_deadline
from sapwood.episode import Message, Task
from sapwood.errors import BadInput
from sapwood.features.search import protocol
from sapwood.features.search.corpus import Corpus
from sapwood.features.search.retriever import RetrievalService, Retriever
from sapwood.rewards.code_hash import hash_code
from sapwood.settings import Config, parse
from sapwood.utils.usercode import load_object

if TYPE_CHECKING:
    from sapwood.config.recipe import Recipe


class SearchOptions(Config):
    """The `[env_options]` of the `search` environment."""

    corpus: Any = Field(None, repr=False)
    retriever: Any = Field(None, repr=False)
    top_k: PositiveInt = 3
    rounds: PositiveInt = 5  # The most searches in one episode.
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
            raise BadInput('[rewards] is empty, and env = "search" gives no reward itself: add search = 1.0')

    def episode_factory(self, chat: bool) -> Callable[[], Any]:
        options = self._options
        retriever = Retriever(self._load_search_function(), options.top_k, options.timeout)
        return partial(SearchEpisode, options, retriever)

    def _load_search_function(self) -> Callable[[str, int], Any]:
        """Returns `search(query, top_k)` for the corpus's index, a service, or the user's function."""
        if self._corpus:
            from sapwood.features.search.index import Bm25Index

            index = Bm25Index(self._corpus)
            self._corpus = None
            self._known_ids = index.ids
            return index.search
        retriever = self._options.retriever
        if isinstance(retriever, str):
            if re.fullmatch(r"[\w.-]+:\d+(/.*)?", retriever):
                raise BadInput(
                    f"env_options.retriever: a URL begins with its scheme, as in http://{retriever}"
                )
            if "://" in retriever:
                return RetrievalService(retriever, self._options.timeout)
            return load_object(retriever)
        if not callable(retriever):
            raise BadInput(f"env_options.retriever: give a function or a URL (got {retriever!r:.60})")
        return retriever

    def check(self, tasks: Sequence[Task]) -> None:
        known_ids = self._known_ids() if self._known_ids else None
        for task in tasks:
            if not task.messages[-1]["content"].strip():
                raise BadInput(f"{task.place}: no question; name its column in data.prompt")
            if known_ids is None:  # Only a corpus can list its ids.
                continue
            missing = [gold_id for gold_id in gold_ids(task) if gold_id not in known_ids]
            if missing:
                raise BadInput(
                    f"{task.place}: `gold_ids` names `{missing[0]:.60}`, which the corpus lacks; "
                    f"its ids are like `{min(known_ids):.60}`"
                )


class SearchEpisode(ReportingEnv):
    """Plays one question. It ends when the model answers, or searches more often than `rounds` allows."""

    stop_strings = protocol.STOP_STRINGS

    def __init__(self, options: SearchOptions, retriever: Retriever) -> None:
        self._options = options
        self._retriever = retriever
        self._rounds: list[Mapping[str, Any]] = []
        self._turn_count = 0
        self._is_clean = True  # Every reply so far has been well formed.
        self._answer: str | None = None

    async def reset(self, task: Task) -> list[Message]:
        self._tag = protocol.result_tag(task.messages)
        return protocol.with_guide(task.messages, self._options.rounds)

    @has_deadline  # The retriever times each query itself.
    async def step(self, action: Message) -> Step:
        move = protocol.move_of(action)
        turn = self._turn_count
        self._turn_count += 1
        self._is_clean = self._is_clean and move.is_clean
        if move.tag is None:
            return Step(protocol.NO_MOVE, {})
        if move.tag == "answer":
            self._answer = move.text
        if move.tag == "answer" or len(self._rounds) == self._options.rounds:
            return Step(None, {}, done=True)
        passages = await self._retriever.search(move.text)
        ids = [passage.id for passage in passages]
        self._rounds.append({"turn": turn, "query": move.text, "ids": ids})
        return Step(protocol.write_result(passages, self._tag, self._options.passage_characters), {})

    async def report(self) -> Report:
        well_formed = self._is_clean and bool(self._answer)
        return Report({}, {"rounds": self._rounds, "answer": self._answer, "well_formed": well_formed})
