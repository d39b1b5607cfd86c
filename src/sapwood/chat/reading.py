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

_PREFILL_TOKENS = 64  # This covers the marks with which a prompt ends, even at one token for each byte.
# A careless parser trims these values, or reads them as another type.
_AWKWARD_ARGUMENTS = {"first_key": "  007\n", "second_key": [True, None]}


@dataclass
class ParsedReply:
    """A reply, split into its reasoning, its answer and its tool calls."""

    reasoning: str | None = None  # This is None if the reply has no reasoning block, not even an empty one.
    answer: str = ""
    calls: list[Call] = field(default_factory=list)
    finished: bool = True  # This is false if the reply ends inside its reasoning.


def _scan(
    text: str, marks: Marks, opened: bool, syntax: Syntax | None, tools: Schemas, special: re.Pattern[str]
) -> ParsedReply:
    """Splits a reply from left to right, so that a call inside reasoning, or a mark inside a call, is text.

    `opened` says that the prompt has already opened the reasoning. `special` matches the special tokens.
    """
    closing_marks = {THINK.open: THINK.close, marks.open: marks.close}
    pattern = any_of(filter(None, [*closing_marks, *closing_marks.values(), marks.answer])).pattern
    if syntax and tools:
        pattern = f"(?P<call>{syntax.opener(tools)})|{pattern}"
    boundaries = re.compile(pattern)

    reply = ParsedReply()
    cursor = Cursor(text)
    awaited_close = marks.close if opened else None
    answer_pieces: list[str] = []  # This is the text outside calls since the last reasoning block.
    answer_channel: str | None = None
    while True:
        if awaited_close:
            reasoning, closed, _ = text[cursor.position :].partition(awaited_close)
            reply.reasoning = (reply.reasoning or "") + reasoning
            if not closed:
                return ParsedReply(reply.reasoning, "", reply.calls, finished=False)
            cursor.position += len(reasoning) + len(closed)
            awaited_close = None
            answer_pieces = []

        boundary = boundaries.search(text, cursor.position)
        # A broken call has no known end, so the text after it cannot count as the answer.
        follows_broken_call = reply.calls and "error" in reply.calls[-1]
        if not follows_broken_call:
            answer_pieces.append(_text_before(boundary, cursor))
        if not boundary:
            break

        cursor.position = boundary.end()
        if syntax and boundary.groupdict().get("call") is not None:
            reply.calls += _read_calls(syntax, cursor, boundary[0], tools)
        elif boundary[0] in closing_marks:
            awaited_close = closing_marks[boundary[0]]
        elif boundary[0] == marks.answer:
            answer_channel = _text_before(special.search(text, cursor.position), cursor)
            cursor.position += len(answer_channel)
        elif boundary[0] == THINK.close or not marks.answer:
            # A closing mark that nothing opened makes everything before it reasoning.
            reply = ParsedReply(reasoning=text[: boundary.start()])
            answer_pieces = []

    uses_channels = marks.answer and (answer_channel is not None or special.search(text))
    if uses_channels:
        reply.answer = answer_channel or ""
    else:
        reply.answer = "".join(answer_pieces)
    return reply


def _text_before(match: re.Match[str] | None, cursor: Cursor) -> str:
    """Returns the text from the cursor up to the match, or up to the end if there is no match."""
    end = match.start() if match else len(cursor.text)
    return cursor.text[cursor.position : end]


def _read_calls(syntax: Syntax, cursor: Cursor, opener: str, tools: Schemas) -> list[Call]:
    """Reads the calls at the cursor. Malformed text gives one broken call."""
    start = cursor.position
    try:
        return syntax.read(cursor, opener, tools)
    except (ValueError, RecursionError) as error:
        # An opener of no width would be matched again for ever, unless the cursor moves on.
        cursor.position = start if opener else start + 1
        return [broken_call(f"the call cannot be read ({error})")]


def calls_in_text(text: str, tools: Schemas) -> list[Call]:
    """Returns the tool calls in a reply that has no chat template: Sapwood's tags, or `<tool_call>` JSON."""
    return _scan(text, THINK, opened=False, syntax=TagCalls(), tools=tools, special=any_of(())).calls


def json_calls_in_text(text: str) -> list[Call]:
    """Returns the calls that a text writes as JSON in `<tool_call>` tags, whatever tools there are."""
    return calls_in_text(text, [{"function": {"name": "tool_call"}}])


