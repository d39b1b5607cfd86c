"""Notices weights that have diverged, and makes sure that a resume does not go on from them."""

from collections.abc import Sequence

from sapwood.episode import Group
from sapwood.errors import Diverged
from sapwood.rollout.agent import NOT_FINITE_SAMPLE
from sapwood.trainer.state import RunState


def fail_if_diverged(groups: Sequence[Group]) -> None:
    """Raises Diverged if the sampler could give no episode finite log-probabilities."""
    notes = [episode.notes.get("error") for group in groups for episode in group.episodes]
    if notes and all(note == NOT_FINITE_SAMPLE for note in notes):
        raise Diverged(NOT_FINITE_SAMPLE)


def discard_diverged(run: RunState, cause: Diverged) -> Diverged:
    """Deletes any checkpoint of the diverged weights. Returns the error again, with advice."""
    if run.untested_since is not None:
        run.checkpoints.keep_only([step for step in run.checkpoints.steps() if step < run.untested_since])
    if run.untested_since is None and run.checkpoints.steps():
        advice = (
            "No update has been made since the checkpoint. Check the size of the rewards and any loss of "
            "your own, or else start afresh in another `out` with a lower optimizer.lr"
        )
    else:
        accept = " and accept_changes=optimizer" if run.checkpoints.steps() else ""
        advice = (
            f"These weights were not saved. Run it again with a lower optimizer.lr{accept}, "
            "or check the size of the rewards"
        )
    return Diverged(f"the run has diverged: {cause}. {advice}")
