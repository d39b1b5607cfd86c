"""Answers the calls of one episode's agent, and records each reply as a turn."""

import asyncio
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from sapwood.chat.calls import call_problem
from sapwood.chat.template import TEMPLATE_ERRORS
from sapwood.engines.base import Generation, Request
from sapwood.episode import AgentResult, FailedCall, GuidedTask, Link, Message, Stop, Task, Turn
from sapwood.errors import BadInput
from sapwood.rollout.agent import EpisodeModel
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.endpoint.calls import ModelCall, ModelResult
from sapwood.rollout.endpoint.fields import CONTEXT_EXCEEDED, Refusal
from sapwood.rollout.endpoint.transcript import Node, OpenCall, Transcript, digests_of, message_key
from sapwood.rollout.outside.branches import why_branched
from sapwood.utils.seeds import keyed_seed


@dataclass(frozen=True, eq=False)
class _Waiting:
    call: ModelCall
    result: "asyncio.Future[ModelResult]"


@dataclass(frozen=True, eq=False)
class _Admitted:
    opened: OpenCall
    request: Request
    name: str
    is_main_line: bool
    result: "asyncio.Future[ModelResult]"


class AgentSession:
    """Calls wait here until `answer_waiting` takes them together, in an order that timing does not affect."""

    def __init__(self, task: Task, model: EpisodeModel, chat: ChatSetup) -> None:
        assert model.sampling and chat.config.max_turns
        self._task, self._model, self._chat = task, model, chat
        self._sampling, self._max_turns = model.sampling, chat.config.max_turns
        self._transcript = Transcript(chat, {})
        self._script = task.replies if isinstance(task, GuidedTask) else ()
        self.waiting: list[_Waiting] = []
        self._unanswered: set[asyncio.Future[ModelResult]] = set()
        self.wake = asyncio.Event()  # It is set when a call arrives, and when the session is closed.
        self.calls_received = 0
        self.limit: Stop | None = None  # The limit that has ended the episode.
        self._refusal: Refusal | None = None  # Once this is set, every call gets it.
        self._calls: list[ModelCall] = []  # For each turn.
        self._times_asked: Counter[bytes] = Counter()
        self._main_line: Node | None = None  # Its latest reply.
        self._main_line_is_busy = False
        self.last_was_cut: Stop | None = None
        self.failed_calls: list[FailedCall] = []

    async def complete(self, call: ModelCall) -> ModelResult:
        if self._refusal:
            raise self._refusal
        result = asyncio.get_running_loop().create_future()
        self._unanswered.add(result)
        result.add_done_callback(self._unanswered.discard)
        self.waiting.append(_Waiting(call, result))
        self.calls_received += 1
        self.wake.set()
        return await result

    def close(self) -> None:
        """Refuses the calls that are unanswered, and all later ones."""
        self._refusal = self._refusal or Refusal("This episode has ended.")
        self.wake.set()
        for result in list(self._unanswered):
            _settle(result, self._refusal)

    async def answer_waiting(self) -> None:
        waiting, self.waiting = self.waiting, []
        self.wake.clear()
        if len(waiting) > 1:
            waiting.sort(key=lambda one: (digests_of(one.call)[-1], repr(replace(one.call, messages=[]))))
        admitted: list[_Admitted] = []
        for one in waiting:
            try:
                admitted.append(self._admit(one, len(self._model.turns) + len(admitted)))
            except Refusal as refusal:
                _settle(one.result, refusal)
        script = self._script[len(self._model.turns) :]
        for entry, text in zip(admitted, script, strict=False):
            self._record(entry, self._given_turn(entry, text), stopped=True)
        if sampled := admitted[len(script) :]:
            replies: list[Generation] = await self._sampling.ask([entry.request for entry in sampled])
            for entry, reply in zip(sampled, replies, strict=True):
                turn = entry.opened.conversation.take(entry.opened.observation, entry.request, reply)
                self._record(entry, turn, reply.stopped)

    def _admit(self, waiting: _Waiting, turn_count: int) -> _Admitted:
        if turn_count >= self._max_turns and not self._refusal:
            message = f"This episode has made its {self._max_turns} calls to the model (rollout.max_turns)."
            self.limit, self._refusal = Stop.MAX_TURNS, Refusal(message, code="max_turns")
        if self._refusal:
            raise self._refusal
        call, opened = waiting.call, self._transcript.open(waiting.call)
        identity = (opened.digest.hex(), self._times_asked[opened.digest])
        # The main line is the conversation that begins with the task's own prompt. It draws the random
        # numbers that an environment would. Other calls draw by their content, whenever they arrive.
        is_main_line = not self._main_line_is_busy and opened.parent is self._main_line
        if is_main_line and opened.parent is None:
            is_main_line = list(map(message_key, call.messages)) == list(
                map(message_key, self._task.messages)
            )
        key: tuple[Any, ...] = (len(call.messages),) if is_main_line else identity
        seed = keyed_seed(self._sampling.seed, *key)
        max_tokens = min(call.max_tokens or self._chat.max_turn_tokens, self._chat.max_turn_tokens)
        try:
            request = self._transcript.request(opened, max_tokens, self._sampling.temperature, seed)
        except Refusal as refusal:
            if refusal.code == CONTEXT_EXCEEDED:
                self.limit, self._refusal = Stop.CONTEXT, refusal
            raise
        self._times_asked[opened.digest] += 1
        self._main_line_is_busy |= is_main_line
        # Agents may show a call's id to the model, so ids must repeat when a run does.
        name = f"{keyed_seed(*identity):08x}{keyed_seed('more', *identity):08x}"
        return _Admitted(opened, request, name, is_main_line, waiting.result)

    def _given_turn(self, entry: _Admitted, text: str) -> Turn:
        try:
            turn = entry.opened.conversation.take_given(entry.opened.observation, text)
        except TEMPLATE_ERRORS as error:
            raise BadInput(
                f"the reply {text!r:.60} cannot be written in the chat template: {error}"
            ) from None
        if len(entry.request.prompt) + len(turn.decisions) > self._chat.context:
            raise BadInput(f"{self._task.place}: its `demonstration` does not fit in rollout.context")
        return turn

    def _record(self, entry: _Admitted, turn: Turn, stopped: bool) -> None:
        opened, call = entry.opened, entry.opened.call
        parent = opened.parent.number if opened.parent else None
        link = Link(parent, why_branched(opened, self._calls), call.tools)
        self._model.record(replace(turn, link=link))
        self._calls.append(call)
        node, result = self._transcript.close(opened, turn, stopped, entry.name)
        if entry.is_main_line:
            self._main_line, self._main_line_is_busy = node, False
        is_full = len(entry.request.prompt) + entry.request.max_tokens == self._chat.context
        self.last_was_cut = None if stopped else Stop.CONTEXT if is_full else Stop.LENGTH
        self._note_failed_calls(turn, call, parent)
        _settle(entry.result, result)

    def _note_failed_calls(self, turn: Turn, call: ModelCall, parent: int | None) -> None:
        """Counts this reply's calls that are malformed, and the parent's whose results begin with "Error"."""
        problems = [call_problem(one, call.tools) for one in turn.action.get("tool_calls", ())]
        self.failed_calls += [FailedCall(problem, malformed=True) for problem in problems if problem]
        if parent is None:
            return
        earlier = [
            one for one in self._model.turns[parent].action.get("tool_calls", ()) if "error" not in one
        ]
        results = [message["content"] for message in turn.observation if message["role"] == "tool"]
        for one, result in zip(earlier, results, strict=False):
            if result.startswith("Error") and not call_problem(one, call.tools):
                self.failed_calls.append(FailedCall(result.removeprefix("Error:").strip()[:300], False))

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The schemas of all the tools that the model was shown."""
        return list({tool["function"]["name"]: tool for call in self._calls for tool in call.tools}.values())

    def result(self, answer: str | None) -> AgentResult:
        """Returns the agent's answer, with the conversation that ends in the model's last reply."""
        turns = self._model.turns
        messages: list[Message] = []
        index = len(turns) - 1 if turns else None
        while index is not None:
            turn = turns[index]
            messages[:0] = [*turn.observation, turn.action]
            index = turn.link.continues if turn.link else None
        examples = {message_key(message) for message in self._task.messages}
        first_reply = next(
            (
                position
                for position, message in enumerate(messages[:-1])
                if message["role"] == "assistant" and message_key(message) not in examples
            ),
            max(len(messages) - 1, 0),
        )
        return AgentResult(messages, first_reply, answer)


def _settle(future: "asyncio.Future[ModelResult]", outcome: ModelResult | Refusal) -> None:
    if future.done():
        return
    if isinstance(outcome, Refusal):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
