"""Support for longrope, whose rotary factors change for a whole sequence once it outgrows the original
context.

transformers chooses the factors by the longest row of a batch. Here each token is predicted as the model
predicts it from its prefix alone, so a long prefix is read again from its start, with the long factors. The
ids of a long prefix carry a mark, which keeps them apart from the same tokens of a short prefix in any tree
or cache. The length at which the factors change is called the switch.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.errors import BadInput

LONG = 1 << 30  # The mark, which is added to a token id.


def _original_contexts(module: Any) -> set[int]:
    """Returns the lengths at which a rotary module switches factors. Any other module has none."""
    rope_type = getattr(module, "rope_type", None)
    if rope_type == "longrope":
        return {module.config.rope_parameters["original_max_position_embeddings"]}
    if isinstance(rope_type, dict):  # Each type of layer has its own type of rope.
        return {
            module.config.rope_parameters[layer_type]["original_max_position_embeddings"]
            for layer_type, name in rope_type.items()
            if name == "longrope"
        }
    return set()


def find_switch(model: nn.Module) -> int | None:
    """Returns the length of the longest prefix that takes the short factors, or None without longrope."""
    lengths = {length for module in model.modules() for length in _original_contexts(module)}
    if len(lengths) > 1:
        raise BadInput(f"model: its layers switch to longrope at different lengths, {sorted(lengths)}")
    return min(lengths, default=None)


def mark(length: int, switch: int | None) -> int:
    """Returns what to add to the token ids of a prefix of that length: `LONG` past the switch, or else 0."""
    return LONG if switch is not None and length > switch else 0


def readings(context: np.ndarray, sampled: np.ndarray, switch: int | None) -> list[tuple[np.ndarray, int]]:
    """Returns the token sequences that the model must read to score the completion `sampled`.

    Each comes with the number of its last positions that predict a token of the completion. There is one
    sequence, or two if the completion crosses the switch.
    """
    path = np.concatenate([context, sampled[:-1]])
    if switch is not None and len(context) <= switch < len(path):
        return [(path[:switch], switch - len(context) + 1), (path + LONG, len(path) - switch)]
    return [(path + mark(len(path), switch), len(sampled))]


@contextmanager
def following_marks(model: nn.Module, tokens: Tensor, switch: int | None) -> Iterator[None]:
    """Makes the model rotate marked tokens by the long factors and others by the short, inside the block."""
    with ExitStack() as hooks:
        if switch is not None and (tokens >= LONG).any():
            for module in filter(_original_contexts, model.modules()):
                hook = partial(_choose_factors, tokens >= LONG, switch)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


def _choose_factors(is_long: Tensor, switch: int, module: Any, args: Any, kwargs: Any, long: Any) -> Any:
    """Replaces a rotary module's output for unmarked tokens with its output under the short factors.

    This is a forward hook. A marked sequence is longer than the switch, so the module has just used the long
    factors for every token.
    """
    if "position_ids" in kwargs:
        kwargs = kwargs | {"position_ids": kwargs["position_ids"].clamp(max=switch - 1)}
    else:
        args = (args[0], args[1].clamp(max=switch - 1), *args[2:])
    short = module.forward(*args, **kwargs)
    if isinstance(long, Tensor):
        return torch.where(is_long[..., None], long, short)
    return tuple(torch.where(is_long[..., None], *pair) for pair in zip(long, short, strict=True))
