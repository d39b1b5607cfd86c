"""The built-in sampler, which runs an inference engine in this process and resolves asyncio futures."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import torch

from sapwood.engines.base import Generation, Request
from sapwood.engines.decoding import SequenceState
from sapwood.engines.hybrid_engine import HybridEngine
from sapwood.engines.model_runner import ModelRunner
from sapwood.engines.plain_engine import PlainEngine
from sapwood.engines.tree_engine import TreeEngine
from sapwood.errors import RunFailed
from sapwood.models.policy import CausalPolicy
from sapwood.utils.background import in_main_thread
from sapwood.utils.hardware import free_memory, is_out_of_memory

# The cache may take this share of the memory that is free when it begins to fill. A CPU's memory also serves
# other programs, and with `overlap` the learner needs its share at the same time.
_SHARE_ON_GPU, _SHARE_ON_CPU, _SHARE_WITH_OVERLAP = 0.8, 0.5, 0.25
_OUT_OF_MEMORY = "sampling ran out of memory. Lower rollout.cache_tokens or rollout.max_batch, or use [lora]"


def cache_share(device: torch.device, overlap: bool) -> float:
    if overlap:
        return _SHARE_WITH_OVERLAP
    return _SHARE_ON_GPU if device.type == "cuda" else _SHARE_ON_CPU


class Engine(Protocol):
    """Advances the sequences that are waiting, one forward pass at a time."""

    runner: ModelRunner

    @property
    def waiting(self) -> deque[SequenceState]: ...

    @property
    def busy(self) -> bool: ...

    def step(self, version: int) -> list[SequenceState]:
        """Runs one forward pass, and returns the sequences that it finished."""

    def clear_cache(self) -> None:
        """Empties the cache, such as before the weights change."""


def _causal_engine(
    policy: CausalPolicy, runner: ModelRunner, max_batch: int, cache_tokens: Callable[[], int]
) -> Engine:
    """Returns the engine that shares prefixes between sequences, or the plain one if the model cannot."""
    if policy.model.why_no_tree:
        return PlainEngine(runner, max_batch)
    if policy.model.is_recurrent:
        return HybridEngine(runner, max_batch, cache_tokens)
    return TreeEngine(runner, max_batch, cache_tokens)


class LocalSampler:
    """Samples with the policy's model in this process.

    With `overlap`, it samples while the learner trains, so it has its own thread, its own copy of the weights
    and half of the cores. Otherwise it runs on the learner's thread while the learner waits, because a second
    pool of threads would slow both.
    """

    def __init__(
        self,
        policy: CausalPolicy,
        max_batch: int,
        overlap: bool = False,
        new_engine: Callable[[ModelRunner, int], Engine] | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        """`new_engine` replaces the default engine, for a policy that does not decode as a causal model."""
        runner = ModelRunner(policy.model, policy.dtype, own_weights=overlap)

        def cache_capacity() -> int:
            free_bytes = free_memory(policy.device) * cache_share(policy.device, overlap)
            return cache_tokens or int(free_bytes / (policy.model.cache_width * policy.dtype.itemsize))

        if new_engine:
            self.engine = new_engine(runner, max_batch)
        else:
            self.engine = _causal_engine(policy, runner, max_batch, cache_capacity)
        self.version = 0
        self.forward_passes = 0
        self._decode = policy.files.tokenizer.decode
        self._lock = threading.Lock()
        self._new_sequences: list[SequenceState] = []  # Submitted, but not yet handed to the engine.
        self._fresh = False
        self._has_cancellations = False  # Only then is the queue searched, since it may be long.
        self._futures: dict[SequenceState, asyncio.Future[Generation]] = {}
        self._stepping_task: asyncio.Task[None] | None = None
        self._trainable_names = {
            name for name, parameter in policy.model.named_parameters() if parameter.requires_grad
        }
        self._weights_to_reload: Mapping[str, Any] = {}  # The runner freed its copies for the learner.
        self._cores = torch.get_num_threads()
        self._executor = None
        if overlap:
            half = max(1, self._cores // 2)
            torch.set_num_threads(half)
            self._executor = ThreadPoolExecutor(1, "sapwood-sampler", torch.set_num_threads, (half,))
        else:
            # The hook is a lambda, or a deep copy of the model would copy this sampler along with it.
            policy.model.register_forward_pre_hook(lambda *_: self._free_memory_for_learner(policy.model))

    def submit(self, requests: Sequence[Request], fresh: bool = False) -> list["asyncio.Future[Generation]"]:
        sequences = [SequenceState(request, self._decode) for request in requests]
        for sequence in sequences:
            self._futures[sequence] = asyncio.get_running_loop().create_future()
            self._futures[sequence].add_done_callback(partial(self._release, sequence))
        self._new_sequences += sequences
        self._fresh |= fresh
        if self._stepping_task is None or self._stepping_task.done():
            self._stepping_task = asyncio.create_task(self._step_until_idle())
        return [self._futures[sequence] for sequence in sequences]

    def _release(self, sequence: SequenceState, future: "asyncio.Future[Generation]") -> None:
        """Forgets a sequence whose future is done. If that was cancelled, the engine stops generating it."""
        sequence.abandoned = True
        self._has_cancellations |= future.cancelled() or future.exception() is not None
        del self._futures[sequence]

    async def _step_until_idle(self) -> None:
        try:
            while self._new_sequences or self.engine.busy:
                step = partial(self._step, self._new_sequences, self._fresh)
                self._new_sequences, self._fresh = [], False
                if self._executor:
                    finished = await asyncio.wrap_future(self._executor.submit(step))
                else:
                    finished = await in_main_thread(step)
                for sequence in finished:
                    if (future := self._futures.get(sequence)) and not future.done():
                        future.set_result(sequence.reply())
        except Exception as error:
            failure = RunFailed(_OUT_OF_MEMORY) if is_out_of_memory(error) else error
            for future in self._futures.values():
                if not future.done():
                    future.set_exception(failure)

    def _step(self, new_sequences: list[SequenceState], fresh: bool) -> list[SequenceState]:
        """Hands the new sequences to the engine, runs one forward pass, and returns those that finished."""
        with self._lock:
            if fresh:
                self.engine.clear_cache()
            waiting = self.engine.waiting
            waiting.extend(new_sequences)
            if self._has_cancellations:
                self._has_cancellations = False
                wanted = [sequence for sequence in waiting if not sequence.abandoned]
                waiting.clear()
                waiting.extend(wanted)
            if not self.engine.busy:
                return []
            # This restores the copies that were freed for the learner, if no `load` followed.
            self.engine.runner.load(self._weights_to_reload)
            self._weights_to_reload = {}
            self.forward_passes += 1
            return self.engine.step(self.version)

    def load(self, weights: Mapping[str, Any], version: int) -> None:
        with self._lock:
            if weights:
                self.engine.clear_cache()
                self.engine.runner.load(weights)
                self._weights_to_reload = {}
            self.version = version

    def _free_memory_for_learner(self, model: torch.nn.Module) -> None:
        """Frees the cache and the copies of the trainable weights, before the learner's forward pass."""
        with self._lock:
            self._weights_to_reload = {
                name: parameter
                for name, parameter in model.named_parameters()
                if name in self._trainable_names
            }
            self.engine.clear_cache()
            self.engine.runner.drop(self._weights_to_reload)

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(cancel_futures=True)
            torch.set_num_threads(self._cores)
