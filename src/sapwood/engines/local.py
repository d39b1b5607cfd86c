"""The built-in sampler: runs an engine in this process, and answers on the event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import psutil
import torch

from sapwood.engines.base import Generation, Request
from sapwood.engines.decoding import SequenceState
from sapwood.engines.model_runner import ModelRunner
from sapwood.engines.plain_engine import PlainEngine
from sapwood.engines.tree_engine import TreeEngine
from sapwood.models.policy import CausalPolicy
from sapwood.utils.background import in_main_thread

_CACHE_SHARE_OF_MEMORY = 0.15


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return psutil.virtual_memory().total


class Engine(Protocol):
    """Advances the sequences that are waiting, one forward pass at a time."""

    replica: ModelRunner
    waiting: deque[SequenceState]

    @property
    def busy(self) -> bool: ...

    def step(self, version: int) -> list[SequenceState]:
        """Runs one forward pass, and returns the sequences that it finished."""

    def forget(self) -> None:
        """Drops whatever it has cached, since the weights are about to change."""


def _causal_engine(policy: CausalPolicy, runner: ModelRunner, max_batch: int) -> Engine:
    if policy.model.no_tree:
        return PlainEngine(runner, max_batch)
    cache_bytes = total_memory(policy.device) * _CACHE_SHARE_OF_MEMORY
    cache_tokens = int(cache_bytes / (policy.model.cache_width * policy.dtype.itemsize))
    return TreeEngine(runner, max_batch, cache_tokens)


class LocalSampler:
    """With `overlap` it has its own thread, its own weights and half of the cores.

    Otherwise it runs on the learner's thread while that waits: a second pool of threads would slow both.
    """

    def __init__(
        self,
        policy: CausalPolicy,
        max_batch: int,
        overlap: bool = False,
        new_engine: Callable[[ModelRunner, int], Engine] | None = None,
    ) -> None:
        """`new_engine` makes the engine of a policy that does not decode as a causal model does."""
        runner = ModelRunner(policy.model, policy.dtype, own_weights=overlap)
        self.engine = (
            new_engine(runner, max_batch) if new_engine else _causal_engine(policy, runner, max_batch)
        )
        self.version = 0
        self.forward_passes = 0
        self._decode = policy.files.tokenizer.decode
        self._lock = threading.Lock()
        self._arrived: list[SequenceState] = []
        self._fresh = False
        self._futures: dict[SequenceState, asyncio.Future[Generation]] = {}
        self._pump: asyncio.Task[None] | None = None
        self._trained = {name for name, p in policy.model.named_parameters() if p.requires_grad}
        self._dropped: Mapping[str, Any] = {}
        self._cores = torch.get_num_threads()
        self._thread = None
        if overlap:
            half = max(1, self._cores // 2)
            torch.set_num_threads(half)
            self._thread = ThreadPoolExecutor(1, "sapwood-sampler", torch.set_num_threads, (half,))
        else:  # a lambda, since copying the model would copy a bound method's object too
            policy.model.register_forward_pre_hook(lambda *_: self._make_room(policy.model))

    def submit(self, requests: Sequence[Request], fresh: bool = False) -> list["asyncio.Future[Generation]"]:
        drafts = [SequenceState(request, self._decode) for request in requests]
        for draft in drafts:
            self._futures[draft] = asyncio.get_running_loop().create_future()
            self._futures[draft].add_done_callback(partial(self._release, draft))
        self._arrived += drafts
        self._fresh |= fresh
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        return [self._futures[draft] for draft in drafts]

    def _release(self, draft: SequenceState, _: object) -> None:
        draft.abandoned = True
        del self._futures[draft]

    async def _run(self) -> None:
        try:
            while self._arrived or self.engine.busy:
                step = partial(self._step, self._arrived, self._fresh)
                self._arrived, self._fresh = [], False
                done = await (
                    asyncio.wrap_future(self._thread.submit(step)) if self._thread else in_main_thread(step)
                )
                for draft in done:
                    if (future := self._futures.get(draft)) and not future.done():
                        future.set_result(draft.reply())
        except Exception as error:
            for future in self._futures.values():
                if not future.done():
                    future.set_exception(error)

    def _step(self, arrived: list[SequenceState], fresh: bool) -> list[SequenceState]:
        with self._lock:
            if fresh:
                self.engine.forget()
            self.engine.waiting = deque(
                draft for draft in (*self.engine.waiting, *arrived) if not draft.abandoned
            )
            if not self.engine.busy:
                return []
            self.engine.replica.load(self._dropped)  # if no update came of the learner's work
            self._dropped = {}
            self.forward_passes += 1
            return self.engine.step(self.version)

    def load(self, weights: Mapping[str, Any], version: int) -> None:
        with self._lock:
            if weights:
                self.engine.forget()
                self.engine.replica.load(weights)
                self._dropped = {}
            self.version = version

    def _make_room(self, model: torch.nn.Module) -> None:
        """The learner is about to compute, and can use the memory of the cache and of the copied weights."""
        with self._lock:
            self._dropped = {name: p for name, p in model.named_parameters() if name in self._trained}
            self.engine.forget()
            self.engine.replica.drop(self._dropped)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)
            torch.set_num_threads(self._cores)
