"""Counts the forward passes of the real scheduler, and times its bookkeeping, with no model.

    python benchmarks/scheduler.py

The work is 32 tasks with 8 replies of 2,000 tokens each, for Qwen3-4B's shape on a device of 85 GB. The time
covers the scheduler, the cache's index, the attention plan and appending each token.
"""

import time

import numpy as np
import torch

from sapwood.engines.base import Request
from sapwood.engines.cache import PrefixCache
from sapwood.engines.decoding import SequenceState
from sapwood.engines.local import cache_share
from sapwood.engines.scheduler import Scheduler
from sapwood.models.attention.blocks import Blocks
from sapwood.models.attention.pages import Pages
from sapwood.rollout.config import RolloutConfig

DEVICE_BYTES, PARAMETERS = 85e9, 4.02e9
TOKEN_BYTES = 36 * 8 * 128 * 2 * 2  # Layers, key heads, their width, a key and a value, and bfloat16.
# What stays on the device during sampling, for each parameter: the weights, and for full training also the
# sampler's bfloat16 copy and the optimizer's state.
RESIDENT_BYTES = {"LoRA": 2, "all weights, Muon": 4 + 2 + 4, "all weights, AdamW": 4 + 2 + 8}


def count(cache_tokens, max_batch):
    draw = np.random.default_rng(0)
    scheduler = Scheduler(PrefixCache(lambda: cache_tokens), max_batch)
    for prompt in draw.integers(1000, size=(32, 200)):
        scheduler.waiting += [SequenceState(Request(prompt, 2000, 1.0, seed), str) for seed in range(8)]
    passes = computed = most_rows = 0
    started = time.perf_counter()
    while scheduler.waiting or scheduler.running:
        forward_pass = scheduler.schedule()
        if table := forward_pass.page_table():
            Pages(table, torch.device("cpu"))
        if forward_pass.branches:
            Blocks(forward_pass.branches, torch.device("cpu"))
        tokens = draw.integers(150_000, size=len(scheduler.running)).tolist()
        for sequence, token in zip(scheduler.running, tokens, strict=True):
            sequence.add(token, 0.0, 0)
        passes, computed, most_rows = (
            passes + 1,
            computed + len(forward_pass.tokens),
            max(most_rows, len(tokens)),
        )
        scheduler.retire()
    return (
        f"{passes} passes, at most {most_rows} rows, {computed} tokens, {time.perf_counter() - started:.1f} s"
    )


if __name__ == "__main__":
    for name, resident in RESIDENT_BYTES.items():
        free = DEVICE_BYTES - resident * PARAMETERS
        tokens = int(free * cache_share(torch.device("cuda"), overlap=False) / TOKEN_BYTES)
        print(f"{name}: a cache of {tokens} tokens: {count(tokens, RolloutConfig().max_batch)}", flush=True)
