"""The state of a run that is under way."""

from dataclasses import dataclass

from sapwood.runs.checkpoints import Checkpoints
from sapwood.runs.folder import RunFolder
from sapwood.runs.journal import Journal
from sapwood.trainer.position import StagePosition
from sapwood.trainer.stopping import Clock, Signals


@dataclass
class RunState:
    """What lasts from one stage to the next. The `Trainer` owns it, and lends it to each supervisor."""

    folder: RunFolder
    checkpoints: Checkpoints
    journal: Journal
    signals: Signals
    clock: Clock
    position: StagePosition
    step: int  # The number of steps that are done, in all stages.
    saved_step: int  # The step of the latest checkpoint, or 0.
    can_save: bool = True  # The weights, the source and the records are all those of `step`.
