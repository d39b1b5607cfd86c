"""Finds the conversations that a row demonstrates."""

from sapwood.data.columns import first_of, is_blank, lookup
from sapwood.data.companions import fuller_conversation
from sapwood.data.messages import is_message
from sapwood.data.preferences import endings, read_pair
from sapwood.data.prompts import checked_messages
from sapwood.data.tasks import DataConfig, final_reply, to_task, whole_prompt
from sapwood.episode import Message, Task
from sapwood.errors import BadInput

Exchange = tuple[list[Message], Message]  # what the model sees next, and its reply


def conversations(task: Task, config: DataConfig, pairs: bool) -> list[list[Exchange]]:
    if not pairs:
        return [exchanges(task, config)]
    prompt, own = task.messages, lookup(task.columns, config.prompt or "prompt")
    if isinstance(own, list) and checked_messages(own, task.place)[-1]["role"] == "assistant":
        raise BadInput(f"{task.place}: the prompt of a pair must not end with an assistant's message")
    pair = read_pair(task.place, task.columns, config.chat, config.prompt)
    if pair.opening and config.prompt is None and not isinstance(own, list):  # the fuller, beside plain text
        whole = whole_prompt(task.place, pair.opening, task.columns, config)
        prompt = Task(task.place, whole).messages
    shown = sum(message["role"] == "assistant" for message in prompt)
    return [_split([*prompt, *ending], shown, task) for ending in endings(pair, task.place)]


def scripted_replies(task: Task) -> list[str]:
    """Those that are to be played in the environment."""
    if is_blank(replies := lookup(task.columns, "demonstration")):
        return []
    replies = [replies] if isinstance(replies, str) else replies
    if not isinstance(replies, list | tuple) or not all(isinstance(reply, str) for reply in replies):
        raise BadInput(
            f"{task.place}: `demonstration` must be a list of replies as text (got {replies!r:.60})"
        )
    return list(replies)


def exchanges(task: Task, config: DataConfig) -> list[Exchange]:
    """Each of the row's own replies. Those in `data.examples` are only shown."""
    if config.prompt is None and (column := fuller_conversation(task.columns)):
        config = config.model_copy(update={"prompt": column})
        task = to_task(task.place, task.columns, config)
    return _split([*task.messages, *_ending(task, config)], len(config.examples), task)


def _split(messages: list[Message], examples: int, task: Task) -> list[Exchange]:
    found: list[Exchange] = []
    seen: list[Message] = []
    for message in messages:
        if message["role"] == "assistant" and not examples and (seen or found) and message.get("weight") != 0:
            found.append((seen, message))
            seen = []
        else:
            examples -= message["role"] == "assistant" and examples > 0
            seen.append(message)
    if not found:
        raise BadInput(
            f"{task.place}: supervised training needs a reply to learn: an assistant's message, "
            "or text in the column `completion`, `reference` or `answer`"
        )
    return found


def _ending(task: Task, config: DataConfig) -> list[Message]:
    if last := final_reply(task, config):
        return [last]
    named = None if config.answer else first_of(task.columns, ("completion", "reference"))[1]
    reply = task.answer if is_blank(named) else named
    if is_message(reply):
        reply = [reply]
    if isinstance(reply, list) and reply and isinstance(reply[0], dict):
        return checked_messages(reply, task.place)
    if isinstance(reply, dict):  # SQuAD's, or Search-R1's
        reply = reply.get("text", reply.get("target"))
    if isinstance(reply, list) and reply:  # of several accepted answers
        reply = reply[0]
    return [] if is_blank(reply) else [{"role": "assistant", "content": str(reply)}]
