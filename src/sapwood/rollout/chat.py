"""Holds a language model's side of a conversation, as token ids.

Sampled ids are never tokenized again. Each later turn is appended to them, so the learner trains on exactly
what the model saw and sampled.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sapwood.chat.calls import Schemas
from sapwood.chat.format import ChatFormat
from sapwood.chat.history import History
from sapwood.chat.reading import Reader
from sapwood.chat.template import TEMPLATE_ERRORS, Template
from sapwood.chat.writing import Writer
from sapwood.engines.base import Generation, Request
from sapwood.episode import Message, Stop, Task, Turn
from sapwood.errors import BadInput
from sapwood.rollout.actor import Ask, ConversationOptions
from sapwood.rollout.config import RolloutConfig
from sapwood.utils.seeds import keyed_seed

# A demonstrated reply is tokenized after this many tokens of its context, since they affect its first token.
_JOIN_TOKENS = 4


class ChatSetup:
    """Makes conversations, and holds what they share: the chat template, its parser and the token limits."""

    def __init__(self, template: Template, config: RolloutConfig, use_template: bool = True) -> None:
        assert config.context and config.max_tokens
        self.template = template
        self.config = config
        self.use_template = use_template
        self.context = config.context  # The most tokens in a whole conversation.
        self.max_turn_tokens = config.max_tokens  # The most tokens in one sampled reply.
        self.format = ChatFormat(template)
        if not self.format.writes_replies and (config.max_turns or 1) > 1:
            raise ValueError("it leaves out the text of an assistant's message, which a second turn needs")
        self.reader = Reader(self.format)
        self._writer = Writer(self.format, self.reader)
        # An ordered set of warnings about the parts of demonstrations that the template cannot write.
        self.warnings: dict[str, None] = {}
        self.min_reply_tokens = 1  # A reply is sampled only if the context has room for this many tokens.
        self.longest_demonstration = config.context  # The most tokens in one demonstrated reply.

    def _begin(self, tools: Schemas, ask: Ask | None, seed: int, temperature: float) -> "Conversation":
        """Makes a conversation. A subclass overrides this to use its own kind."""
        return Conversation(self, tools, ask, seed, temperature)

    def new(
        self, task: Task, options: ConversationOptions, ask: Ask, seed: int, greedy: bool
    ) -> "Conversation":
        """Starts the conversation of one episode, which samples its replies through `ask`."""
        temperature = 0.0 if greedy else self.config.temperature
        conversation = self._begin(options.tools, ask, seed, temperature)
        conversation.stop_strings += options.stop_strings
        return conversation

    def encode_demonstration(
        self, exchanges: Sequence[tuple[list[Message], Message]], tools: Schemas
    ) -> tuple[Turn, ...]:
        """Tokenizes a demonstration, and returns the turns that would result if the model sampled it."""
        conversation = self._begin(tools, None, 0, 0.0)
        return tuple(
            conversation.encode_demonstration(observation, reply) for observation, reply in exchanges
        )

    def demonstrated_ids(
        self,
        history: Sequence[Message] | None,
        reply: Message,
        tools: Schemas,
        context: Sequence[int],
        stop_strings: tuple[str, ...] = (),
    ) -> list[int]:
        """Returns the token ids that the model would have to sample after `context` to give this reply.

        `history` is the messages before the reply, or None if the model's own template did not render them.
        """
        if not self.format.writes_replies:
            history = None
        target = self._writer.write(history, reply, tools, self.reader.prefill(context), stop_strings)
        self.warnings |= dict.fromkeys(target.warnings)
        context_tail = "" if history is None else self.template.decode(context[-_JOIN_TOKENS:], True)
        return self.template.encode_after(context_tail, target.text) + target.end

    def request(
        self, prompt: np.ndarray, room: int, temperature: float, seed: int, stop_strings: Sequence[str]
    ) -> Request:
        """Returns a request for at most `room` tokens, which also stops at the recipe's stop strings."""
        all_stop_strings = (*self.config.stop, *stop_strings)
        return Request(
            prompt=prompt,
            max_tokens=room,
            temperature=temperature,
            seed=seed,
            stop_ids=self.format.stop_ids,
            stop_strings=all_stop_strings,
            reasoning_marks=self.format.marks,
            in_reasoning=bool(all_stop_strings) and self.reader.opened(prompt.tolist()),
            top_k=self.config.most_kept if temperature else 0,
            top_p=self.config.top_p,
        )

    def cannot_fit(self, messages: Sequence[Message]) -> bool:
        """Whether the messages are so much longer than the context that they need not be tokenized whole."""
        return self.template.is_surely_longer(
            "".join(message["content"] for message in messages), self.context
        )

    def is_bare(self, messages: Sequence[Message], tools: Schemas) -> bool:
        """Returns whether the prompt is given to the model as plain text, with no chat template around it."""
        return (
            len(messages) == 1 and not tools and not (self.use_template and self.template.has_chat_template)
        )

    def prompt_ids(self, messages: Sequence[Message], tools: Schemas) -> list[int]:
        """Returns the token ids of a conversation's first prompt."""
        if self.is_bare(messages, tools):
            text = messages[0]["content"]
            # With chat = false the user has formatted the prompt, so special tokens in it are meant as such.
            if self.use_template:
                bos = self.template.tokenizer.bos_token or ""
                text = self.template.escape_special_tokens(text.removeprefix(bos))
            return self.template.encode_start(text)
        return self.template.encode_prompt(self.format.render(messages, tools))

    def check_prompts(self, tasks: Sequence[tuple[Task, Schemas]]) -> None:
        """Raises BadInput if the template refuses a prompt, or a prompt leaves no room for a whole reply.

        Tokenizing every prompt would be slow. The template is rendered once for each shape of conversation,
        to measure what it adds. A token is at least a byte, so only prompts with too many bytes are then
        tokenized.
        """
        max_prompt_tokens = self.context - self.max_turn_tokens
        template_bytes: dict[Any, int] = {}
        too_long = []
        for task, tools in tasks:
            messages = task.messages
            # A message with more than a role and content, such as tool calls, counts as a shape of its own.
            message_shapes = [repr(message) if len(message) > 2 else message["role"] for message in messages]
            shape = (repr(tools) if tools else "", *message_shapes)
            content_bytes = sum(len(message["content"].encode()) + 1 for message in messages)
            try:
                if shape not in template_bytes:
                    placeholders = [{**message, "content": "a"} for message in messages]
                    template_bytes[shape] = len(self.format.render(placeholders, tools).encode())
                if content_bytes > self.context and self.cannot_fit(messages):
                    too_long.append(f"{task.place} ({content_bytes:,} bytes)")
                elif content_bytes + template_bytes[shape] > max_prompt_tokens:
                    length = len(self.prompt_ids(messages, tools))
                    if length > max_prompt_tokens:
                        too_long.append(f"{task.place} ({length} tokens)")
            except TEMPLATE_ERRORS as error:
                raise BadInput(f"{task.place}: the model's chat template refuses it: {error}") from None
        if too_long:
            more = f", and {len(too_long) - 5} more" if len(too_long) > 5 else ""
            raise BadInput(
                f"{', '.join(too_long[:5])}{more}: the prompt is too long. "
                f"A context of {self.context} tokens, less "
                f"rollout.max_tokens = {self.max_turn_tokens}, leaves {max_prompt_tokens}. "
                "Shorten or remove such rows"
            )


