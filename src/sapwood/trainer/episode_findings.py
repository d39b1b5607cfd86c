"""What `sapwood check` finds in a trial's episodes: failures, tool calls, branches and signal."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from sapwood.episode import Episode, Group, Stop
from sapwood.policies.causal import as_language_model
from sapwood.rollout.outside.branches import NEW_CONVERSATION, branch_count, token_counts
from sapwood.runs.health import tool_warnings
from sapwood.runs.journal import why_unscored
from sapwood.trainer.findings import Finding
from sapwood.utils.ties import differ, reaches

if TYPE_CHECKING:
    from sapwood.trainer.runtime import StageRuntime

_WASTEFUL_RATIO = 1.5


def episode_findings(runtime: "StageRuntime", name: str | None, groups: Sequence[Group]) -> Iterator[Finding]:
    entry = runtime.inputs.entries[name]
    played = [episode for group in groups for episode in group.episodes]
    scored = [episode for episode in played if episode.reward is not None]
    if entry.brancher and (failure := entry.brancher.first_failure(played)):
        yield Finding("problem", failure)
    if len(scored) < len(played):
        text = f"Only {len(scored)} of {len(played)} episodes were scored. Mend this: {why_unscored(groups)}"
        yield Finding("warning" if scored else "problem", text)
    yield from _tool_findings(runtime, played)
    yield from _branch_findings([episode for episode in scored if episode.agent])
    for reward, count in Counter(reward for episode in played for reward in episode.missing_rewards).items():
        yield Finding("warning", f"Reward `{reward}` gave no number for {count} of {len(played)} episodes.")
    if scored:
        best = max(scored, key=lambda episode: (episode.reward, len(episode.turns)))
        heading = f"An episode with reward {best.reward:.3g}. Only what is «marked» is trained:"
        yield Finding("ok", heading, runtime.spec.show_episode(best))
        yield from _signal_findings(runtime, groups, scored, entry.scorer.rewards)


def _tool_findings(runtime: "StageRuntime", played: Sequence[Episode]) -> Iterator[Finding]:
    if calls := sum(episode.tool_call_count for episode in played):
        failures = sum(len(episode.failed_calls) for episode in played)
        syntax = as_language_model(runtime.spec, "a tool").actors.format.syntax
        form = syntax.name if syntax else "read by the tokenizer"
        yield Finding("ok", f"Tools: {failures} of {calls} calls failed. Their form is: {form}.")
    elif any(episode.tools for episode in played):
        yield Finding("warning", "No episode called a tool. Ask for it in the prompt, or add an example.")
    yield from (Finding("warning", text) for _, text in tool_warnings(played))


def _branch_findings(episodes: Sequence[Episode]) -> Iterator[Finding]:
    """Says how an outside agent's calls branch, and whether it rewrites what could have been shared."""
    if not episodes:
        return
    distinct, longest = (fmean(counts) for counts in zip(*map(token_counts, episodes), strict=True))
    causes = Counter(turn.link.cause for episode in episodes for turn in episode.turns if turn.link)
    del causes[None]
    reasons = "".join(f" In {count} calls, {cause}." for cause, count in causes.most_common())
    yield Finding(
        "ok",
        f"Agent: on average an episode has {fmean(len(episode.turns) for episode in episodes):.1f} calls in "
        f"{fmean(map(branch_count, episodes)):.1f} branches, with {distinct:,.0f} distinct tokens.{reasons}",
    )
    del causes[NEW_CONVERSATION]
    if causes and distinct > _WASTEFUL_RATIO * longest:
        yield Finding(
            "warning",
            f"The agent rewrites its history, which defeats sharing: {causes.most_common(1)[0][0]}, and all "
            f"after that is computed again. An episode costs {distinct / longest:.1f} times the tokens of "
            "its longest call. Training is still right, but an agent that only appends messages is faster.",
        )


def _signal_findings(
    runtime: "StageRuntime", groups: Sequence[Group], scored: Sequence[Episode], rewards: Iterable[str]
) -> Iterator[Finding]:
    """Says whether the algorithm would have anything to learn from these episodes."""
    if (threshold := runtime.algorithm.reward_threshold) is not None:
        kept = sum(reaches(episode.reward, threshold) for episode in scored)
        text = f"Signal: {kept} of {len(scored)} episodes reach algorithm.min_reward."
        yield (
            Finding("ok", text) if kept else Finding("problem", f"{text} Lower it, or add a `demonstration`.")
        )
        return
    if runtime.algorithm.needs_critic:  # Then an episode is compared with all others, and not with its group.
        groups = [Group(tuple(scored))] * len(groups)
    useful = sum(group.has_signal for group in groups)
    mean = fmean(episode.reward or 0 for episode in scored)
    text = (
        f"Signal: {useful} of {len(groups)} groups ({useful / len(groups):.0%}) have rollouts that differ in "
        f"reward; the mean is {mean:.3g}."
    )
    advice = (
        " Add examples to the prompt, give partial credit, change how hard the tasks are, or raise "
        "rollout.group_size."
    )
    if not runtime.algorithm.needs_teacher:
        yield (
            Finding("ok", text) if useful > 1 else Finding("warning" if useful else "problem", text + advice)
        )
    elif any(episode.parts for episode in scored):
        yield Finding("ok", text)
    cut_off = fmean(episode.stop in (Stop.LENGTH, Stop.CONTEXT) for episode in scored)
    if cut_off > 0.5:
        yield Finding(
            "warning", f"{cut_off:.0%} of replies are cut off. Raise rollout.max_tokens, or ask for less."
        )
    if useful:
        yield from _rewards_without_signal(groups, rewards)


def _rewards_without_signal(groups: Sequence[Group], names: Iterable[str]) -> Iterator[Finding]:
    """A length penalty gives most groups a signal, and would hide that the task itself gives none."""
    for name in names:
        by_group = [[episode.parts.get(name) for episode in group.episodes] for group in groups]
        applies = any(value is not None for values in by_group for value in values)
        if applies and not any(map(differ, by_group)):
            yield Finding(
                "warning",
                f"None of that signal is from `{name}`, which scored the rollouts of each group alike. "
                "If it is the reward that matters, add examples to the prompt, or use easier tasks.",
            )
