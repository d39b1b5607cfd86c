"""Reads a sampled reply into its reasoning, its answer and its tool calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sapwood.chat.calls import Call, Schemas, broken_call, call_from_json
from sapwood.chat.format import EXAMPLE_TOOLS, QUESTION, ChatFormat, example_call
from sapwood.chat.literals import Cursor
from sapwood.chat.reasoning import REASONING_FIELDS, THINK, Marks
from sapwood.chat.syntaxes import Syntax
from sapwood.chat.tags import TagCalls
from sapwood.chat.template import Message, any_of

_PREFILL_TOKENS = 64  # enough for the marks with which a prompt ends, even at a token for each byte
# Values that a parser is apt to trim, or to take for another type.
_AWKWARD_ARGUMENTS = {"first_key": "  007\n", "second_key": [True, None]}


@dataclass
class ParsedReply:
    reasoning: str | None = None  # None if the reply has no block of reasoning, not even an empty one
    answer: str = ""
    calls: list[Call] = field(default_factory=list)
    finished: bool = True  # False if the reply ends inside its reasoning


def scan(
    text: str, marks: Marks, opened: bool, syntax: Syntax | None, tools: Schemas, special: re.Pattern[str]
) -> ParsedReply:
    """Reads from left to right, so a call inside reasoning is none, and a mark inside a call is text."""
    closes = {one.open: one.close for one in (THINK, marks)}
    boundaries = any_of(filter(None, [*closes, *closes.values(), marks.answer])).pattern
    events = re.compile(f"(?P<call>{syntax.opener(tools)})|{boundaries}" if syntax and tools else boundaries)
    reply, cursor = ParsedReply(), Cursor(text)
    awaited = marks.close if opened else None
    loose: list[str] = []  # the text since the last reasoning that is no call
    channel: str | None = None
    while True:
        if awaited:
            end = text.find(awaited, cursor.at)
            reply.reasoning = (reply.reasoning or "") + text[cursor.at : end if end >= 0 else None]
            if end < 0:
                return ParsedReply(reply.reasoning, "", reply.calls, finished=False)
            cursor.at, awaited, loose = end + len(awaited), None, []
        found = events.search(text, cursor.at)
        if not any("error" in call for call in reply.calls[-1:]):  # no one knows where a broken call ends
            loose.append(text[cursor.at : found.start() if found else None])
        if not found:
            break
        cursor.at = found.end()
        if syntax and found.groupdict().get("call") is not None:
            reply.calls += _read_calls(syntax, cursor, found[0], tools)
        elif found[0] in closes:
            awaited = closes[found[0]]
        elif found[0] == marks.answer:
            following = special.search(text, cursor.at)
            channel = text[cursor.at : following.start() if following else None]
            cursor.at += len(channel)
        elif found[0] == THINK.close or not marks.answer:  # a close alone: all before it was reasoning
            reply, loose = ParsedReply(text[: found.start()]), []
    in_channels = marks.answer and (channel is not None or special.search(text))
    reply.answer = channel or "" if in_channels else "".join(loose)
    return reply


def _read_calls(syntax: Syntax, cursor: Cursor, opened: str, tools: Schemas) -> list[Call]:
    start = cursor.at
    try:
        return syntax.read(cursor, opened, tools)
    except (ValueError, RecursionError) as error:
        cursor.at = start + (not opened)  # or an opener of no width would be found again
        return [broken_call(f"the call cannot be read ({error})")]


def calls_in_text(text: str, tools: Schemas) -> list[Call]:
    """The calls in a reply that came without a template: tags, or JSON after `<tool_call>`."""
    return scan(text, THINK, False, TagCalls(), tools, any_of(())).calls


class Reader:
    def __init__(self, chat_format: ChatFormat) -> None:
        self._format, self._template = chat_format, chat_format.template

    def prefill(self, context: Sequence[int]) -> str:
        """The reasoning marks with which this context ends."""
        return self._format.marks.prefill(self._template.decode(context[-_PREFILL_TOKENS:], True))

    def opened(self, context: Sequence[int]) -> bool:
        return self._format.marks.opened_by(self.prefill(context))

    def read(self, sampled: Sequence[int], context: Sequence[int], tools: Schemas) -> Message:
        """The assistant's message. Its `content` is all that the model wrote, reasoning included."""
        template, chat_format = self._template, self._format
        said = sampled[:-1] if sampled and sampled[-1] in chat_format.stop_ids else sampled
        own = {*said}
        special = any_of(text for text, id_ in template.special_ids.items() if id_ in own)
        reply = self.parse(template.decode(said, True), self.opened(context), tools, special)
        if chat_format.has_parser and reply.finished:
            reply = self._with_tokenizer(reply, sampled, context, tools)
        content, answer = template.decode(said), special.sub("", reply.answer)
        if reply.reasoning is not None:
            answer = answer.lstrip()
            reply.reasoning = special.sub("", reply.reasoning)
        if chat_format.marks.answer or (chat_format.marks_are_special and reply.reasoning is not None):
            # Special tokens leave no trace in text, which would run the reasoning into the answer.
            thought = f"{THINK.open}{reply.reasoning}{THINK.close * reply.finished}"
            content = thought * (reply.reasoning is not None) + answer
        message: Message = {"role": "assistant", "content": content}
        if reply.reasoning is not None:
            message["reasoning_content"] = reply.reasoning.strip()
        if answer != content:
            message["answer"] = answer
        return message | {"tool_calls": reply.calls} if reply.calls else message

    def parse(self, text: str, opened: bool, tools: Schemas, special: re.Pattern[str]) -> ParsedReply:
        chat_format = self._format
        reply = scan(text, chat_format.marks, opened, chat_format.syntax, tools, special)
        before, after = chat_format.call_wrappers
        if reply.calls:
            reply.answer = any_of([*before, *after]).sub("", reply.answer).strip()
        elif tools and before and before[-1] in reply.answer and not chat_format.marks.answer:
            reply.answer = reply.answer.partition(before[-1])[0].strip()
            reply.calls = [broken_call(f"the call cannot be read (no call follows {before[-1]})")]
        return reply

    def _with_tokenizer(
        self, ours: ParsedReply, sampled: Sequence[int], context: Sequence[int], tools: Schemas
    ) -> ParsedReply:
        """The reading of transformers' own parser, which is what a deployment will use."""
        try:
            parsed = self._parse_response(list(sampled), list(context), tools)
        except Exception as error:  # the parser's complaints have no common type
            broken = [broken_call(f"the call cannot be read ({error})")] if tools else []
            return ParsedReply(ours.reasoning, ours.answer, ours.calls or broken)
        calls = [*map(call_from_json, parsed.get("tool_calls") or ())] if tools else []
        if ours.calls and (not calls or not self._parser_is_exact):
            return ours
        thoughts = [parsed[key] for key in REASONING_FIELDS if key in parsed]
        if ours.reasoning is not None and ours.reasoning.strip() and not thoughts:
            return ParsedReply(ours.reasoning, ours.answer, calls)  # it knows nothing of this reasoning
        answer = self._format.stop_text.sub("", str(parsed.get("content") or ""))
        return ParsedReply(str(thoughts[0]) if thoughts else ours.reasoning, answer, calls)

    def _parse_response(self, reply: Any, prompt: Any, tools: Schemas) -> dict[str, Any]:
        return dict(self._template.tokenizer.parse_response(reply, prefix=prompt, tools=list(tools) or None))

    @cached_property
    def _parser_is_exact(self) -> bool:
        """Some published parsers trim the values of arguments, or read `True` as text."""
        example = example_call(_AWKWARD_ARGUMENTS)
        prompt = self._template.render([QUESTION], EXAMPLE_TOOLS)
        start = prompt.removesuffix(self._format.marks.prefill(prompt))
        try:
            written = self._format.written([QUESTION], example, EXAMPLE_TOOLS)
            calls = self._parse_response(written, start, EXAMPLE_TOOLS).get("tool_calls") or ()
        except Exception:
            return False
        return [*map(call_from_json, calls)] == example["tool_calls"]