class Conversation:
    """One episode's conversation with a language model. It implements `Actor` and `ScriptedActor`."""

    def __init__(
        self, chat: ChatSetup, tools: Schemas, ask: Ask | None, seed: int, temperature: float
    ) -> None:
        self._chat = chat
        self._tools = tools
        self._ask = ask  # This is None if every reply is demonstrated.
        self._seed = seed
        self._temperature = temperature
        self.stop_strings = tuple(chat.format.stop_strings(tools))
        self._history = History(chat.format, tools)
        self._uses_model_template = True

    async def act(self, observation: list[Message]) -> tuple[Turn | None, Stop | None]:
        """Samples a reply to the observation. Returns the turn, if there is room, and any limit reached."""
        chat = self._chat
        assert self._ask is not None
        if self._history and self._exceeds_tool_limit(observation):
            return None, Stop.TOOL_OUTPUT
        if chat.cannot_fit(observation):
            return None, Stop.CONTEXT
        context = self._add_observation(observation)
        room = min(chat.max_turn_tokens, chat.context - len(context))
        if room < chat.min_reply_tokens:
            return None, Stop.CONTEXT
        seed = keyed_seed(self._seed, len(self._history))
        request = chat.request(context, room, self._temperature, seed, self.stop_strings)
        reply: Generation = await self._ask(request)
        action = self._read(reply.tokens.tolist())
        payload = {"context": context, **reply.payload}
        turn = Turn(observation, action, reply.tokens, reply.logprobs, reply.versions, payload)
        if reply.stopped:
            return turn, None
        return turn, Stop.LENGTH if room == chat.max_turn_tokens else Stop.CONTEXT

    def look(self, observation: list[Message]) -> np.ndarray | None:
        """Returns the token ids with which a further turn would begin, or None if they do not fit."""
        if self._exceeds_tool_limit(observation) or self._chat.cannot_fit(observation):
            return None
        context = self._add_observation(observation)
        return context if len(context) <= self._chat.context else None

    def encode_demonstration(
        self, observation: list[Message], reply: Message, kept: Sequence[int] = ()
    ) -> Turn:
        """Takes a turn with a given reply, without sampling.

        `kept` holds token ids that were sampled in another episode. If the reply begins with their text, they
        are reused and only the rest is tokenized.
        """
        chat = self._chat
        context = self._add_observation(observation)
        template = chat.template
        if kept and reply["content"].startswith(kept_text := template.decode(kept, True)):
            rest = template.escape_special_tokens(reply["content"].removeprefix(kept_text))
            ids = [*kept, *template.encode(rest)]
            if not rest.endswith(self.stop_strings):
                ids += chat.format.end
        else:
            history = self._history.messages() if self._uses_model_template else None
            ids = chat.demonstrated_ids(history, reply, self._tools, self._history.ids, self.stop_strings)
        logprobs = np.zeros(len(ids), np.float32)
        decisions = np.array(ids, np.int32)
        # Data sets often hold tool calls but no schemas, so the calls' names stand in for those.
        calls = reply.get("tool_calls") or ()
        called_tools = [{"function": {"name": call["function"]["name"]}} for call in calls]
        action = self._read(ids, self._tools or called_tools)
        return Turn(observation, action, decisions, logprobs, payload={"context": context}, given=True)

    def decisions_within(self, turn: Turn, opening: str) -> list[int]:
        """Returns the longest prefix of the turn's tokens whose text is a prefix of `opening`."""
        ids = turn.decisions.tolist()
        while not opening.startswith(self._chat.template.decode(ids)):
            ids.pop()
        return ids if opening else []

    def follow(
        self, observation: list[Message], lead: Turn | str, kept: Sequence[int]
    ) -> tuple[Turn | None, Stop | None]:
        """Takes a prescribed turn. `lead` is the text of the reply, or another episode's turn to repeat."""
        if self._history and self._exceeds_tool_limit(observation):
            return None, Stop.TOOL_OUTPUT
        if isinstance(lead, str):
            try:
                turn = self.encode_demonstration(observation, {"role": "assistant", "content": lead}, kept)
            except TEMPLATE_ERRORS as error:
                raise BadInput(
                    f"the reply {lead!r:.60} cannot be written in the chat template: {error}"
                ) from None
        else:
            self._add_observation(observation)
            turn = Turn(observation, self._read(lead.decisions.tolist()), repeated=lead.said)
        if len(self._history.ids) > self._chat.context:
            return None, Stop.CONTEXT
        return turn, None

    def _add_observation(self, observation: list[Message]) -> np.ndarray:
        """Appends the observation to the history, and returns all the token ids that precede the reply."""
        chat, history = self._chat, self._history
        if history:
            history.add_observation(observation)
        else:
            self._uses_model_template = chat.template.has_chat_template and not chat.is_bare(
                observation, self._tools
            )
            history.begin(observation, chat.prompt_ids(observation, self._tools))
        return np.array(history.ids, np.int32)

    def _exceeds_tool_limit(self, observation: list[Message]) -> bool:
        template = self._chat.template
        limit = self._chat.config.max_tool_tokens
        text = "".join(message["content"] for message in observation)
        if template.is_surely_longer(text, limit):
            return True
        if len(text.encode(errors="replace")) <= limit:  # A token is at least a byte.
            return False
        return len(template.encode(template.escape_special_tokens(text))) > limit

    def _read(self, sampled: list[int], tools: Schemas = ()) -> Message:
        """Parses a reply's token ids into an assistant's message, and appends the reply to the history."""
        action = self._chat.reader.read(sampled, self._history.ids, tools or self._tools)
        self._history.add_reply(action, sampled)
        return action
