"""Tests the rewards for `sapwood check`: the reference should beat an empty reply and a copied prompt."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean

from sapwood.episode import Episode, Task
from sapwood.rewards.qa import gold_answers
from sapwood.rewards.shape import Length
from sapwood.rewards.tool_syntax import ToolSyntax
from sapwood.trainer.findings import Finding
from sapwood.trainer.inputs import StageRewards
from sapwood.trainer.score import with_tool_calls, written_episode

# The kinds of reply that are tried, named as the findings name them.
_REFERENCE = "the reference"
_EMPTY = "an empty reply"
_COPY = "a copy of the prompt"

Trial = Mapping[str, Episode]  # The scored replies to one task, by kind.


def probe_rewards(
    rewards: StageRewards, tasks: Sequence[Task], encode: Callable[[str], list[int]]
) -> Iterator[Finding]:
    """Yields a finding for each reward and, if there are several, for their sum. `encode` tokenizes text."""
    scorer = rewards.scorer
    trials = []
    supply_reference = set()  # The names of the rewards that gave a reference reply of their own.
    for task in tasks:
        if any(reward.accepts_silence(task) for reward in scorer.rewards.values()):
            continue
        reward_references = {name: reward.reference_reply(task) for name, reward in scorer.rewards.items()}
        row_reference = task.columns.get("reference")
        supply_reference |= {name for name, reply in reward_references.items() if reply and not row_reference}
        references = (row_reference, *reward_references.values(), *gold_answers(task.answer))
        replies = {
            _REFERENCE: next((reply for reply in references if reply and isinstance(reply, str)), None),
            _EMPTY: "",
            _COPY: task.messages[-1]["content"],
        }
        episodes = {
            kind: with_tool_calls(written_episode(task, reply, encode(reply)))
            for kind, reply in replies.items()
            if reply is not None
        }
        scored = rewards.background.run(scorer.score(list(episodes.values())))
        trials.append(dict(zip(episodes, scored, strict=True)))
    for name, reward in scorer.rewards.items():
        is_only_reward = len(scorer.rewards) == 1
        if failure := _find_failure(name, trials):
            yield failure
        elif isinstance(reward, ToolSyntax) or (isinstance(reward, Length) and not is_only_reward):
            # These are not meant to prefer the reference.
            yield Finding("ok", _describe(f"Reward `{name}`", _mean_scores(trials, name)))
        else:
            sign = -1 if scorer.weights[name] < 0 else 1
            yield _check_ranking(
                f"Reward `{name}`",
                _mean_scores(trials, name),
                sign=sign,
                trust_reference=name in supply_reference,
                is_total=is_only_reward,
            )
    if len(scorer.rewards) > 1 and _REFERENCE in (totals := _mean_scores(trials, None)):
        yield _check_ranking(
            "All rewards together", totals, sign=1, trust_reference=bool(supply_reference), is_total=True
        )


def _find_failure(name: str, trials: Sequence[Trial]) -> Finding | None:
    """Returns a problem for the first reply on which the reward `name` failed, if there is one."""
    for trial in trials:
        for kind, episode in trial.items():
            if episode.parts.get(name) is None and name in episode.notes:
                return Finding(
                    "problem",
                    f"Reward `{name}` fails on {kind} at {episode.task.place}: {episode.notes[name]}. "
                    "Make it score any reply.",
                )
    return None


def _mean_scores(trials: Sequence[Trial], part: str | None) -> dict[str, float]:
    """Returns the mean score of each kind of reply, from the reward `part` or, if that is None, from all."""
    values = defaultdict(list)
    for trial in trials:
        for kind, episode in trial.items():
            value = episode.parts.get(part) if part else episode.reward
            if value is not None:
                values[kind].append(value)
    return {kind: fmean(values[kind]) for kind in (_REFERENCE, _EMPTY, _COPY) if kind in values}


def _describe(subject: str, means: Mapping[str, float]) -> str:
    scores = ", ".join(f"{kind} gets {value:.3g}" for kind, value in means.items())
    return f"{subject}: {scores or 'no probe applies'}."


def _check_ranking(
    subject: str, means: Mapping[str, float], sign: int, trust_reference: bool, is_total: bool
) -> Finding:
    """Returns a finding on whether the reference beats the other replies. `sign` is that of the weight.

    If it does not, that is only a warning, because a row's bare answer may not be a whole reply. It is a
    problem if a reward supplied the reference itself (`trust_reference`), or if `means` is the total reward
    (`is_total`) and a reply that does no work earns a positive one.
    """
    summary = _describe(subject, means)
    if _REFERENCE not in means:
        return Finding(
            "warning", f"{summary} No row has a reply that should win; add a `reference` column to test one."
        )
    others = {kind: sign * value for kind, value in means.items() if kind != _REFERENCE}
    rivals = [kind for kind, value in others.items() if value >= sign * means[_REFERENCE]]
    if not rivals:
        return Finding("ok", summary)
    can_be_gamed = is_total and any(others[kind] > 0 for kind in rivals)
    return Finding(
        "problem" if trust_reference or can_be_gamed else "warning",
        f"{summary} The reference should beat {' and '.join(rivals)}, or the model can learn to write that. "
        "Mend the reward or data.answer; if a bare answer is not a whole reply, give one in a `reference` "
        "column.",
    )
