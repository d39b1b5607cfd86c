"""Longrope, whose rotary factors change for a whole sequence once it outgrows the original context.

transformers chooses the factors by the longest row of a batch. Here each token is predicted as the model
predicts it from its prefix alone, so a long prefix is read again from its start, with the long factors.
Its ids carry a mark, which keeps it apart from the same tokens of a short prefix in any tree or cache.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.errors import BadInput

LONG = 1 << 30  # the mark, which is added to an id


def _original_contexts(module: Any) -> set[int]:
    kinds = getattr(module, "rope_type", None)
    if kinds == "longrope":
        return {module.config.rope_parameters["original_max_position_embeddings"]}
    if isinstance(kinds, dict):  # one for each type of layer
        own = [module.config.rope_parameters[key] for key, kind in kinds.items() if kind == "longrope"]
        return {settings["original_max_position_embeddings"] for settings in own}
    return set()


def find_switch(model: nn.Module) -> int | None:
    """The length of the longest prefix that takes the short factors, or None without longrope."""
    lengths = {length for module in model.modules() for length in _original_contexts(module)}
    if len(lengths) > 1:
        raise BadInput(f"model: its layers switch to longrope at different lengths, {sorted(lengths)}")
    return min(lengths, default=None)


def mark(length: int, switch: int | None) -> int:
    """What to add to the ids of a prefix of that length."""
    return LONG if switch is not None and length > switch else 0


def readings(context: np.ndarray, sampled: np.ndarray, switch: int | None) -> list[tuple[np.ndarray, int]]:
    """The paths that score a completion, each with how many of its last positions predict a token of it."""
    path = np.concatenate([context, sampled[:-1]])
    if switch is not None and len(context) <= switch < len(path):
        return [(path[:switch], switch - len(context) + 1), (path + LONG, len(path) - switch)]
    return [(path + mark(len(path), switch), len(sampled))]


@contextmanager
def following_marks(model: nn.Module, tokens: Tensor, switch: int | None) -> Iterator[None]:
    """Meanwhile each of these tokens is rotated by the factors that its own mark asks for."""
    with ExitStack() as hooks:
        if switch is not None and (is_long := tokens >= LONG).any():
            for module in filter(_original_contexts, model.modules()):
                hook = partial(_by_token, is_long, switch)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


def _by_token(is_long: Tensor, switch: int, module: Any, args: Any, kwargs: Any, long: Any) -> Any:
    """A marked path passes the switch, so the module has just used the long factors for every token."""
    if "position_ids" in kwargs:
        kwargs = kwargs | {"position_ids": kwargs["position_ids"].clamp(max=switch - 1)}
    else:
        args = (args[0], args[1].clamp(max=switch - 1), *args[2:])
    short = module.forward(*args, **kwargs)
    if isinstance(long, Tensor):
        return torch.where(is_long[..., None], long, short)
    return tuple(torch.where(is_long[..., None], *pair) for pair in zip(long, short, strict=True))
