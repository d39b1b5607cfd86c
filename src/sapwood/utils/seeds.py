"""Randomness is keyed by what it is for, so that it never depends on what ran before."""

import hashlib
import random


def keyed_seed(*key: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4])


def seed_global_generators(seed: int) -> None:
    """Rewards and tools may draw from them, and a resumed run must give them the same."""
    import numpy as np
    import torch

    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