class Reader:
    """Turns the token ids that a model sampled into an assistant's message, following its chat format."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._template = chat_format.template

    def prefill(self, context: Sequence[int]) -> str:
        """Returns the reasoning marks with which the context ends, or "" if it ends with none."""
        return self._format.marks.prefill(self._template.decode(context[-_PREFILL_TOKENS:], special=True))

    def opened(self, context: Sequence[int]) -> bool:
        """Returns whether the context ends inside a reasoning block, which the reply has to close."""
        return self._format.marks.opened_by(self.prefill(context))

    def read(self, sampled: Sequence[int], context: Sequence[int], tools: Schemas) -> Message:
        """Returns the assistant's message for the ids that were sampled after `context`.

        Its `content` is all that the model wrote, reasoning included. It also has `reasoning_content` and
        `tool_calls` if the reply has those, and `answer` if the answer differs from the content.
        """
        template, chat_format = self._template, self._format
        ids = sampled[:-1] if sampled and sampled[-1] in chat_format.stop_ids else sampled
        # Only a special token that was really sampled counts. Text that merely spells one stays text.
        distinct_ids = set(ids)
        special = any_of(text for text, token_id in template.special_ids.items() if token_id in distinct_ids)
        reply = self.parse(template.decode(ids, special=True), self.opened(context), tools, special)
        if chat_format.has_parser and reply.finished:
            reply = self._prefer_tokenizer_parser(reply, sampled, context, tools)

        content = template.decode(ids)
        answer = special.sub("", reply.answer)
        if reply.reasoning is not None:
            answer = answer.lstrip()
            reply.reasoning = special.sub("", reply.reasoning)
            if chat_format.marks.answer or chat_format.marks_are_special:
                # Decoding drops special tokens, which would run the reasoning into the answer.
                close = THINK.close if reply.finished else ""
                content = f"{THINK.open}{reply.reasoning}{close}{answer}"
        elif chat_format.marks.answer:
            content = answer

        message: Message = {"role": "assistant", "content": content}
        if reply.reasoning is not None:
            message["reasoning_content"] = reply.reasoning.strip()
        if answer != content:
            message["answer"] = answer
        if reply.calls:
            message["tool_calls"] = reply.calls
        return message

    def parse(self, text: str, opened: bool, tools: Schemas, special: re.Pattern[str]) -> ParsedReply:
        """Splits the text of a reply, and removes the tags around its tool calls from the answer.

        `opened` says that the prompt has already opened the reasoning. `special` matches the special tokens.
        """
        chat_format = self._format
        reply = _scan(text, chat_format.marks, opened, chat_format.syntax, tools, special)
        tags_before, tags_after = chat_format.call_wrappers
        if reply.calls:
            reply.answer = any_of([*tags_before, *tags_after]).sub("", reply.answer).strip()
        elif tools and tags_before and tags_before[-1] in reply.answer and not chat_format.marks.answer:
            reply.answer = reply.answer.partition(tags_before[-1])[0].strip()
            reply.calls = [broken_call(f"the call cannot be read (no call follows {tags_before[-1]})")]
        return reply

    def _prefer_tokenizer_parser(
        self, scanned: ParsedReply, sampled: Sequence[int], context: Sequence[int], tools: Schemas
    ) -> ParsedReply:
        """Returns the reply as transformers' parser reads it, since that is what a deployment will use.

        Sapwood's own reading, `scanned`, is kept wherever that parser fails or would lose something.
        """
        try:
            parsed = self._parse_response(list(sampled), list(context), tools)
        except Exception as error:  # The parser's errors have no common type.
            broken = [broken_call(f"the call cannot be read ({error})")] if tools else []
            return ParsedReply(scanned.reasoning, scanned.answer, scanned.calls or broken)
        calls = [call_from_json(call) for call in parsed.get("tool_calls") or ()] if tools else []
        if scanned.calls and (not calls or not self._parser_is_exact):
            return scanned
        reasonings = [parsed[key] for key in REASONING_FIELDS if key in parsed]
        if scanned.reasoning is not None and scanned.reasoning.strip() and not reasonings:
            return ParsedReply(scanned.reasoning, scanned.answer, calls)  # The parser missed the reasoning.
        answer = self._format.stop_text.sub("", str(parsed.get("content") or ""))
        return ParsedReply(str(reasonings[0]) if reasonings else scanned.reasoning, answer, calls)

    def _parse_response(self, reply: Any, prompt: Any, tools: Schemas) -> dict[str, Any]:
        return dict(self._template.tokenizer.parse_response(reply, prefix=prompt, tools=list(tools) or None))

    @cached_property
    def _parser_is_exact(self) -> bool:
        """Whether the tokenizer's parser keeps arguments intact. Some trim them, or read `True` as text."""
        example = example_call(_AWKWARD_ARGUMENTS)
        prompt = self._template.render([QUESTION], EXAMPLE_TOOLS)
        before_reply = prompt.removesuffix(self._format.marks.prefill(prompt))
        try:
            reply_text = self._format.render_reply([QUESTION], example, EXAMPLE_TOOLS)
            calls = self._parse_response(reply_text, before_reply, EXAMPLE_TOOLS).get("tool_calls") or ()
        except Exception:
            return False
        return [call_from_json(call) for call in calls] == example["tool_calls"]
