"""Writes a demonstrated message as the reply that the model would have to sample."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from sapwood.chat.calls import Schemas
from sapwood.chat.format import ChatFormat
from sapwood.chat.reading import Reader
from sapwood.chat.reasoning import THINK, reasoning_of
from sapwood.chat.tags import write_in_tags
from sapwood.chat.template import Message, any_of

_REASONING_CLOSED_WARNING = (
    "The replies' reasoning is left out, because the chat template closes the reasoning in its prompt. To "
    "train it, turn thinking on in rollout.template_options, for example with enable_thinking = true."
)
_NO_REASONING_WARNING = (
    "The replies' reasoning is left out, because the chat template has no place for it. To train it, put it "
    "at the start of `content`, between <think> and </think>."
)
_NO_TEXT_WARNING = "The text beside a tool call is left out, because the chat template writes only the call."


@dataclass
class WrittenTarget:
    """The text and the end token that a model is trained to produce for a demonstrated reply."""

    text: str  # Special tokens that the message merely spells are escaped.
    end: list[int]  # This is the end token, or is empty if a stop string ends the reply.
    warnings: list[str] = field(default_factory=list)  # These say what the template had to leave out.


@dataclass(frozen=True)
class _ReplyParts:
    """A demonstrated message, with its reasoning taken out."""

    reply: Message
    reasoning: str = ""
    # This is the content from after the opening mark up to the answer, if it can be reused as it is.
    verbatim_block: str = ""


class Writer:
    """Turns a demonstrated assistant's message into a training target, following the model's chat format."""

    def __init__(self, chat_format: ChatFormat, reader: Reader) -> None:
        self._format = chat_format
        self._reader = reader
        self._template = chat_format.template

    def write(
        self,
        history: Sequence[Message] | None,
        reply: Message,
        tools: Schemas,
        prefill: str,
        stop_strings: Sequence[str],
    ) -> WrittenTarget:
        """Returns what the model would have to sample after `history` to give this reply.

        `history` is None if no chat template framed the prompt. `prefill` is the reasoning marks with which
        the prompt ends. Raises ValueError for a message that cannot be written as one reply.
        """
        marks = self._format.marks
        parts = self._split_reasoning(reply, tools, marks.opened_by(prefill))
        warnings = []
        if marks.close in prefill:
            if parts.reasoning:
                warnings.append(_REASONING_CLOSED_WARNING)
            parts = _ReplyParts(parts.reply)
        elif parts.reasoning and not (parts.verbatim_block or prefill or self._format.knows_reasoning):
            warnings.append(_NO_REASONING_WARNING)
            parts = _ReplyParts(parts.reply)
        text = self._render_with_reasoning(history, parts, tools, prefill)
        text, end = self._cut_at_end(text, parts.reply, stop_strings)
        if calls := parts.reply.get("tool_calls"):
            self._check_calls(text, len(calls), tools, prefill)
            if self._template.escape_special_tokens(parts.reply["content"]).strip() not in text:
                warnings.append(_NO_TEXT_WARNING)
        return WrittenTarget(text, end, warnings)

    def _split_reasoning(self, reply: Message, tools: Schemas, opened: bool) -> _ReplyParts:
        """Takes the reasoning out of a message, from the start of its content or from a field of its own."""
        content = reply["content"]
        bare_reply: Message = {"role": "assistant", "content": content}
        if reply.get("tool_calls"):
            bare_reply["tool_calls"] = reply["tool_calls"]
        if self._template.special.search(content):
            parts = self._parse_native_content(bare_reply, tools, opened)
            if parts:
                return parts
        for marks in (self._format.marks, THINK):
            has_opening = content.lstrip().startswith(marks.open)
            after_opening = content.lstrip().removeprefix(marks.open)
            reasoning, closed, answer = after_opening.partition(marks.close)
            may_be_reasoning = has_opening or opened or self._format.knows_reasoning
            if closed and marks.open not in reasoning and may_be_reasoning:
                answer = answer.lstrip()
                is_reusable = marks == self._format.marks and not self._format.marks_are_special
                block = after_opening.removesuffix(answer) if is_reusable else ""
                return _ReplyParts(bare_reply | {"content": answer}, reasoning.strip(), block)
            if has_opening and not closed:
                raise ValueError(f"its reasoning is never closed with {marks.close}")
        return _ReplyParts(bare_reply, reasoning_of(reply).strip())

    def _parse_native_content(self, reply: Message, tools: Schemas, opened: bool) -> _ReplyParts | None:
        """Parses content that is written in the family's special tokens, so that it can be rendered again.

        Returns None if the content only mentions such tokens, and should stay text.
        """
        marks = self._format.marks
        text = re.sub(self._format.stop_text.pattern + r"\Z", "", reply["content"].strip())
        parsed = self._reader.parse(text, opened=False, tools=tools, special=self._template.special)
        starts_with_mark = opened or text.startswith((marks.open, marks.answer or marks.open))
        if starts_with_mark and not parsed.finished:
            raise ValueError(f"its reasoning is never closed with {marks.close}")
        if any("error" in call for call in parsed.calls):
            return None
        uses_special_marks = marks.answer or (self._format.marks_are_special and parsed.reasoning is not None)
        ends_with_answer = parsed.answer.strip() and text.endswith(parsed.answer)
        if not parsed.calls and not (starts_with_mark and uses_special_marks and ends_with_answer):
            return None
        reply = reply | {"content": parsed.answer.strip()}
        if parsed.calls:
            reply["tool_calls"] = parsed.calls
        return _ReplyParts(reply, (parsed.reasoning or "").strip())

    def _render(self, history: Sequence[Message] | None, reply: Message, tools: Schemas) -> str:
        if history is None:
            return str(self._template.escape_special_tokens(write_in_tags(reply, tools)))
        messages, template_tools = self._format.adapt([*history, reply], tools)
        return self._format.render_reply(messages[:-1], messages[-1], template_tools)

    def _render_with_reasoning(
        self, history: Sequence[Message] | None, parts: _ReplyParts, tools: Schemas, prefill: str
    ) -> str:
        """Returns the text of the reply, reasoning included, that continues a prompt ending in `prefill`.

        The template's rendering is used if it has the reasoning. Otherwise the marks are added here.
        """
        chat_format = self._format
        marks = chat_format.marks
        reasoning = self._template.escape_special_tokens(parts.reasoning)
        without_reasoning = self._render(history, parts.reply, tools)
        rendered = without_reasoning
        if reasoning and chat_format.reasoning_field:
            rendered = self._render(history, {**parts.reply, "reasoning_content": parts.reasoning}, tools)
        if reasoning:
            is_complete = rendered != without_reasoning
        else:  # An empty reasoning block in the message has to be kept too.
            is_complete = not parts.verbatim_block or marks.close in rendered
        if is_complete and rendered.startswith(prefill):
            return rendered.removeprefix(prefill)

        answer = chat_format.without_empty_reasoning(without_reasoning)
        if marks.close in prefill:
            return answer
        if is_complete and marks.close in rendered:  # Only its opening differs from the prompt's.
            return rendered.lstrip().removeprefix(marks.open)

        block = self._template.escape_special_tokens(parts.verbatim_block)
        if not block:
            line_break = "" if marks.answer else "\n"
            gap = "" if chat_format.marks_are_special else "\n\n"
            block = f"{line_break}{reasoning}{line_break}{marks.close}{gap}"
        if not prefill:
            return marks.open + block + answer
        if prefill.endswith("\n"):
            block = block.removeprefix("\n")
        return block + answer

    def _cut_at_end(self, text: str, reply: Message, stop_strings: Sequence[str]) -> tuple[str, list[int]]:
        """Returns the text up to where sampling would stop, and the end token that follows it, if any."""
        chat_format = self._format
        if end_token := chat_format.stop_text.search(text):
            text = text[: end_token.start()]
            end = self._template.encode(end_token[0])
        else:
            is_call = chat_format.has_native_calls and "tool_calls" in reply
            text = text.removesuffix(chat_format.separator)
            end = chat_format.call_end if is_call else chat_format.end
        nothing_follows = rf"(?=(?:\s|{self._template.special.pattern})*\Z)"
        if stop_string := re.search(any_of(stop_strings).pattern + nothing_follows, text):
            return text[: stop_string.end()], []
        return text, end

    def _check_calls(self, text: str, count: int, tools: Schemas, prefill: str) -> None:
        """Raises ValueError if the template wrote fewer tool calls than the `count` that the message has."""
        if not self._format.has_native_calls or self._format.syntax is None:
            return
        # The reader looks for calls only if there are tools, and a row may have calls but no schemas.
        tools = tools or [{"function": {"name": ""}}]
        parsed = self._reader.parse(
            text, self._format.marks.opened_by(prefill), tools, self._template.special
        )
        if len(parsed.calls) < count:
            raise ValueError(f"it writes only {len(parsed.calls)} of a reply's {count} tool calls")
