"""Detects how a model family marks reasoning, writes tool calls and ends a reply.

Nothing is listed by model name. Example messages are rendered with the chat template, and the output is
inspected.
"""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from sapwood.chat.calls import Schemas, make_call
from sapwood.chat.literals import Cursor
from sapwood.chat.reasoning import KNOWN_MARKS, REASONING_FIELDS, THINK, Marks, reasoning_of
from sapwood.chat.syntaxes import EXAMPLE_ARGUMENTS, EXAMPLE_NAME, TAG, Syntax, candidate_syntaxes
from sapwood.chat.tags import TagCalls, closing_tags, present_in_tags
from sapwood.chat.template import TEMPLATE_ERRORS, Message, Template, any_of, shared_length

QUESTION: Message = {"role": "user", "content": "trial question"}
_ANSWER = "trial answer"
_REASONING = "trial thought"
_RESULT = "trial result"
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
    """Returns an assistant's message that calls the tool in EXAMPLE_TOOLS."""
    return {"role": "assistant", "content": "", "tool_calls": [make_call(EXAMPLE_NAME, arguments)]}


class ChatFormat:
    """The conventions of one chat template: its reasoning marks, its tool-call syntax and its stop tokens.

    The constructor raises one of TEMPLATE_ERRORS if the template refuses a plain conversation.

    Attributes:
        has_parser: Whether the tokenizer has a `response_template`, with which transformers parses replies.
        reasoning_field: The key of a message from which the template takes reasoning, if there is one.
        marks: The text that opens and closes reasoning, which is <think> and </think> by default.
        knows_reasoning: Whether `marks` were detected, and are not just the default.
        marks_are_special: Whether the marks hold special tokens, which plain decoding drops.
        writes_replies: Whether the template renders an assistant's message at all.
        end: The token ids that end a demonstrated reply.
        call_end: The token ids that end a demonstrated reply that calls a tool.
        separator: The text between messages in a template without end tokens. It is no part of a reply.
        syntax: The reader of tool calls, or None if only the tokenizer's parser can read them.
        call_wrappers: The tags that the template writes before a tool call, and those after it.
        has_unread_calls: Whether the template has a form of tool call that nothing here can read.
        stop_ids: The token ids at which sampling stops.
        stop_text: A pattern that matches the text of those tokens.
    """

    def __init__(self, template: Template) -> None:
        self.template = template
        self.has_parser = bool(getattr(template.tokenizer, "response_template", None))
        self.reasoning_field = self._find_reasoning_field()
        detected_marks = self._find_marks()
        self.marks = detected_marks or THINK
        self.knows_reasoning = detected_marks is not None

        # Templates often write the last reply differently from one that is followed by another question.
        last_reply = self.render_reply([QUESTION], _REPLY, ())
        with_earlier_reply = template.render([QUESTION, _REPLY, QUESTION])
        # Templates for base models may frame one question and nothing else.
        self.writes_replies = _ANSWER in last_reply and _ANSWER in with_earlier_reply
        if not self.writes_replies:
            last_reply = with_earlier_reply = _ANSWER
        before_answer, _, after_answer = self.without_empty_reasoning(last_reply).partition(_ANSWER)
        if not self.marks.answer and template.special.search(before_answer):
            # A special token before a plain answer means that the family writes replies as channels.
            answer_mark = before_answer.strip()
            close_mark = self.marks.close.removesuffix(answer_mark).strip()
            self.marks = Marks(self.marks.open, close_mark, answer_mark)
        self.marks_are_special = bool(template.special.search(self.marks.open + self.marks.close))

        self._stop_tokens: dict[str, int] = {}  # This maps the text of each stop token to its id.
        for token_id in template.eos_ids:
            if text := template.decode([token_id], special=True).strip():
                self._stop_tokens[text] = token_id
        self.end = self._find_end(after_answer, with_earlier_reply.rpartition(_ANSWER)[2])
        self.separator = "" if any_of(self._stop_tokens).search(after_answer) else after_answer

        # These defaults hold unless the template turns out to have tool calls of its own.
        self.syntax: Syntax | None = TagCalls()
        self.call_end = self.end
        self.call_wrappers: tuple[list[str], list[str]] = ([], [])
        self.has_unread_calls = False
        with contextlib.suppress(*TEMPLATE_ERRORS):
            self._detect_call_syntax(writes_end=bool(after_answer))

        self.stop_ids = frozenset([*template.eos_ids, *self._stop_tokens.values()])
        self.stop_text = any_of(self._stop_tokens)

    @property
    def has_native_calls(self) -> bool:
        """Whether tool calls use the template's own syntax, and not Sapwood's fallback tags."""
        return not isinstance(self.syntax, TagCalls)

    def stop_strings(self, tools: Schemas) -> list[str]:
        """Returns the strings that stop sampling after a tool call. Native calls end with a token instead."""
        return [] if self.has_native_calls else closing_tags(tools)

    def render(self, messages: Sequence[Message], tools: Schemas) -> str:
        """Returns the prompt for the next reply."""
        return self.template.render(*self.adapt(messages, tools))

    def adapt(self, messages: Sequence[Message], tools: Schemas) -> tuple[list[Message], Schemas]:
        """Returns the messages and the tools in the form that this template takes."""
        adapted = []
        for message in messages:
            if self.reasoning_field and (reasoning := reasoning_of(message)):
                message = {**message, self.reasoning_field: reasoning}
            adapted.append(message)
        if self.has_native_calls:
            return _with_call_ids(adapted), tools
        return present_in_tags(adapted, tools), ()

    def render_reply(self, history: Sequence[Message], reply: Message, tools: Schemas) -> str:
        """Returns the template's text for one reply, including any reasoning marks that end the prompt."""
        *history, reply = _with_call_ids([*history, reply])
        prompt = self.template.render(history, tools)
        conversation = self.template.render([*history, reply], tools, reply=False)
        before_reply = prompt.removesuffix(self.marks.prefill(prompt))
        if not conversation.startswith(before_reply) and history != [QUESTION]:
            # Adding the reply changed how the history is written, so a minimal history has to stand in.
            return self.render_reply([QUESTION], reply, tools)
        return conversation[shared_length(before_reply, conversation) :]

    def without_empty_reasoning(self, text: str) -> str:
        """Removes an empty reasoning block, such as "<think></think>", from the start of a reply."""
        opening, close = map(re.escape, (self.marks.open, self.marks.close))
        return re.sub(rf"\A\s*(?:{opening})?\s*{close}\s*", "", text)

    def _find_reasoning_field(self) -> str | None:
        for reply in (_REPLY, example_call()):  # Some templates keep reasoning only beside a tool call.
            for field in REASONING_FIELDS:
                with contextlib.suppress(*TEMPLATE_ERRORS):
                    exchange = _with_call_ids([QUESTION, {**reply, field: _REASONING}])
                    if _REASONING in self.template.render(exchange, reply=False):
                        return field
        return None

    def _find_marks(self) -> Marks | None:
        """Returns the family's reasoning marks from the first source that shows them, or else None."""
        return (
            self._marks_in_template_source()
            or self._marks_in_rendered_reply()
            or self._marks_in_response_template()
            or self._marks_in_vocabulary()
        )

    def _marks_in_template_source(self) -> Marks | None:
        source = str(self.template.tokenizer.chat_template or "")
        for marks in KNOWN_MARKS:
            if marks.open in source or (marks.answer or marks.close) in source:
                return marks
        return None

    def _marks_in_rendered_reply(self) -> Marks | None:
        if not self.reasoning_field:
            return None
        prompt = self.template.render([QUESTION])
        reply = {**_REPLY, self.reasoning_field: _REASONING}
        conversation = self.template.render([QUESTION, reply], reply=False)
        reply_text = conversation[shared_length(prompt, conversation) :]
        match = re.match(f"(.*){_REASONING}(.+){_ANSWER}", reply_text, re.S)
        if not match:
            return None
        opening, close = match[1].strip(), match[2].strip()
        if not opening and (prompt_tags := TAG.findall(prompt)):  # The prompt may open the reasoning.
            opening = prompt_tags[-1]
        return Marks(opening, close) if opening and close else None

    def _marks_in_response_template(self) -> Marks | None:
        if not self.has_parser:
            return None
        fields = self.template.tokenizer.response_template.get("fields", {})
        for field in (fields[key] for key in REASONING_FIELDS if key in fields):
            if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
                return Marks(field["open"].strip(), field["close"].strip())
        return None

    def _marks_in_vocabulary(self) -> Marks | None:
        added_tokens = self.template.tokenizer.get_added_vocab()
        for marks in KNOWN_MARKS:
            # Models that never reason often have </think> in their vocabulary, so it proves nothing.
            if marks is not THINK and marks.close in added_tokens:
                return marks
        return None

    def _leading_tokens(self, text: str) -> list[str]:
        """Returns the unbroken run of special tokens and stop tokens with which a text begins."""
        pieces = any_of([*self.template.special_ids, *self._stop_tokens]).split(text.lstrip())
        tokens = []
        for text_before, token in zip(pieces[::2], pieces[1::2], strict=False):
            if text_before:
                break
            tokens.append(token)
        return tokens

    def _add_stop(self, token: str) -> list[int]:
        """Makes a token stop sampling, and returns its id in a list."""
        self._stop_tokens.setdefault(token, self.template.special_ids.get(token, -1))
        return [self._stop_tokens[token]]

    def _find_end(self, after_last_reply: str, after_earlier_reply: str) -> list[int]:
        """Returns the token that ends a reply, given the text that the template puts after replies.

        The token also becomes a stop token, because a base model's files often do not list it as one.
        """
        last = [token for token in self._leading_tokens(after_last_reply) if token not in self.marks.close]
        earlier = [
            token for token in self._leading_tokens(after_earlier_reply) if token not in self.marks.close
        ]
        if earlier and not after_last_reply:  # GLM's reply ends with the token that opens the user's turn.
            return self._add_stop(earlier[0])
        if not last:
            eos_id = self.template.tokenizer.eos_token_id
            return sorted(self.template.eos_ids)[:1] if eos_id is None else [eos_id]
        in_both = [token for token in last if token in earlier]
        if earlier and not in_both and not self.marks.answer:
            self._add_stop(earlier[0])  # OLMo 3 ends earlier replies with a different token.
        return self._add_stop(next((token for token in in_both if token in self._stop_tokens), last[0]))

    def _detect_call_syntax(self, writes_end: bool) -> None:
        """Adopts the template's own tool-call syntax, if it renders tools, calls and their results.

        `writes_end` says whether the template writes anything after the last reply.
        """
        result: Message = {"role": "tool", "content": _RESULT}
        exchange = self.template.render(_with_call_ids([QUESTION, example_call(), result]), EXAMPLE_TOOLS)
        call_text = self.without_empty_reasoning(self.render_reply([QUESTION], example_call(), EXAMPLE_TOOLS))
        if EXAMPLE_NAME not in self.template.render([QUESTION], EXAMPLE_TOOLS):
            return
        if "first value" not in call_text or _RESULT not in exchange:
            return
        for syntax in candidate_syntaxes(call_text):
            if span := _span_of_example(syntax, call_text):
                self.syntax = syntax
                before_call, after_call = call_text[: span[0]], call_text[span[1] :]
                break
        else:
            if not self.has_parser:
                self.has_unread_calls = True
                return
            self.syntax = None
            before_call = ""
            after_call = call_text.rpartition("first value")[2]
        before_result = "" if writes_end else exchange.partition(call_text)[2]
        self.call_end = self._find_call_end(after_call, before_result)
        before_stop = any_of(self._stop_tokens).split(after_call)[0]
        self.call_wrappers = (TAG.findall(before_call), TAG.findall(before_stop))

    def _find_call_end(self, after_call: str, before_result: str) -> list[int]:
        """Returns the token that ends a reply with a tool call, and makes it a stop token."""
        if stop_token := any_of(self._stop_tokens).search(after_call):
            return self._add_stop(stop_token[0])
        if result_tokens := self._leading_tokens(before_result):
            return self._add_stop(result_tokens[0])  # GLM ends with <|observation|>.
        tokens = self.template.special.findall(after_call)
        if tokens and after_call.rstrip().endswith(tokens[-1]):
            return self._add_stop(
                tokens[-1]
            )  # gpt-oss ends with <|call|>, and Gemma 4 with <|tool_response>.
        return self.end


def _span_of_example(syntax: Syntax, text: str) -> tuple[int, int] | None:
    """Returns the start and end of the example call in `text`, or None if this syntax cannot read it back."""
    opener = re.search(syntax.opener(EXAMPLE_TOOLS), text)
    if not opener:
        return None
    cursor = Cursor(text, opener.end())
    with contextlib.suppress(ValueError):
        if syntax.read(cursor, opener[0], EXAMPLE_TOOLS) == example_call()["tool_calls"]:
            return opener.start(), cursor.position
    return None


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Gives each tool call an id, and each tool result the id and the name of its call.

    Some templates need these, and some insist on ids of nine letters and digits.
    """
    labelled: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    call_count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [
                {"id": f"call{number:05d}", **call} for number, call in enumerate(calls, call_count)
            ]
            call_count += len(calls)
            message = {**message, "tool_calls": list(unanswered)}
        elif message["role"] == "tool" and unanswered:
            call_id = message.get("tool_call_id")
            call = next((call for call in unanswered if call["id"] == call_id), unanswered[0])
            unanswered.remove(call)
            message = {"name": call.get("function", call)["name"], **message, "tool_call_id": call["id"]}
        labelled.append(message)
    return labelled
