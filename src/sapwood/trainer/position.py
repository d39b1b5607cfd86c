"""Where in its stages a run is, and whether a stage's held-out scores say that it is over."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.config.recipe import EvalConfig
from sapwood.errors import BadInput
from sapwood.protocols import Metrics
from sapwood.runs.checkpoints import Checkpoints
from sapwood.runs.folder import RunFolder


@dataclass
class StagePosition:
    ends: list[Metrics]  # the lines of stages.jsonl, for the stages before this one

    @property
    def stage(self) -> int:
        return len(self.ends)

    @property
    def start(self) -> int:
        """How many steps were done before this stage."""
        return self.ends[-1]["step"] if self.ends else 0

    @classmethod
    def read(cls, folder: RunFolder, step: int, planned: Sequence[int]) -> "StagePosition":
        """The last stage, and one whose `steps` were raised just as it ended, are entered again."""
        progress = cls([line for line in folder.lines("stages.jsonl") if line["step"] <= step])
        if progress.stage > len(planned) or (progress.stage == len(planned) and progress.start < step):
            raise BadInput(f"stages: {folder.path} has gone beyond the recipe's last; set another `out`")
        if progress.ends and progress.start == step:
            again = cls(progress.ends[:-1])
            raised = progress.ends[-1]["stopped_by"] == "steps" and again.start + planned[again.stage] > step
            can_begin = again.start in (0, *Checkpoints(folder.path).steps())
            if (raised and can_begin) or progress.stage == len(planned):
                progress = again
        for stage, end in enumerate(progress.ends):
            done = end["step"] - cls(progress.ends[:stage]).start
            if end["stopped_by"] == "steps" and done != planned[stage]:
                raise BadInput(
                    f"stages.{stage}.steps: that stage of {folder.path} is over, after {done} steps. "
                    f"Leave it at that, and raise stages.{len(planned) - 1}.steps, or set another `out`"
                )
        if progress.start + planned[progress.stage] < step:
            key = f"stages.{progress.stage}.steps" if len(planned) > 1 else "steps"
            raise BadInput(
                f"{key}: {folder.path} has already done {step - progress.start}; "
                "raise `steps`, or set another `out`"
            )
        return progress


def making(folder: RunFolder, step: int) -> StagePosition:
    """Where the run was when it made that step."""
    return StagePosition([line for line in folder.lines("stages.jsonl") if line["step"] < step])


def early_stop(config: EvalConfig, scores: Sequence[Metrics], start: int) -> str | None:
    """From a stage's scores on the main held-out set. One that only a cap brought on is left out."""
    means = [
        score["mean"] for score in scores if config.every and (score["step"] - start) % config.every == 0
    ]
    if config.stop_at is not None and means and means[-1] >= config.stop_at:
        return "threshold"
    patience = config.patience
    if (
        patience
        and len(means) > patience
        and max(means[-patience:]) <= max(means[:-patience]) + config.min_gain
    ):
        return "plateau"
    return None
