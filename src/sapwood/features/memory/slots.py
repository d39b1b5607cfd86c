"""The gated memory: a fixed set of slots, the network that writes to them, and the layers that read them.

A token points at the same slots when it is written as when it is read. So from the first step, a question
finds what was said with its words, and training need only learn which words matter.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from sapwood.features.memory.layers import (
    HEADS,
    EncoderLayer,
    Shape,
    attend,
    hooked_readers,
    join_heads,
    linear,
    normed,
    positions,
    split_heads,
)

_SHARPNESS = 3.0  # How sharply a token picks its slots before any training.
_WIDEST_GATE = 0.9999  # A gate below 1 keeps a logarithm finite.


class MemoryWriter(nn.Module):
    """Writes an interaction to the slots: `encode` reads its text, and `forward` updates a memory with it."""

    def __init__(self, shape: Shape, embedding_width: int) -> None:
        super().__init__()
        width = shape.width
        # Each slot has a learned name, without which blank slots would all act alike.
        self.names = nn.Parameter(torch.randn(shape.slots, width))
        self.address = linear(embedding_width, width)  # Maps a token to the slots that it points at.
        self.entry = linear(embedding_width, width)  # Maps a token to the encoder's input.
        self.encoder = EncoderLayer(width)
        self.aim = linear(width, width, 0.1)  # Adjusts a token's pointer by its context.
        self.strength = linear(width, HEADS, 0.1)  # Decides how strongly a token writes.
        self.query = linear(width, width, 0.1)
        self.keys_values = linear(width, 2 * width)

    def pointers(self, embedded: Tensor) -> Tensor:
        """Returns the query with which each token picks slots by name, in writing and in reading alike."""
        return _SHARPNESS * self.address(normed(embedded))

    def encode(self, embedded: Tensor, is_token: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's key and value, concatenated, and the gates that say how far each slot moves.

        Neither depends on the memory, so all the texts of a batch are encoded at once.
        """
        x = self.entry(normed(embedded))
        x = normed(self.encoder(x + positions(x.shape[1], x.shape[2], x.device) / 4, is_token))
        pointers = split_heads(self.pointers(embedded) + self.aim(x))
        names = split_heads(self.names)
        shares = (pointers @ names.mT / names.shape[-1] ** 0.5).softmax(-1)
        strengths = (self.strength(x).sigmoid() * is_token[..., None]).mT[..., None]
        keys_values = self.keys_values(x)
        # A slot stays as it is only so far as every token leaves it alone.
        unchanged = (1 - strengths * shares * _WIDEST_GATE).log().sum(-2).exp()
        return keys_values, 1 - unchanged

    def forward(self, memory: Tensor, encoded: Tensor, gates: Tensor, is_token: Tensor) -> Tensor:
        """Returns the memory after one write.

        Each slot moves part of the way to a normalised value, so no entry can exceed √width.
        """
        keys, values = encoded.chunk(2, -1)
        attended = normed(attend(self.query(memory + self.names), keys, values, is_token))
        return join_heads(torch.lerp(split_heads(memory), split_heads(attended), gates[..., None]))


class _MemoryReader(nn.Module):
    """A cross-attention layer, which adds what it reads from the slots to the decoder's hidden states."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.query = linear(hidden_width, width, 0.1)
        self.key = linear(width, width, 0.1)
        self.out = linear(width, hidden_width, 0.0)  # At zero, an untrained reader changes nothing.

    def forward(self, state: Tensor, pointers: Tensor, names: Tensor, memory: Tensor) -> Tensor:
        return self.out(attend(pointers + self.query(state), names + self.key(memory), memory))


class Slots(nn.Module):
    """The trainable part of a gated memory, which is one writer and several readers.

    The contents of the slots are not stored here. They are a tensor that belongs to each conversation.
    """

    default_shape = Shape()

    def __init__(self, shape: Shape, embedding_table: Tensor, hidden_width: int) -> None:
        super().__init__()
        self.shape = shape
        self.write = MemoryWriter(shape, embedding_table.shape[1])
        self.read = nn.ModuleList(_MemoryReader(shape.width, hidden_width) for _ in range(shape.reads))

    def reading(
        self,
        embeddings: nn.Module,
        blocks: Sequence[nn.Module],
        memory: Tensor,
        prompts: Sequence[Sequence[int]],
    ) -> AbstractContextManager[None]:
        """Returns a context in which each row of a batch reads its own row of `memory`."""

        def look_up(embedded: Tensor) -> list[Tensor]:
            return [self.write.pointers(embedded), self.write.names, memory]

        return hooked_readers(embeddings, blocks, self.read, look_up)
