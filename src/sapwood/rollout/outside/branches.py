"""Says why an agent's call did not continue from the sampled tokens, and what that costs."""

from collections.abc import Sequence

import numpy as np

from sapwood.episode import Episode
from sapwood.models.tree import Tree
from sapwood.rollout.endpoint.calls import ModelCall
from sapwood.rollout.endpoint.transcript import OpenCall, message_key

NEW_CONVERSATION = "a new conversation began"


def why_branched(opened: OpenCall, earlier: Sequence[ModelCall]) -> str | None:
    """Returns None for an episode's first call, and for one that only adds to an earlier conversation."""
    call = opened.call
    has_unknown_reply = any(message["role"] == "assistant" for message in opened.observation)
    if not earlier or (opened.parent and not has_unknown_reply):
        return None
    if not has_unknown_reply:
        return NEW_CONVERSATION
    latest = earlier[-1]
    if call.tools != latest.tools:
        return "the tools changed"
    for message, before in zip(call.messages, latest.messages, strict=False):
        if message_key(message) != message_key(before):
            is_system = before["role"] == "system"
            return "the system message changed" if is_system else "an earlier message was changed or removed"
    if len(call.messages) <= len(latest.messages):
        return NEW_CONVERSATION  # Its replies are examples in the prompt.
    if any(message["role"] == "system" for message in call.messages[len(latest.messages) :]):
        return "a system message was added"
    return "a reply was rewritten"


def branch_count(episode: Episode) -> int:
    """Returns the number of turns that no other turn continues."""
    continued = {turn.link.continues for turn in episode.turns if turn.link}
    return sum(index not in continued for index in range(len(episode.turns)))


def token_counts(episode: Episode) -> tuple[int, int]:
    """Returns the distinct tokens of an episode, which are all computed, and those of its longest call."""
    paths = [np.concatenate([turn.payload["context"], turn.decisions]) for turn in episode.turns]
    return len(Tree.grow(paths).tokens), max(map(len, paths))
