"""How one family of models frames its replies. It is learned by rendering trial messages."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from sapwood.chat.calls import Schemas, make_call
from sapwood.chat.literals import Cursor
from sapwood.chat.reasoning import KNOWN_MARKS, REASONING_FIELDS, THINK, Marks, reasoning_of
from sapwood.chat.syntaxes import EXAMPLE_ARGUMENTS, EXAMPLE_NAME, TAG, Syntax, candidates
from sapwood.chat.tags import TagCalls, closing_tags, present_in_tags
from sapwood.chat.template import TEMPLATE_ERRORS, Message, Template, any_of, shared_length

QUESTION: Message = {"role": "user", "content": "trial question"}
_ANSWER, _THOUGHT, _RESULT = "trial answer", "trial thought", "trial result"
_REPLY: Message = {"role": "assistant", "content": _ANSWER}
_PARAMETERS = {
    "first_key": {"type": "string", "description": "a"},
    "second_key": {"type": "array", "items": {"type": "integer"}, "description": "b"},
}
EXAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": EXAMPLE_NAME,
            "description": "c",
            "parameters": {"type": "object", "properties": _PARAMETERS, "required": list(_PARAMETERS)},
        },
    }
]


def example_call(arguments: dict[str, Any] = EXAMPLE_ARGUMENTS) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [make_call(EXAMPLE_NAME, arguments)]}


class ChatFormat:
    """Making one raises one of TEMPLATE_ERRORS for a template that refuses a plain conversation."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.has_parser = bool(getattr(template.tokenizer, "response_template", None))
        # The key of a message from which the template takes reasoning, if it writes any.
        self.reasoning_field = self._find_reasoning_field()
        found = self._find_marks()
        self.marks, self.knows_reasoning = found or THINK, found is not None
        plain, in_history = (
            self.written([QUESTION], _REPLY, ()),
            template.render([QUESTION, _REPLY, QUESTION]),
        )
        # Templates for base models may frame one question and nothing else.
        self.writes_replies = _ANSWER in plain and _ANSWER in in_history
        if not self.writes_replies:
            plain, in_history = _ANSWER, _ANSWER
        before, _, after = self.without_empty_reasoning(plain).partition(_ANSWER)
        if not self.marks.answer and template.special.search(before):
            opens_answer = before.strip()
            self.marks = Marks(
                self.marks.open, self.marks.close.removesuffix(opens_answer).strip(), opens_answer
            )
        self.marks_are_special = bool(template.special.search(self.marks.open + self.marks.close))

        self._stops = {
            text: id_ for id_ in template.eos_ids if (text := template.decode([id_], True).strip())
        }
        # The tokens that end a demonstrated reply, and one that calls a tool.
        self.end = self.call_end = self._find_end(after, in_history.rpartition(_ANSWER)[2])
        # What a template without end tokens puts between messages. It is no part of a reply.
        self.separator = "" if any_of(self._stops).search(after) else after

        self.syntax: Syntax | None = TagCalls()  # None where only the tokenizer's parser reads the calls
        self.call_wrappers: tuple[list[str], list[str]] = ([], [])  # the tags before a call, and after it
        self.has_unread_calls = False  # the template has a form of call, and no syntax reads it
        with contextlib.suppress(*TEMPLATE_ERRORS):
            self._learn_calls(writes_end=bool(after))
        self.stop_ids = frozenset([*template.eos_ids, *self._stops.values()])
        self.stop_text = any_of(self._stops)

    @property
    def has_native_calls(self) -> bool:
        return not isinstance(self.syntax, TagCalls)

    def stop_strings(self, tools: Schemas) -> list[str]:
        return [] if self.has_native_calls else closing_tags(tools)

    def render(self, messages: Sequence[Message], tools: Schemas) -> str:
        """The prompt for the next reply."""
        return self.template.render(*self.present(messages, tools))

    def present(self, messages: Sequence[Message], tools: Schemas) -> tuple[list[Message], Schemas]:
        """The messages and tools as the template wants them."""
        shown = list(messages)
        if field := self.reasoning_field:
            shown = [{**one, field: thought} if (thought := reasoning_of(one)) else one for one in shown]
        return (
            (_with_call_ids(shown), tools) if self.has_native_calls else (present_in_tags(shown, tools), ())
        )

    def written(self, history: Sequence[Message], reply: Message, tools: Schemas) -> str:
        """The template's text for a reply, from before any reasoning marks with which the prompt ends."""
        *history, reply = _with_call_ids([*history, reply])
        prompt = self.template.render(history, tools)
        whole = self.template.render([*history, reply], tools, reply=False)
        start = prompt.removesuffix(self.marks.prefill(prompt))
        if not whole.startswith(start) and history != [QUESTION]:  # the reply changed how history is written
            return self.written([QUESTION], reply, tools)
        return whole[shared_length(start, whole) :]

    def without_empty_reasoning(self, written: str) -> str:
        opening, close = map(re.escape, (self.marks.open, self.marks.close))
        return re.sub(rf"\A\s*(?:{opening})?\s*{close}\s*", "", written)

    def _find_reasoning_field(self) -> str | None:
        for reply in (_REPLY, example_call()):  # some templates keep reasoning only beside a call
            for field in REASONING_FIELDS:
                with contextlib.suppress(*TEMPLATE_ERRORS):
                    exchange = _with_call_ids([QUESTION, {**reply, field: _THOUGHT}])
                    if _THOUGHT in self.template.render(exchange, reply=False):
                        return field
        return None

    def _find_marks(self) -> Marks | None:
        tokenizer = self.template.tokenizer
        source = str(tokenizer.chat_template or "")
        for marks in KNOWN_MARKS:
            if marks.open in source or (marks.answer or marks.close) in source:
                return marks
        if self.reasoning_field:
            prompt = self.template.render([QUESTION])
            whole = self.template.render([QUESTION, {**_REPLY, self.reasoning_field: _THOUGHT}], reply=False)
            start = shared_length(prompt, whole)
            if found := re.match(f"(.*){_THOUGHT}(.+){_ANSWER}", whole[start:], re.S):
                opening = found[1].strip() or "".join(TAG.findall(prompt)[-1:])  # the prompt may open it
                if opening and found[2].strip():
                    return Marks(opening, found[2].strip())
        fields = tokenizer.response_template.get("fields", {}) if self.has_parser else {}
        for field in (fields[key] for key in REASONING_FIELDS if key in fields):
            if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
                return Marks(field["open"].strip(), field["close"].strip())
        added = tokenizer.get_added_vocab()
        return next((one for one in KNOWN_MARKS if one is not THINK and one.close in added), None)

    def _leading_tokens(self, text: str) -> list[str]:
        """The special and end tokens with which a text begins."""
        pieces = any_of([*self.template.special_ids, *self._stops]).split(text.lstrip())
        count = next(at for at, between in enumerate([*pieces[:-1:2], "end"]) if between)
        return pieces[1::2][:count]

    def _add_stop(self, token: str) -> list[int]:
        self._stops.setdefault(token, self.template.special_ids.get(token, -1))
        return [self._stops[token]]

    def _find_end(self, after_last_reply: str, after_earlier_reply: str) -> list[int]:
        """A base model's files often leave out the token with which its template ends a reply."""
        last, earlier = (
            [token for token in self._leading_tokens(text) if token not in self.marks.close]
            for text in (after_last_reply, after_earlier_reply)
        )
        if earlier and not after_last_reply:  # GLM's reply ends with the token that opens the user's turn
            return self._add_stop(earlier[0])
        if not last:
            own = self.template.tokenizer.eos_token_id
            return sorted(self.template.eos_ids)[:1] if own is None else [own]
        in_both = [token for token in last if token in earlier]
        if earlier and not in_both and not self.marks.answer:  # OLMo 3 ends earlier replies with another
            self._add_stop(earlier[0])
        return self._add_stop(next((token for token in in_both if token in self._stops), last[0]))

    def _learn_calls(self, writes_end: bool) -> None:
        """Takes the template's own form if it presents tools, writes calls and shows their results."""
        result: Message = {"role": "tool", "content": _RESULT}
        exchange = self.template.render(_with_call_ids([QUESTION, example_call(), result]), EXAMPLE_TOOLS)
        written = self.without_empty_reasoning(self.written([QUESTION], example_call(), EXAMPLE_TOOLS))
        if EXAMPLE_NAME not in self.template.render([QUESTION], EXAMPLE_TOOLS):
            return
        if "first value" not in written or _RESULT not in exchange:
            return
        before = after = None
        for syntax in candidates(written):
            if span := _span_of_example(syntax, written):
                self.syntax, before, after = syntax, written[: span[0]], written[span[1] :]
                break
        if before is None or after is None:
            if not self.has_parser:
                self.has_unread_calls = True
                return
            self.syntax, before, after = None, "", written.rpartition("first value")[2]
        self.call_end = self._find_call_end(after, "" if writes_end else exchange.partition(written)[2])
        self.call_wrappers = (TAG.findall(before), TAG.findall(any_of(self._stops).split(after)[0]))

    def _find_call_end(self, after_call: str, before_result: str) -> list[int]:
        if known := any_of(self._stops).search(after_call):
            return self._add_stop(known[0])
        tokens = self.template.special.findall(after_call)
        if following := self._leading_tokens(before_result):
            return self._add_stop(following[0])  # GLM's <|observation|>
        if tokens and after_call.rstrip().endswith(tokens[-1]):
            return self._add_stop(tokens[-1])  # gpt-oss's <|call|>, and Gemma 4's <|tool_response>
        return self.end


def _span_of_example(syntax: Syntax, written: str) -> tuple[int, int] | None:
    """Where the example call stands, if this syntax reads it back."""
    if not (found := re.search(syntax.opener(EXAMPLE_TOOLS), written)):
        return None
    cursor = Cursor(written, found.end())
    with contextlib.suppress(ValueError):
        if syntax.read(cursor, found[0], EXAMPLE_TOOLS) == example_call()["tool_calls"]:
            return found.start(), cursor.at
    return None


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Pairs each result with its call. Some templates want ids, of nine letters and digits, or names."""
    shown: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [{"id": f"call{count + at:05d}", **call} for at, call in enumerate(calls)]
            message, count = {**message, "tool_calls": list(unanswered)}, count + len(calls)
        elif message["role"] == "tool" and unanswered:
            own = message.get("tool_call_id")
            call = next((one for one in unanswered if one["id"] == own), unanswered[0])
            unanswered.remove(call)
            message = {"name": call.get("function", call)["name"], **message, "tool_call_id": call["id"]}
        shown.append(message)
    return shown
