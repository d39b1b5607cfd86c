"""Randomness is keyed by what it is for, so that it never depends on what ran before."""

import hashlib


def keyed_seed(*key: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4])
