"""Derives each random seed from its purpose, so that randomness never depends on what ran before."""

import hashlib
import random


def keyed_seed(*key: int | str) -> int:
    """Returns a 32-bit seed that depends only on the key, such as `keyed_seed(seed, "eval", step)`."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4])


def seed_global_generators(seed: int) -> None:
    """Seeds Python, NumPy and torch's CPU generator, so that rewards and tools repeat after a resume."""
    import numpy as np
    import torch

    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
