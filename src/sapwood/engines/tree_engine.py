"""The built-in engine, which does continuous batching over a prefix cache."""

from collections import deque
from collections.abc import Callable

import numpy as np

from sapwood.engines.cache import PrefixCache
from sapwood.engines.decoding import SequenceState, extend
from sapwood.engines.model_runner import ModelRunner
from sapwood.engines.scheduler import Scheduler
from sapwood.models.attention import Layout
from sapwood.utils.transfer import all_to_device, to_device


class TreeEngine:
    """Generates many sequences at once. Each forward pass computes only the tokens that are not cached."""

    def __init__(self, runner: ModelRunner, max_batch: int, cache_tokens: Callable[[], int]) -> None:
        self.runner = runner
        self.cache = PrefixCache(cache_tokens)
        self.scheduler = Scheduler(self.cache, max_batch, runner.network.rope_switch)
        self.tokens_computed = 0

    @property
    def waiting(self) -> deque[SequenceState]:
        return self.scheduler.waiting

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.scheduler.running)

    def clear_cache(self) -> None:
        self.scheduler.clear_cache()

    def step(self, version: int) -> list[SequenceState]:
        """Adds one token to each running sequence in one forward pass, and returns those that finish."""
        forward_pass = self.scheduler.schedule()
        device, network = self.runner.device, self.runner.network
        store = self.cache.writer(to_device(list(forward_pass.rows), device))
        layout = Layout(forward_pass.branches, device, store, forward_pass.page_table())
        # Sequences that end at the same slot, as a group's do after its prompt, share one row of logits.
        distinct_rows, logits_row_of = all_to_device(
            np.unique(forward_pass.last_rows, return_inverse=True), device
        )
        with self.runner.computing():
            logits = network.head(network.tree_body(np.array(forward_pass.tokens), layout)[distinct_rows])
        extend(list(self.scheduler.running), logits[logits_row_of], version)
        self.tokens_computed += len(forward_pass.tokens)
        return self.scheduler.retire()
