"""The agent that plays an episode by running the user's own, with a key to the endpoint."""

import asyncio
import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from sapwood.episode import Episode, Stop, Task
from sapwood.rollout.agent import EpisodeModel, Unscorable
from sapwood.rollout.chat import ChatSetup
from sapwood.rollout.endpoint.server import ClientAccount, ModelServer
from sapwood.rollout.outside.programs import Program, ServedModel
from sapwood.rollout.outside.session import AgentSession
from sapwood.utils.user_calls import announce_timeout

_TICK_SECONDS = 0.1
_START_SECONDS = 5.0  # A command that has not called the model by then no longer counts as starting.
# Calls that an agent makes in parallel arrive one by one, and a run repeats only if they are sampled
# together. So a batch waits until no call has come for a while, and longer once parallel calls were seen.
_QUIET_SECONDS, _QUIET_SECONDS_IF_PARALLEL = 0.03, 0.25
_MAX_QUIET_WAITS = 20


class OutsideAgent:
    def __init__(self, program: Program, chat: ChatSetup, model_name: str) -> None:
        self._program, self._chat = program, chat
        self._timeout = chat.config.timeout
        self._endpoint = ModelServer(model_name)
        self._episode_numbers = itertools.count()
        self._starting = asyncio.Semaphore(program.max_starting or chat.config.max_envs)
        self._sessions: set[AgentSession] = set()
        self._has_parallel_calls = False

    async def start(self) -> None:
        await self._endpoint.start()

    async def close(self) -> None:
        await self._endpoint.close()

    async def capacity(self, wanted: int) -> int:
        return wanted

    async def play(self, task: Task, model: EpisodeModel) -> Episode:
        announce_timeout.get()(self._timeout)
        session = AgentSession(task, model, self._chat)
        account = ClientAccount(session)
        # Frameworks cache their HTTP clients by URL, and a client cannot serve two episodes' event loops.
        url = f"{self._endpoint.url}/{next(self._episode_numbers)}/v1"
        answer = None
        try:
            with self._endpoint.key_for(account) as key:
                served = ServedModel(url, key, self._endpoint.model_name)
                result = await self._run(task, served, session, model)
            if not model.turns:
                refusal = account.last_refusal
                raise Unscorable(
                    f"no call to the model succeeded: {refusal}"
                    if refusal
                    else "the agent never called the model at the base URL that it was given"
                )
            answer = _take_result(result, model)
            stop = session.limit or session.last_was_cut or Stop.STOP
        except _AgentFailed as failure:
            # An agent rarely catches the error for a limit. Its episode is scored, as in an environment.
            stop = session.limit if session.limit and model.turns else Stop.ERROR
            if stop is Stop.ERROR:
                model.failures["error"] = failure
            else:
                model.failures["agent"] = Unscorable(f"it gave no result after this: {account.last_refusal}")
        except Unscorable as failure:
            stop = Stop.ERROR
            model.failures["error"] = failure
        return model.episode(
            stop, tools=session.tools, failed_calls=session.failed_calls, agent=session.result(answer)
        )

    async def _run(self, task: Task, served: ServedModel, session: AgentSession, model: EpisodeModel) -> Any:
        """Runs the user's agent, and answers its calls until it ends. Returns its result."""
        await self._starting.acquire()
        running = asyncio.create_task(self._program.run(task, served))
        running.add_done_callback(lambda _: session.close())
        self._sessions.add(session)
        try:
            with model.tool_timer:
                try:
                    waited = await _wait(session.wake, min(_START_SECONDS, self._timeout))
                finally:
                    self._starting.release()
            while not running.done():
                with model.tool_timer:
                    waited += await _wait(session.wake, self._timeout - waited)
                if running.done():
                    break
                if not session.waiting or waited > self._timeout + _TICK_SECONDS:
                    raise _AgentFailed(
                        f"the agent took over {self._timeout:g} s to call the model or end (rollout.timeout)"
                    )
                turn_count = len(model.turns)
                await self._wait_for_parallel_calls(session, model)
                await session.answer_waiting()
                # A call that is refused is no progress, or an agent could repeat one for ever.
                waited = 0.0 if len(model.turns) > turn_count else waited + _TICK_SECONDS
            try:
                return running.result()
            except Unscorable as failure:
                raise _AgentFailed(str(failure)) from None
        finally:
            self._sessions.discard(session)
            session.close()
            running.cancel()
            await asyncio.wait([running])
            if not running.cancelled():
                running.exception()  # It is not wanted, but asyncio would log it if it were never read.

    async def _wait_for_parallel_calls(self, session: AgentSession, model: EpisodeModel) -> None:
        assert model.sampling
        if not await model.sampling.wait_for_others():
            return
        for _ in range(_MAX_QUIET_WAITS):
            received, was_parallel = self._calls_received(), self._has_parallel_calls
            await asyncio.sleep(_QUIET_SECONDS_IF_PARALLEL if was_parallel else _QUIET_SECONDS)
            self._has_parallel_calls |= any(len(other.waiting) > 1 for other in self._sessions)
            if self._calls_received() == received and self._has_parallel_calls == was_parallel:
                return

    def _calls_received(self) -> int:
        return sum(session.calls_received for session in self._sessions)


class _AgentFailed(Unscorable):
    """The user's agent crashed, or ran out of time."""


async def _wait(event: asyncio.Event, seconds: float) -> float:
    """Waits for the event for at most that long, and returns the time that it counted.

    It counts ticks and not the clock. Ticks stretch when hundreds of agents compete for the interpreter, so
    that an agent is not blamed for the time in which it could not run.
    """
    waited = 0.0
    while not event.is_set() and waited < seconds:
        tick = min(_TICK_SECONDS, seconds)
        waited += tick
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(tick):
                await event.wait()
    return waited


def _take_result(result: Any, model: EpisodeModel) -> str | None:
    """Pays the agent's result if it is a reward. Returns it if it is the answer."""
    if result is None or isinstance(result, str):
        return result
    rewards = result if isinstance(result, Mapping) else {"agent": result}
    if not all(isinstance(value, int | float | np.number | np.bool_) for value in rewards.values()):
        raise Unscorable(
            f"the agent must return text, a number, a dict of numbers or None (got {result!r:.60})"
        )
    try:
        model.pay({str(name): value for name, value in rewards.items()})
    except (Unscorable, OverflowError):
        raise Unscorable("the agent returned a reward that is not a finite number") from None
    return None
