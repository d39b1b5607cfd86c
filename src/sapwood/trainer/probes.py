"""Tries the rewards on replies whose order is known: the reference should beat those that do no work."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean

from sapwood.episode import Episode, Task
from sapwood.rewards.qa import gold_answers
from sapwood.rewards.shape import Length
from sapwood.rewards.tool_syntax import ToolSyntax
from sapwood.trainer.findings import Finding
from sapwood.trainer.inputs import StageRewards
from sapwood.trainer.score import written_episode

_REFERENCE, _EMPTY, _COPY = "the reference", "an empty reply", "a copy of the prompt"

Trial = Mapping[str, Episode]  # the scored replies to one task, by kind


def probe_rewards(
    rewards: StageRewards, tasks: Sequence[Task], encode: Callable[[str], list[int]]
) -> Iterator[Finding]:
    scorer, trials, certain = rewards.scorer, [], set()
    for task in tasks:
        own = {name: reward.reference_reply(task) for name, reward in scorer.rewards.items()}
        written = task.columns.get("reference")
        certain |= {name for name, reply in own.items() if reply and not written}
        references = (written, *own.values(), *gold_answers(task.answer))
        replies = {
            _REFERENCE: next((reply for reply in references if reply and isinstance(reply, str)), None),
            _EMPTY: "",
            _COPY: task.messages[-1]["content"],
        }
        episodes = {
            kind: written_episode(task, reply, encode(reply))
            for kind, reply in replies.items()
            if reply is not None
        }
        scored = rewards.background.run(scorer.score(list(episodes.values())))
        trials.append(dict(zip(episodes, scored, strict=True)))
    for name, reward in scorer.rewards.items():
        alone = len(scorer.rewards) == 1
        if failure := _failure(name, trials):
            yield failure
        elif isinstance(reward, ToolSyntax) or (isinstance(reward, Length) and not alone):
            # These are not meant to prefer the reference.
            yield Finding("ok", _describe(f"Reward `{name}`", _means(trials, name)))
        else:
            sign = -1 if scorer.weights[name] < 0 else 1
            yield _judge(f"Reward `{name}`", _means(trials, name), sign, name in certain, alone)
    if len(scorer.rewards) > 1 and _REFERENCE in (totals := _means(trials, None)):
        yield _judge("All rewards together", totals, 1, bool(certain), True)


def _failure(name: str, trials: Sequence[Trial]) -> Finding | None:
    for trial in trials:
        for kind, episode in trial.items():
            if episode.parts.get(name) is None and name in episode.notes:
                return Finding(
                    "problem",
                    f"Reward `{name}` fails on {kind} at {episode.task.place}: {episode.notes[name]}. "
                    "Make it score any reply.",
                )
    return None


def _means(trials: Sequence[Trial], part: str | None) -> dict[str, float]:
    values = defaultdict(list)
    for trial in trials:
        for kind, episode in trial.items():
            if (value := episode.parts.get(part) if part else episode.reward) is not None:
                values[kind].append(value)
    return {kind: fmean(values[kind]) for kind in (_REFERENCE, _EMPTY, _COPY) if kind in values}


def _describe(subject: str, means: Mapping[str, float]) -> str:
    scores = ", ".join(f"{kind} gets {value:.3g}" for kind, value in means.items())
    return f"{subject}: {scores or 'no probe applies'}."


def _judge(subject: str, means: Mapping[str, float], sign: int, certain: bool, is_all: bool) -> Finding:
    """`certain` is for a reference that the reward vouches for; a bare answer may be no whole reply."""
    seen = _describe(subject, means)
    if _REFERENCE not in means:
        return Finding(
            "warning", f"{seen} No row has a reply that should win; add a `reference` column to test one."
        )
    others = {kind: sign * value for kind, value in means.items() if kind != _REFERENCE}
    if not (rivals := [kind for kind, value in others.items() if value >= sign * means[_REFERENCE]]):
        return Finding("ok", seen)
    gamed = is_all and any(others[kind] > 0 for kind in rivals)
    return Finding(
        "problem" if certain or gamed else "warning",
        f"{seen} The reference should beat {' and '.join(rivals)}, or the model can learn to write that. "
        "Mend the reward or data.answer; if a bare answer is not a whole reply, give one in a `reference` "
        "column.",
    )
