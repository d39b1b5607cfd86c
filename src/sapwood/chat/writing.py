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

_PROMPT_CLOSES = (
    "The replies' reasoning is left out, because the chat template closes the reasoning in its prompt. To "
    "train it, turn thinking on in rollout.template_options, for example with enable_thinking = true."
)
_NO_PLACE = (
    "The replies' reasoning is left out, because the chat template has no place for it. To train it, put it "
    "at the start of `content`, between <think> and </think>."
)
_NO_TEXT = "The text beside a tool call is left out, because the chat template writes only the call."


@dataclass
class WrittenTarget:
    text: str  # special tokens that the message merely spells are protected in it
    end: list[int]  # the end token, unless a stop string ends the reply
    warnings: list[str] = field(default_factory=list)  # of what the template has no place for


@dataclass(frozen=True)
class _Parts:
    reply: Message  # without its reasoning
    reasoning: str = ""
    block: str = ""  # the reasoning up to the answer as the content had it, without its opening mark


class Writer:
    def __init__(self, chat_format: ChatFormat, reader: Reader) -> None:
        self._format, self._reader, self._template = chat_format, reader, chat_format.template

    def write(
        self,
        history: Sequence[Message] | None,
        reply: Message,
        tools: Schemas,
        prefill: str,
        stop_strings: Sequence[str],
    ) -> WrittenTarget:
        """`history` is None after a prompt that no template framed. `prefill` is the marks that end it.

        Raises ValueError for a message that cannot be written as one reply.
        """
        chat_format, marks = self._format, self._format.marks
        parts, warnings = self._split(reply, tools, marks.opened_by(prefill)), []
        if marks.close in prefill and (parts.reasoning or parts.block):
            parts, warnings = _Parts(parts.reply), [_PROMPT_CLOSES] * bool(parts.reasoning)
        elif parts.reasoning and not (parts.block or prefill or chat_format.knows_reasoning):
            parts, warnings = _Parts(parts.reply), [_NO_PLACE]
        text = self._with_reasoning(history, parts, tools, prefill)
        text, end = self._cut_at_end(text, parts.reply, stop_strings)
        if calls := parts.reply.get("tool_calls"):
            self._check_calls(text, len(calls), tools, prefill)
            if self._template.protect(parts.reply["content"]).strip() not in text:
                warnings.append(_NO_TEXT)
        return WrittenTarget(text, end, warnings)

    def _split(self, reply: Message, tools: Schemas, opened: bool) -> _Parts:
        """Reasoning may stand in a field of its own, or at the start of the content."""
        content, marks = reply["content"], self._format.marks
        bare: Message = {"role": "assistant", "content": content}
        bare |= {"tool_calls": reply["tool_calls"]} if reply.get("tool_calls") else {}
        if self._template.special.search(content) and (native := self._spelled_out(bare, tools, opened)):
            return native
        for own in (marks, THINK):
            thought, closed, answer = content.lstrip().removeprefix(own.open).partition(own.close)
            has_opening = content.lstrip().startswith(own.open)
            if closed and own.open not in thought and (has_opening or opened or self._format.knows_reasoning):
                block = content.lstrip().removeprefix(own.open).removesuffix(answer.lstrip())
                verbatim = own == marks and not self._format.marks_are_special
                return _Parts(bare | {"content": answer.lstrip()}, thought.strip(), block * verbatim)
            if has_opening and not closed:
                raise ValueError(f"its reasoning is never closed with {own.close}")
        return _Parts(bare, reasoning_of(reply).strip())

    def _spelled_out(self, reply: Message, tools: Schemas, opened: bool) -> _Parts | None:
        """Content in the family's own special tokens is read, so that the template can write it again."""
        marks = self._format.marks
        text = re.sub(self._format.stop_text.pattern + r"\Z", "", reply["content"].strip())
        found = self._reader.parse(text, False, tools, self._template.special)
        is_framed = opened or text.startswith((marks.open, marks.answer or marks.open))
        if is_framed and not found.finished:
            raise ValueError(f"its reasoning is never closed with {marks.close}")
        has_frame = marks.answer or (self._format.marks_are_special and found.reasoning is not None)
        is_whole = is_framed and has_frame and found.answer.strip() and text.endswith(found.answer)
        # Anything else only mentions the tokens, and stays text.
        if any("error" in call for call in found.calls) or not (found.calls or is_whole):
            return None
        calls = {"tool_calls": found.calls} if found.calls else {}
        return _Parts(reply | {"content": found.answer.strip()} | calls, (found.reasoning or "").strip())

    def _written(self, history: Sequence[Message] | None, reply: Message, tools: Schemas) -> str:
        chat_format = self._format
        if history is None:
            return str(self._template.protect(write_in_tags(reply, tools)))
        (*shown, last), shown_tools = chat_format.present([*history, reply], tools)
        return chat_format.written(shown, last, shown_tools)

    def _with_reasoning(
        self, history: Sequence[Message] | None, parts: _Parts, tools: Schemas, prefill: str
    ) -> str:
        """The template's own text wherever it goes on from the prompt. Otherwise we set the marks."""
        chat_format, marks = self._format, self._format.marks
        thought = self._template.protect(parts.reasoning)
        own = bare = self._written(history, parts.reply, tools)
        if thought and chat_format.reasoning_field:
            own = self._written(history, {**parts.reply, "reasoning_content": parts.reasoning}, tools)
        is_whole = own != bare if thought else not parts.block or marks.close in own
        if is_whole and own.startswith(prefill):
            return own.removeprefix(prefill)
        rest = chat_format.without_empty_reasoning(bare)
        if marks.close in prefill:
            return rest
        if is_whole and marks.close in own:  # it differs from the prompt only in the opening
            return own.lstrip().removeprefix(marks.open)
        line = "" if marks.answer else "\n"
        block = self._template.protect(parts.block) or (
            f"{line}{thought}{line}{marks.close}" + "\n\n" * (not chat_format.marks_are_special)
        )
        if not prefill:
            return marks.open + block + rest
        return (block.removeprefix("\n") if prefill.endswith("\n") else block) + rest

    def _cut_at_end(self, text: str, reply: Message, stop_strings: Sequence[str]) -> tuple[str, list[int]]:
        chat_format = self._format
        if ending := chat_format.stop_text.search(text):
            text, end = text[: ending.start()], self._template.encode(ending[0])
        else:
            is_call = chat_format.has_native_calls and "tool_calls" in reply
            text = text.removesuffix(chat_format.separator)
            end = chat_format.call_end if is_call else chat_format.end
        nothing_more = rf"(?=(?:\s|{self._template.special.pattern})*\Z)"
        if found := re.search(any_of(stop_strings).pattern + nothing_more, text):
            return text[: found.end()], []  # sampling would stop here
        return text, end

    def _check_calls(self, text: str, count: int, tools: Schemas, prefill: str) -> None:
        if not self._format.has_native_calls or self._format.syntax is None:
            return
        known = tools or [{"function": {"name": ""}}]
        found = self._reader.parse(text, self._format.marks.opened_by(prefill), known, self._template.special)
        if len(found.calls) < count:
            raise ValueError(f"it writes only {len(found.calls)} of a reply's {count} tool calls")
