"""Extracts the replies that a row demonstrates, for supervised training and for DPO."""

from sapwood.data.columns import first_of, is_blank, lookup
from sapwood.data.companions import full_conversation_column
from sapwood.data.expected_calls import expected_calls
from sapwood.data.messages import is_message
from sapwood.data.nested import decode_nested
from sapwood.data.preferences import pair_completions, read_pair
from sapwood.data.prompts import checked_messages
from sapwood.data.row_tools import row_tools
from sapwood.data.tasks import DataConfig, final_reply, to_task, whole_prompt
from sapwood.episode import Message, Task
from sapwood.errors import BadInput

# An exchange is the messages that the model sees next, and the reply that it should learn to give.
Exchange = tuple[list[Message], Message]


def conversations(task: Task, config: DataConfig, pairs: bool) -> list[list[Exchange]]:
    """Returns the row's one conversation or, with `pairs`, its chosen and its rejected conversation."""
    if not pairs:
        return [_supervised_exchanges(task, config)]
    prompt = task.messages
    row_prompt = lookup(task.columns, config.prompt or "prompt")
    if isinstance(row_prompt, list) and checked_messages(row_prompt, task.place)[-1]["role"] == "assistant":
        raise BadInput(f"{task.place}: the prompt of a pair must not end with an assistant's message")
    pair = read_pair(task.place, task.columns, config.chat, config.prompt)
    if pair.opening and config.prompt is None and not isinstance(row_prompt, list):
        # The start that both sides share may hold turns that a plain-text prompt column leaves out.
        shared_prompt = whole_prompt(task.place, pair.opening, task.columns, config)
        prompt = Task(task.place, shared_prompt).messages
    replies_in_prompt = sum(message["role"] == "assistant" for message in prompt)
    return [
        _split_into_exchanges([*prompt, *completion], replies_in_prompt, task)
        for completion in pair_completions(pair, task.place)
    ]


def scripted_replies(task: Task) -> list[str]:
    """Returns the replies in the row's `demonstration` column, which are played in the environment."""
    replies = lookup(task.columns, "demonstration")
    if is_blank(replies):
        return []
    if isinstance(replies, str):
        return [replies]
    if not isinstance(replies, list | tuple) or not all(isinstance(reply, str) for reply in replies):
        raise BadInput(
            f"{task.place}: `demonstration` must be a list of replies as text (got {replies!r:.60})"
        )
    return list(replies)


def _supervised_exchanges(task: Task, config: DataConfig) -> list[Exchange]:
    """Returns an exchange for each reply in the row. The replies in `data.examples` are not trained on."""
    if config.prompt is None and (column := full_conversation_column(task.columns)):
        config = config.model_copy(update={"prompt": column})
        task = to_task(task.place, task.columns, config)
    return _split_into_exchanges([*task.messages, *_completion(task, config)], len(config.examples), task)


def _split_into_exchanges(messages: list[Message], replies_to_skip: int, task: Task) -> list[Exchange]:
    """Cuts a conversation after each reply that is to be trained on.

    The first `replies_to_skip` replies, a reply that opens the conversation, and any reply with a `weight`
    of 0 are only context.
    """
    exchanges: list[Exchange] = []
    context: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            context.append(message)
        elif replies_to_skip:
            replies_to_skip -= 1
            context.append(message)
        elif index == 0 or message.get("weight") == 0:
            context.append(message)
        else:
            exchanges.append((context, message))
            context = []
    if not exchanges:
        raise BadInput(
            f"{task.place}: supervised training needs a reply to learn: an assistant's message, "
            "or text in the column `completion`, `reference` or `answer`"
        )
    return exchanges


def _reply_with_expected_calls(task: Task, config: DataConfig) -> Message | None:
    """Returns the reply for an answer that lists calls of the row's tools, and None for any other answer."""
    tools = row_tools(task)
    if not tools:
        return None
    listed = decode_nested(task.answer)
    if not isinstance(listed, list) or any(map(is_message, listed)):
        return None
    if not listed:
        if config.no_call_reply:
            return {"role": "assistant", "content": config.no_call_reply}
        if isinstance(task.answer, str):  # Some data sets want the text "[]" as the reply.
            return None
        raise BadInput(
            f"{task.place}: the row expects no tool call, so supervised training needs words to learn. "
            "Set data.no_call_reply, or put the row's own reply in the column `completion`"
        )
    if not any(tool["function"]["name"] in str(listed) for tool in tools):
        return None
    calls = [call.example(tools) for call in expected_calls(task) or ()]
    return {"role": "assistant", "content": "", "tool_calls": calls} if calls else None


def _completion(task: Task, config: DataConfig) -> list[Message]:
    """Returns the messages that follow the prompt.

    They are the conversation's last reply, or else the `completion` or `reference` column, or the answer.
    """
    if last_reply := final_reply(task, config):
        return [last_reply]
    reply = None if config.answer else first_of(task.columns, ("completion", "reference"))[1]
    if is_blank(reply):
        reply = _reply_with_expected_calls(task, config) or task.answer
    if is_message(reply):
        reply = [reply]
    if isinstance(reply, list) and reply and isinstance(reply[0], dict):
        return checked_messages(reply, task.place)
    if isinstance(reply, dict):  # SQuAD keeps its answers under `text`, and Search-R1 under `target`.
        reply = reply.get("text", reply.get("target"))
    if isinstance(reply, list) and reply:  # The first of several accepted answers is the one to learn.
        reply = reply[0]
    return [] if is_blank(reply) else [{"role": "assistant", "content": str(reply)}]
