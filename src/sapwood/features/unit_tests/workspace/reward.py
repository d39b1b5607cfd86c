"""Rewards a coding agent for the hidden tests that it mended, and then for doing so in few calls."""

from collections.abc import Sequence

from pydantic import Field, PositiveInt

from sapwood.episode import Episode
from sapwood.rewards.base import Reward, Verdict
from sapwood.settings import Config
from sapwood.utils.text import printable


class WorkspaceRewardConfig(Config):
    """The options of the `workspace` reward."""

    passed_weight: float = Field(default=1.0, ge=0)
    efficiency_weight: float = Field(default=0.0, ge=0)
    require_all: bool = False
    free_calls: PositiveInt = 4  # An episode with this few tool calls gets full marks for efficiency.


class WorkspaceReward(Reward):
    """The value is a weighted sum of `passed` and `efficiency`, which are also logged separately."""

    config_class = WorkspaceRewardConfig
    needs_env = "workspace"

    def __init__(self, config: WorkspaceRewardConfig) -> None:
        self._config = config
        self.value_range = (0.0, config.passed_weight + config.efficiency_weight)

    async def score(self, episodes: Sequence[Episode]) -> list[Verdict]:
        return [self._score(episode) for episode in episodes]

    def _score(self, episode: Episode) -> Verdict:
        config, trace = self._config, episode.trace
        if trace is None:
            return Verdict(None, note="it was not played in the `workspace` environment")
        mended, broken, failing = trace["mended"], trace["broken"], trace["failing"]
        if not mended + failing:
            return Verdict(None, note="the row's hidden tests all pass before anything is changed")
        is_solved = not broken + failing
        # Tests that passed from the start earn nothing, or leaving the project alone would be paid.
        passed = float(is_solved) if config.require_all else max(0, mended - broken) / (mended + failing)
        efficiency = is_solved * min(1.0, config.free_calls / max(1, episode.tool_call_count))
        value = config.passed_weight * passed + config.efficiency_weight * efficiency
        note = f"mended {mended} of {mended + failing} and broke {broken}; {trace['first_failure']}"
        parts = {"passed": passed, "solved": float(is_solved), "efficiency": efficiency}
        return Verdict(value, parts, "" if is_solved else printable(note))
