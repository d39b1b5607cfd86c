"""Builds the context of each later turn in a conversation.

New messages are appended to the sampled token ids, so that nothing is tokenized twice. The conversation is
rendered afresh only when the chat template drops part of the history, as many do with earlier reasoning.
"""

import copy
from collections.abc import Sequence

from sapwood.chat.calls import Schemas, make_call
from sapwood.chat.format import QUESTION, ChatFormat
from sapwood.chat.reasoning import after_reasoning, answer_of
from sapwood.chat.template import MARK, TEMPLATE_ERRORS, Message


def _without_spaces(text: str) -> str:
    return "".join(text.split())


class History:
    """The messages of one conversation, and the ids that the model has seen and sampled."""

    def __init__(self, chat_format: ChatFormat, tools: Schemas) -> None:
        self._format = chat_format
        self._template = chat_format.template
        self._tools = tools
        self.ids: list[int] = []
        self._messages: list[Message] = []
        self._reply_indices: set[int] = set()  # The model wrote these messages.
        self._sampled_indices: set[int] = set()  # The sampled ids of these replies are still in `ids`.

    def __len__(self) -> int:
        return len(self._messages)

    def copy(self) -> "History":
        """Returns a history that can go on in another way."""
        other = copy.copy(self)
        other.ids, other._messages = list(self.ids), list(self._messages)
        other._reply_indices, other._sampled_indices = set(self._reply_indices), set(self._sampled_indices)
        return other

    def begin(self, prompt: list[Message], ids: list[int]) -> None:
        """Starts the conversation with a prompt and its token ids."""
        self._messages = list(prompt)
        self.ids = ids

    def add_reply(self, reply: Message, sampled: Sequence[int]) -> None:
        """Appends a reply of the model's, with the token ids that it sampled."""
        self._reply_indices.add(len(self))
        self._sampled_indices.add(len(self))
        self._messages.append(dict(reply))
        self.ids += sampled

    def add_observation(self, observation: list[Message]) -> None:
        """Appends the messages that answer the last reply. `ids` becomes the prompt for the next reply."""
        appended_ids = self._ids_with_observation(self._messages[-1], observation)
        self._messages += observation
        rendered = self._render_if_history_changes(appended_ids)
        if rendered is None:
            self.ids = appended_ids
        else:
            self.ids = self._template.encode_prompt(rendered)
            self._sampled_indices = set()

    def messages(self, mark: str = "") -> list[Message]:
        """Returns the conversation as an inference server would hand it to the template.

        `mark` is appended to the reasoning of each reply whose sampled ids are still in `ids`.
        """
        messages = list(self._messages)
        for index in self._reply_indices:
            messages[index] = self._as_parsed(messages[index], mark if index in self._sampled_indices else "")
        return messages

    def _as_parsed(self, reply: Message, mark: str) -> Message:
        """Returns a reply with its answer, reasoning and tool calls where this template expects them."""
        parsed: Message = {"role": "assistant", "content": answer_of(reply)}
        calls = reply.get("tool_calls")
        if calls and self._format.has_native_calls:
            functions = [call["function"] for call in calls]
            parsed["tool_calls"] = [
                make_call(function["name"] or "unknown", function["arguments"]) for function in functions
            ]
        elif calls:  # Calls in Sapwood's tags are part of the text.
            has_reasoning = "reasoning_content" in reply
            parsed["content"] = after_reasoning(reply["content"]) if has_reasoning else reply["content"]

        reasoning = reply.get("reasoning_content")
        if reasoning is None:
            return parsed
        if reasoning:
            reasoning += mark
        if self._format.reasoning_field:
            parsed["reasoning_content"] = reasoning
        elif not self._format.marks_are_special:
            # Such a template either keeps the reasoning in the content, or cuts it out by itself.
            marks = self._format.marks
            parsed["content"] = f"{marks.open}\n{reasoning}\n{marks.close}{parsed['content']}"
        return parsed

    def _ids_with_observation(self, reply: Message, observation: list[Message]) -> list[int]:
        """Returns `ids`, followed by the template's tokens from the end of `reply` to the next reply."""
        template = self._template
        text = self._text_after_reply(reply, observation)
        if self.ids[-1] not in self._format.stop_ids:
            return self.ids + template.encode(text)
        # The model has already sampled any special tokens that the template puts before its end token.
        end_token = self._format.stop_text.search(text)
        if end_token and not template.special.sub("", text[: end_token.start()]).strip():
            text = text[end_token.start() :]
        if template.special.match(text) or self._format.stop_text.match(text):
            # The template's end token replaces the sampled one, because they differ in gpt-oss and others.
            return self.ids[:-1] + template.encode(text)
        return self.ids + template.encode(text)

    def _text_after_reply(self, reply: Message, observation: list[Message]) -> str:
        """Returns the text that the template puts between this reply and the next, observation included.

        It is cut from a short exchange in which MARK stands in for the reply.
        """
        unmarked = [{**message, "content": message["content"].replace(MARK, "")} for message in observation]

        def text_after(stand_in: Message) -> str:
            exchange = [QUESTION, {"role": "assistant", **stand_in}, *unmarked]
            return self._format.render(exchange, self._tools).rpartition(MARK)[2]

        if not (self._format.has_native_calls and reply.get("tool_calls")):
            return text_after({"content": MARK})
        calls = [
            make_call(call["function"]["name"] or "unknown", {"a": MARK}) for call in reply["tool_calls"]
        ]
        try:
            text = text_after({"content": "", "tool_calls": calls})
        except TEMPLATE_ERRORS:  # Llama's template takes one call at a time.
            text = text_after({"content": "", "tool_calls": calls[-1:]})
        end_token = self._format.stop_text.search(text)
        return text[end_token.start() :] if end_token else text

    def _render_if_history_changes(self, appended_ids: list[int]) -> str | None:
        """Returns the whole conversation rendered afresh if the template drops part of it, or else None."""
        template = self._template
        try:
            rendered = self._format.render(self.messages(MARK), self._tools)
        except TEMPLATE_ERRORS:  # A template that refuses this history says nothing about what to drop.
            return None
        replies = [self._messages[index] for index in self._sampled_indices]
        keeps_reasoning = rendered.count(MARK) >= sum(
            bool(reply.get("reasoning_content")) for reply in replies
        )

        compact = _without_spaces(rendered)
        keeps_answers = all(
            _without_spaces(template.escape_special_tokens(answer_of(reply))) in compact for reply in replies
        )

        # Some templates drop even the marks of an empty reasoning block.
        marks = self._format.marks
        counted_marks = [marks.open] if marks.answer else [marks.open, marks.close]
        appended_text = template.decode(appended_ids, special=True)
        keeps_marks = all(rendered.count(mark) >= appended_text.count(mark) for mark in counted_marks)

        if keeps_reasoning and keeps_answers and keeps_marks:
            return None
        return self._format.render(self.messages(), self._tools)
