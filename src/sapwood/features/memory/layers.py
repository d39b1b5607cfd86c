"""The shape of a memory, and the layers and hooks that both kinds of memory are built from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

HEADS = 4


class Shape(NamedTuple):
    """A memory's number of slots, the width of each, its number of read layers, and its kind."""

    slots: int = 16
    width: int = 64
    reads: int = 4  # This many of the decoder's blocks are followed by a read.
    kind: str = "gated"


def normed(x: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:])


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    """Returns a linear layer without bias, initialised so that it scales its input by about `gain`."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


def split_heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (HEADS, -1)).transpose(-2, -3)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(-2, -3).flatten(-2)


def attend(queries: Tensor, keys: Tensor, values: Tensor, is_token: Tensor | None = None) -> Tensor:
    """Computes multi-head attention. `is_token` is False for the keys that are padding."""
    mask = None if is_token is None else is_token[:, None, None]
    queries, keys, values = (split_heads(x) for x in (queries, keys, values))
    return join_heads(scaled_dot_product_attention(queries, keys, values, mask))


def positions(length: int, width: int, device: torch.device) -> Tensor:
    """Returns sinusoidal position embeddings."""
    frequencies = 1000 ** -torch.linspace(0, 1, width // 2, device=device)
    angles = torch.arange(length, device=device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)


class EncoderLayer(nn.Module):
    """One bidirectional transformer layer, which reads the text of an interaction."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = linear(width, 3 * width, 0.5)
        self.out = linear(width, width, 0.1)
        self.up = linear(width, 2 * width)
        self.down = linear(2 * width, width, 0.1)

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        queries, keys, values = self.qkv(normed(x)).chunk(3, -1)
        x = x + self.out(attend(queries, keys, values, is_token))
        return x + self.down(gelu(self.up(normed(x))))


@contextmanager
def hooked_readers(
    embeddings: nn.Module,
    blocks: Sequence[nn.Module],
    readers: nn.ModuleList,
    look_up: Callable[[Tensor], Sequence[Tensor]],
) -> Iterator[None]:
    """Runs the readers on the outputs of evenly spaced `blocks`, until the `with` block ends.

    `look_up` is given the embedded tokens of each forward pass, and returns the readers' other arguments.
    Both compute in float32.
    """
    found: list[Tensor] = []

    def after_embeddings(module: nn.Module, arguments: Any, embedded: Tensor) -> None:
        with torch.autocast(embedded.device.type, enabled=False):
            found[:] = look_up(embedded.float())

    def after_block(reader: nn.Module, block: nn.Module, arguments: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return (after_block(reader, block, arguments, output[0]), *output[1:])
        with torch.autocast(output.device.type, enabled=False):
            state = output.float()
            # The change is scaled to the state, whose size differs a hundredfold between models and layers.
            change = reader(normed(state), *found) * state.square().mean(-1, keepdim=True).sqrt()
        return output + change.to(output.dtype)

    with ExitStack() as hooks:
        hooks.enter_context(embeddings.register_forward_hook(after_embeddings))
        for number, reader in enumerate(readers):
            block = blocks[number * len(blocks) // len(readers)]
            hooks.enter_context(block.register_forward_hook(partial(after_block, reader)))
        yield
