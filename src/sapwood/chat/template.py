"""Messages to token ids, through the model's chat template. Only the template can make a special token."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

Message = dict[str, Any]

# Unicode's non-characters, which no text is meant to hold.
_BREAK, MARK = "\ufdd0", "\ufdd1"
_NO_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, KeyError)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of these texts, as its one group."""
    return re.compile("({})".format("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"))


def shared_length(one: str, other: str) -> int:
    """Of the start that two texts have in common."""
    if other.startswith(one):
        return len(one)
    return next(at for at, letter in enumerate(one) if other[at : at + 1] != letter)


class Template:
    """A tokenizer and its chat template."""

    def __init__(self, tokenizer: Any, eos_ids: Iterable[int], options: Mapping[str, Any]) -> None:
        self.tokenizer, self.options, self.eos_ids = tokenizer, options, frozenset(eos_ids)
        self.is_own = tokenizer.chat_template is not None
        self.special_ids = {
            token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self.special = any_of(self.special_ids)
        adds_bos = tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [
            tokenizer.bos_token_id
        ]
        self._bos = [tokenizer.bos_token_id] if adds_bos else []
        if MARK not in self.render([{"role": "user", "content": MARK}]):
            raise ValueError("it leaves out the text of a user's message that is not a list of parts")

    def protect(self, value: Any) -> Any:
        """Breaks the spelling of each special token, so that `encode` can tell it from the template's."""
        if isinstance(value, str):
            whole = value.encode(errors="replace").decode()  # a tokenizer refuses half a character
            return self.special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], whole)
        if isinstance(value, Mapping):
            return {self.protect(key): self.protect(member) for key, member in value.items()}
        return [self.protect(member) for member in value] if isinstance(value, list | tuple) else value

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = (), reply: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            self.protect(messages),
            tools=self.protect(tools) or None,
            chat_template=None if self.is_own else _NO_TEMPLATE,
            add_generation_prompt=reply,
            tokenize=False,
            **self.options,
        )

    def encode(self, text: str) -> list[int]:
        if _BREAK not in text:
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids = []
        for number, piece in enumerate(self.special.split(text)):
            if number % 2:
                ids.append(self.special_ids[piece])
            elif piece:
                plain = piece.replace(_BREAK, "")
                ids += self.tokenizer.encode(
                    plain, add_special_tokens=False, split_special_tokens=True, verbose=False
                )
        return ids

    def encode_start(self, text: str) -> list[int]:
        """Text that no template of the model's own has framed gets the tokenizer's BOS, once."""
        ids = self.encode(text)
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def encode_prompt(self, rendered: str) -> list[int]:
        return self.encode(rendered) if self.is_own else self.encode_start(rendered)

    def encode_after(self, start: str, text: str) -> list[int]:
        """The ids of text that goes on from `start`. Alone, some tokenizers would put a space before it."""
        before, both = self.encode(start), self.encode(start + text)
        return both[len(before) :] if both[: len(before)] == before else self.encode(text)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
