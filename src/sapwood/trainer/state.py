"""The state of a run that is under way."""

from collections.abc import Callable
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
    note_user_state: Callable[[], None]  # Records which variables of the user's code have changed so far.
    position: StagePosition
    step: int  # The number of steps that are done, in all stages.
    saved_step: int  # The step of the latest checkpoint, or 0.
    can_save: bool = True  # The weights, the source and the records are all those of `step`.
    # The last step changed nothing because none of its episodes could be scored, so a retry should repeat it.
    last_step_failed: bool = False
    # The step of the latest update by this process, until the weights that it made have proved usable.
    untested_since: int | None = None
