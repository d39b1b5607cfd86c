"""Where in its stages a run is, and whether a stage's held-out scores say that it is over."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.config.sections import EvalConfig
from sapwood.protocols import Metrics


@dataclass(frozen=True)
class StagePosition:
    ends: Sequence[Metrics] = ()  # The lines of stages.jsonl for the stages before this one.

    @property
    def stage(self) -> int:
        """The number of the current stage, counted from 0."""
        return len(self.ends)

    @property
    def start(self) -> int:
        """How many steps were done before the current stage."""
        return self.ends[-1]["step"] if self.ends else 0

    @classmethod
    def during(cls, step: int, stage_ends: Sequence[Metrics]) -> "StagePosition":
        """Returns where the run was while it made that step. `stage_ends` is the whole of stages.jsonl."""
        return cls([end for end in stage_ends if end["step"] < step])


def early_stop(config: EvalConfig, scores: Sequence[Metrics], start: int) -> str | None:
    """Returns "threshold" or "plateau" if a stage's scores on the main held-out set say that it is over."""
    if not config.every:
        return None
    # An evaluation that was made only because a budget stopped the run does not count.
    means = [score["mean"] for score in scores if (score["step"] - start) % config.every == 0]
    if config.stop_at is not None and means and means[-1] >= config.stop_at:
        return "threshold"
    if config.patience and len(means) > config.patience:
        earlier, latest = means[: -config.patience], means[-config.patience :]
        if max(latest) <= max(earlier) + config.min_gain:
            return "plateau"
    return None
