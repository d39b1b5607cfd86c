"""The associative memory, which gives back words that training never had.

The slots are the rows of a matrix that maps keys to values, and the delta rule writes to it (Schlag, Irie and
Schmidhuber 2021). Keys and values are fixed projections of the model's token embeddings, so they serve every
token alike. Training learns only which tokens to link, and when to say what was found.

Each token is written under two keys. Its `next` key leads to the token after it, which spells out a word of
several tokens. Its `link` key leads to the token of the same text that the writer picks, such as the start of
the value that goes with a name.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, normalize, pad

from sapwood.errors import BadInput
from sapwood.features.memory.layers import EncoderLayer, Shape, hooked_readers, linear, normed, positions
from sapwood.features.memory.replay import embed

_KEYS = 2  # A token has a `next` key and a `link` key, in this order.
_SMALL_WIDTH = 64  # The width of the networks that decide what to link and when to read.
_NEXT_TOKEN_LOGIT = 8.0
_WHITENED_TOKENS = 32_768
_VARIANCE_FLOOR = 0.05  # This keeps whitening from magnifying a direction that the embeddings hardly use.
# A match is the mean square of what a prompt's key finds, less what a random key would find. A value's own is
# about 1. The memory is silent below the first figure, and acts in full above the second.
_MATCH_RANGE = (0.14, 0.2)


def _whitening(table: Tensor) -> Tensor:
    """Returns the matrix that gives the normalised embeddings the same variance in every direction.

    A pretrained model's embeddings share a large common part, which would make all keys alike.
    """
    rows = normed(table.detach()[:: max(len(table) // _WHITENED_TOKENS, 1)].float().cpu())
    variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    return directions * (variances + _VARIANCE_FLOOR).rsqrt() @ directions.T


class AssociativeWriter(nn.Module):
    """Writes an interaction to the matrix: `encode` reads its text, and `forward` updates a memory."""

    key_projection: Tensor
    value_projection: Tensor

    def __init__(self, shape: Shape, embedding_table: Tensor) -> None:
        super().__init__()
        embedding_width = embedding_table.shape[1]
        whitening = _whitening(embedding_table)
        self.register_buffer("key_projection", torch.randn(_KEYS * shape.slots, embedding_width) @ whitening)
        gain = max(shape.width / embedding_width, 1) ** 0.5  # Values keep their size in a wider memory.
        rotation = nn.init.orthogonal_(torch.empty(shape.width, embedding_width), gain)
        self.register_buffer("value_projection", rotation @ whitening)
        self.entry = linear(embedding_width, _SMALL_WIDTH)
        self.previous = linear(embedding_width, _SMALL_WIDTH)  # The word before a value often marks it.
        for layer in (self.entry, self.previous):
            layer.weight.data = layer.weight.data @ whitening
        self.encoder = EncoderLayer(_SMALL_WIDTH)
        self.queries_keys = linear(_SMALL_WIDTH, 2 * _SMALL_WIDTH, 0.3)  # Chooses what a token is linked to.
        self.salience = linear(_SMALL_WIDTH, _KEYS, 0.1)  # Draws links to a token, from all the others.
        self.strength = linear(_SMALL_WIDTH, _KEYS, 0.1)  # Decides how strongly a token writes.
        self.topic = linear(_SMALL_WIDTH, 1, 0.1)  # Chooses the tokens of a prompt that are looked up.

    def keys(self, embedded: Tensor) -> Tensor:
        """Returns unit vectors of the shape [texts, 2, tokens, slots]."""
        keys = (normed(embedded) @ self.key_projection.T).unflatten(-1, (_KEYS, -1))
        return normalize(keys, dim=-1).transpose(1, 2)

    def _in_context(self, embedded: Tensor, is_token: Tensor) -> Tensor:
        tokens = normed(embedded)
        x = self.entry(tokens) + self.previous(pad(tokens, (0, 0, 1, -1)))
        return normed(self.encoder(x + positions(x.shape[1], x.shape[2], x.device), is_token))

    def encode(self, embedded: Tensor, is_token: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the keys and values to write, concatenated, and the strength of each write."""
        x = self._in_context(embedded, is_token)
        queries, keys = self.queries_keys(x).unflatten(-1, (2, _KEYS, -1)).permute(2, 0, 3, 1, 4)
        logits = queries @ keys.mT / keys.shape[-1] ** 0.5 + self.salience(x).mT[:, :, None]
        is_next = torch.ones(x.shape[1] - 1, device=x.device).diag(1)
        logits = logits + torch.stack([_NEXT_TOKEN_LOGIT * is_next, torch.zeros_like(is_next)])
        attention = logits.masked_fill(~is_token[:, None, None], -torch.inf).softmax(-1)
        values = attention @ (normed(embedded) @ self.value_projection.T)[:, None]
        strengths = (self.strength(x) + 1).sigmoid() * is_token[..., None]
        return torch.cat([self.keys(embedded), values], -1).flatten(1, 2), strengths.mT.flatten(1)

    def forward(self, memory: Tensor, encoded: Tensor, strengths: Tensor, is_token: Tensor) -> Tensor:
        """Returns the memory after each key in turn has moved what it leads to towards its value.

        One triangular solve gives the result of that loop (Yang et al. 2024).
        """
        keys, values = encoded.split(list(memory.shape[1:]), -1)
        overlaps = strengths[..., None] * keys @ keys.mT
        errors = strengths[..., None] * (values - keys @ memory)
        return memory + keys.mT @ torch.linalg.solve_triangular(
            overlaps, errors, upper=False, unitriangular=True
        )

    def recall(self, memory: Tensor, embedded_prompts: Tensor, is_token: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what the topic of each row's prompt is linked to, and how well it matched, from 0 to 1.

        The match passes no gradient. If it did, training would force a match through tokens that every text
        has, and the memory would answer unrelated questions.
        """
        logits = self.topic(self._in_context(embedded_prompts, is_token))
        weights = logits.masked_fill(~is_token[..., None], -torch.inf).softmax(1)
        found = normalize(weights.mT @ self.keys(embedded_prompts)[:, 1], dim=-1) @ memory
        excess = found.square().mean(-1, keepdim=True) - memory.square().mean((1, 2), keepdim=True)
        low, high = _MATCH_RANGE
        return normed(found), ((excess.detach() - low) / (high - low)).clamp(0, 1)


class _AssociativeReader(nn.Module):
    """Decides from the decoder's state whether to say the recalled token, or the next token of a word."""

    def __init__(self, hidden_width: int) -> None:
        super().__init__()
        # With these two at zero, an untrained reader changes nothing.
        self.gains = linear(hidden_width, 2, 0.0)
        self.out = linear(_SMALL_WIDTH, hidden_width, 0.0)
        self.up = linear(hidden_width, _SMALL_WIDTH)

    def forward(
        self, state: Tensor, match: Tensor, recalled: Tensor, following: Tensor, to_embedding: Tensor
    ) -> Tensor:
        recalled_gain, following_gain = (self.gains(state) / 2).chunk(2, -1)
        copied = (recalled_gain * recalled + following_gain * following) @ to_embedding
        wording = self.out(gelu(self.up(state)))  # This shapes the words around the value.
        return match * (copied + wording)


class AssociativeSlots(nn.Module):
    """The trainable part of an associative memory, which is one writer and several readers."""

    default_shape = Shape(slots=256, width=256, kind="associative")

    def __init__(self, shape: Shape, embedding_table: Tensor, hidden_width: int) -> None:
        super().__init__()
        if embedding_table.shape[1] != hidden_width:
            raise BadInput(
                f'memory.kind = "associative" adds embeddings to hidden states, and this model\'s differ in '
                f"width ({embedding_table.shape[1]} and {hidden_width})"
            )
        self.shape = shape
        self.write = AssociativeWriter(shape, embedding_table)
        self.read = nn.ModuleList(_AssociativeReader(hidden_width) for _ in range(shape.reads))

    def reading(
        self,
        embeddings: nn.Module,
        blocks: Sequence[nn.Module],
        memory: Tensor,
        prompts: Sequence[Sequence[int]],
    ) -> AbstractContextManager[None]:
        """Returns a context in which each row of a batch reads its own row of `memory`."""
        with torch.autocast(memory.device.type, enabled=False):
            recalled, match = self.write.recall(memory, *embed(embeddings, prompts, memory.device))

        def look_up(embedded: Tensor) -> list[Tensor]:
            return [match, recalled, self.write.keys(embedded)[:, 0] @ memory, self.write.value_projection]

        last_third = blocks[2 * len(blocks) // 3 :]  # This is where a token is chosen.
        return hooked_readers(embeddings, last_third, self.read, look_up)
