"""The context of a later turn: the sampled ids go on, unless the template rewrites what was said."""

from collections.abc import Sequence

from sapwood.chat.calls import Schemas, make_call
from sapwood.chat.format import QUESTION, ChatFormat
from sapwood.chat.reasoning import after_reasoning, answer_of
from sapwood.chat.template import MARK, TEMPLATE_ERRORS, Message


def _squeezed(text: str) -> str:
    return "".join(text.split())


class History:
    """The messages of one conversation, and the ids that the model has seen and sampled."""

    def __init__(self, chat_format: ChatFormat, tools: Schemas) -> None:
        self._format, self._template, self._tools = chat_format, chat_format.template, tools
        self.ids: list[int] = []
        self._messages: list[Message] = []
        self._replies: set[int] = set()  # the places of the messages that the model wrote
        self._sampled: set[int] = set()  # those of them whose sampled ids are still in `ids`

    def __len__(self) -> int:
        return len(self._messages)

    def begin(self, prompt: list[Message], ids: list[int]) -> None:
        self._messages, self.ids = list(prompt), ids

    def add_reply(self, reply: Message, sampled: Sequence[int]) -> None:
        self._replies.add(len(self))
        self._sampled.add(len(self))
        self._messages.append(dict(reply))
        self.ids += sampled

    def add_observation(self, observation: list[Message]) -> None:
        joined = self._joined(self._messages[-1], observation)
        self._messages += observation
        if (rewritten := self._rewritten(joined)) is None:
            self.ids = joined
        else:
            self.ids, self._sampled = self._template.encode_prompt(rewritten), set()

    def messages(self, mark: str = "") -> list[Message]:
        """As a deployment would hand them to the template. `mark` is put into the sampled reasoning."""
        return [
            self._as_parsed(one, mark * (at in self._sampled)) if at in self._replies else one
            for at, one in enumerate(self._messages)
        ]

    def _as_parsed(self, reply: Message, mark: str) -> Message:
        chat_format, marks = self._format, self._format.marks
        parsed: Message = {"role": "assistant", "content": answer_of(reply)}
        if (calls := reply.get("tool_calls")) and chat_format.has_native_calls:
            functions = [call["function"] for call in calls]
            parsed["tool_calls"] = [
                make_call(one["name"] or "unknown", one["arguments"]) for one in functions
            ]
        elif calls:
            has_reasoning = "reasoning_content" in reply
            parsed["content"] = after_reasoning(reply["content"]) if has_reasoning else reply["content"]
        if (thought := reply.get("reasoning_content")) is None:
            return parsed
        thought += mark * bool(thought)
        if chat_format.reasoning_field:
            parsed["reasoning_content"] = thought
        elif not chat_format.marks_are_special:  # the template keeps it, or cuts it from the content itself
            parsed["content"] = f"{marks.open}\n{thought}\n{marks.close}{parsed['content']}"
        return parsed

    def _joined(self, reply: Message, observation: list[Message]) -> list[int]:
        after, template = self._after_reply(reply, observation), self._template
        if self.ids[-1] not in self._format.stop_ids:
            return self.ids + template.encode(after)
        # The model has written what the template puts before its end token.
        ending = self._format.stop_text.search(after)
        if ending and not template.special.sub("", after[: ending.start()]).strip():
            after = after[ending.start() :]
        # In history, the template's end token takes the place of the sampled one, as in gpt-oss.
        has_own_end = template.special.match(after) or self._format.stop_text.match(after)
        return (self.ids[:-1] if has_own_end else self.ids) + template.encode(after)

    def _after_reply(self, reply: Message, observation: list[Message]) -> str:
        """A short exchange with a mark for the reply shows what the template puts between two replies."""
        unmarked = [{**one, "content": one["content"].replace(MARK, "")} for one in observation]

        def following(stand_in: Message) -> str:
            exchange = [QUESTION, {"role": "assistant", **stand_in}, *unmarked]
            return self._format.render(exchange, self._tools).rpartition(MARK)[2]

        if not (self._format.has_native_calls and reply.get("tool_calls")):
            return following({"content": MARK})
        calls = [
            make_call(call["function"]["name"] or "unknown", {"a": MARK}) for call in reply["tool_calls"]
        ]
        try:
            after = following({"content": "", "tool_calls": calls})
        except TEMPLATE_ERRORS:  # Llama's takes one call at a time
            after = following({"content": "", "tool_calls": calls[-1:]})
        ending = self._format.stop_text.search(after)
        return after[ending.start() :] if ending else after

    def _rewritten(self, joined: list[int]) -> str | None:
        """The whole conversation, if the template now drops part of it, as many do with reasoning."""
        template = self._template
        try:
            rendered = self._format.render(self.messages(MARK), self._tools)
        except TEMPLATE_ERRORS:  # it takes no such history, so it says nothing about what to drop
            return None
        replies, kept = [self._messages[at] for at in self._sampled], _squeezed(rendered)
        seen = template.decode(joined, True)
        is_kept = (
            rendered.count(MARK) >= sum(bool(reply.get("reasoning_content")) for reply in replies)
            and all(_squeezed(template.protect(answer_of(reply))) in kept for reply in replies)
            # Some drop even the marks of an empty block.
            and all(rendered.count(mark) >= seen.count(mark) for mark in self._counted_marks())
        )
        return None if is_kept else self._format.render(self.messages(), self._tools)

    def _counted_marks(self) -> list[str]:
        marks = self._format.marks
        return [marks.open] if marks.answer else [marks.open, marks.close]
