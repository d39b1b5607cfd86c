"""Turns messages into token ids with the model's chat template.

Only the template can produce a special token. Text in a message that spells one is encoded as plain text.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

Message = dict[str, Any]

_SPLIT_TOKENS = 64  # A text that is cut within a word may need a few more tokens there.
# These are Unicode non-characters, which no real text holds.
_BREAK = "\ufdd0"  # `escape_special_tokens` puts this inside text that spells a special token.
MARK = "\ufdd1"  # This is put into a message to see where the template renders it.
_FALLBACK_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, KeyError)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern whose one group matches any of the texts, preferring the longest."""
    alternatives = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    never_matches = "(?!)"
    return re.compile(f"({alternatives or never_matches})")


def shared_length(first: str, second: str) -> int:
    """Returns the length of the prefix that two texts have in common."""
    if second.startswith(first):
        return len(first)
    return next(index for index, character in enumerate(first) if second[index : index + 1] != character)


class Template:
    """A tokenizer and its chat template. A tokenizer without one gets a plain "User: ..." template.

    `options` are passed on to `apply_chat_template`, such as `enable_thinking`.
    """

    def __init__(self, tokenizer: Any, eos_ids: Iterable[int], options: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.eos_ids = frozenset(eos_ids)
        self.has_chat_template = (
            tokenizer.chat_template is not None
        )  # This is false if the fallback template is used.
        self.special_ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special
        }
        self.special = any_of(self.special_ids)
        bos_id = tokenizer.bos_token_id
        adds_bos = bos_id is not None and tokenizer.encode("a")[:1] == [bos_id]
        self._bos = [bos_id] if adds_bos else []
        if MARK not in self.render([{"role": "user", "content": MARK}]):
            raise ValueError("it leaves out the text of a user's message that is not a list of parts")

    def escape_special_tokens(self, value: Any) -> Any:
        """Escapes text that spells a special token, at any depth, so that `encode` keeps it as plain text."""
        if isinstance(value, str):
            text = value.encode(errors="replace").decode()  # A tokenizer refuses a lone surrogate.
            return self.special.sub(lambda token: token[0][0] + _BREAK + token[0][1:], text)
        if isinstance(value, Mapping):
            return {
                self.escape_special_tokens(key): self.escape_special_tokens(member)
                for key, member in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.escape_special_tokens(member) for member in value]
        return value

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = (), reply: bool = True) -> str:
        """Returns the conversation as text for `encode`. `reply` adds the generation prompt."""
        return self.tokenizer.apply_chat_template(
            self.escape_special_tokens(messages),
            tools=self.escape_special_tokens(tools) or None,
            chat_template=None if self.has_chat_template else _FALLBACK_TEMPLATE,
            add_generation_prompt=reply,
            tokenize=False,
            **self.options,
        )

    def is_surely_longer(self, text: str, limit: int) -> bool:
        """Whether the beginning of a long text already has far more than `limit` tokens.

        Tokenizing takes over a hundred bytes of memory for each character, so a huge text is never tokenized.
        """
        characters = 16 * (limit + _SPLIT_TOKENS)
        while characters < len(text):
            if len(self.encode(self.escape_special_tokens(text[:characters]))) > limit + _SPLIT_TOKENS:
                return True
            characters *= 4
        return False

    def encode(self, text: str) -> list[int]:
        """Returns the token ids of a text, in which escaped special tokens are plain text."""
        if _BREAK not in text:
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids = []
        for index, piece in enumerate(self.special.split(text)):
            if index % 2:  # `split` alternates between plain text and special tokens.
                ids.append(self.special_ids[piece])
            elif piece:
                plain = piece.replace(_BREAK, "")
                ids += self.tokenizer.encode(
                    plain, add_special_tokens=False, split_special_tokens=True, verbose=False
                )
        return ids

    def encode_start(self, text: str) -> list[int]:
        """Encodes text that begins a sequence, with one BOS token in front if the tokenizer uses one."""
        ids = self.encode(text)
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def encode_prompt(self, rendered: str) -> list[int]:
        """Encodes the output of `render`. A model's own template has already written any BOS token."""
        return self.encode(rendered) if self.has_chat_template else self.encode_start(rendered)

    def encode_after(self, start: str, text: str) -> list[int]:
        """Returns the ids that `text` has after `start`. Alone, some tokenizers would prefix a space."""
        start_ids = self.encode(start)
        joined_ids = self.encode(start + text)
        if joined_ids[: len(start_ids)] == start_ids:
            return joined_ids[len(start_ids) :]
        return self.encode(text)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Returns the text of token ids. Special tokens are kept only if `special` is true."""
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
