"""Messages to token ids, through the model's chat template. Only the template can make a special token."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from sapwood.episode import Message

# Unicode's non-characters, which no text is meant to hold.
_BREAK, MARK = "\ufdd0", "\ufdd1"
_NO_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, KeyError)


class Template:
    def __init__(self, tokenizer: Any, eos_ids: Iterable[int], options: Mapping[str, Any]) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.is_own = tokenizer.chat_template is not None
        special = {
            token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._special_ids = special
        self._special = re.compile(
            "({})".format("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        )
        adds_bos = tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [
            tokenizer.bos_token_id
        ]
        self._bos = [tokenizer.bos_token_id] if adds_bos else []
        # A base model's files often leave out the token with which its template ends a reply.
        exchange: list[Message] = [{"role": "user", "content": "a"}, {"role": "assistant", "content": MARK}]
        if MARK not in self.render([{"role": "user", "content": MARK}]):
            raise ValueError("it leaves out the text of a user's message")
        ending = self._special.match(self.render(exchange, reply=False).rpartition(MARK)[2].lstrip())
        self.stop_ids = frozenset([*eos_ids, *([special[ending[0]]] if ending else [])])
        own_end = special[ending[0]] if ending else tokenizer.eos_token_id
        self.end = sorted(self.stop_ids)[:1] if own_end is None else [own_end]  # of a demonstrated reply
        self._stop_texts = [text for id_ in self.stop_ids if (text := self.decode([id_], True).strip())]

    def protect(self, value: Any) -> Any:
        """Breaks the spelling of each special token, so that `encode` can tell it from the template's."""
        if isinstance(value, str):
            whole = value.encode(errors="replace").decode()  # a tokenizer refuses half a character
            return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], whole)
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
        for number, piece in enumerate(self._special.split(text)):
            if number % 2:
                ids.append(self._special_ids[piece])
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

    def bridge(self, after_reply: str, reply_ended: bool, skip_to_end: bool) -> list[int]:
        """The ids between a sampled reply and the next, from what the template writes after the reply."""
        ends = [(after_reply.find(text), text) for text in self._stop_texts if text in after_reply]
        if ends and (skip_to_end or not after_reply[: min(ends)[0]].strip()):
            start, text = min(ends)
            # Encoded behind the end token, so that no tokenizer takes it for the start of a text.
            return self.encode(text + after_reply[start + len(text) :])[reply_ended:]
        return self.encode(after_reply)

    def written(self, reply: Message, tools: Sequence[Any]) -> str:
        """What the model would write for this message, up to its end token."""
        question: Message = {"role": "user", "content": "a"}
        prompt, whole = self.render([question], tools), self.render([question, reply], tools, reply=False)
        text = whole[next((at for at, one in enumerate(prompt) if whole[at : at + 1] != one), len(prompt)) :]
        return min((text.partition(end)[0] for end in self._stop_texts), key=len, default=text)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
