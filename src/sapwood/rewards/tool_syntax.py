"""The reward `tool_syntax`: the share of an episode's tool calls that are well formed."""

from collections.abc import Sequence

from sapwood.episode import Episode
from sapwood.rewards.base import Reward, Verdict
from sapwood.settings import Config


class ToolSyntaxConfig(Config):
    """The reward `tool_syntax` has no options."""


class ToolSyntax(Reward):
    """Gives the share of an episode's tool calls that are well formed.

    An episode with no call gets 0. Otherwise, never calling a tool would be the surest way to the full
    reward.
    """

    config_class = ToolSyntaxConfig
    value_range = (0.0, 1.0)

    def __init__(self, config: ToolSyntaxConfig) -> None:
        pass

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        return [self._score(episode) for episode in episodes]

    def _score(self, episode: Episode) -> Verdict:
        errors = [call.error for call in episode.failed_calls if call.malformed]
        share = 1 - len(errors) / episode.tool_call_count if episode.tool_call_count else 0.0
        return Verdict(share, note=errors[0] if errors else "")
