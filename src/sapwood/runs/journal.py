"""Writes each step and evaluation to the run folder, the terminal and the sinks, and watches their health."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from sapwood.episode import Episode, Group
from sapwood.protocols import Batch, Metrics, Plan
from sapwood.runs import health, records
from sapwood.runs.files import read_lines
from sapwood.runs.folder import RunFolder
from sapwood.runs.sinks import Sink
from sapwood.runs.terminal import Terminal, describe_score
from sapwood.utils.text import redact

MAIN_SET = "held_out"
_TOOLS = "tools.jsonl"
_QUIET_STEPS = 25  # before a warning of one kind is given again


def why_unscored(groups: Sequence[Group]) -> str:
    episode = next(episode for group in groups for episode in group.episodes if episode.reward is None)
    return f"{episode.task.place}: {'; '.join(episode.notes.values()) or 'no reward applies to it'}"


def of_stage(evals: Sequence[Metrics], stage: int) -> list[Metrics]:
    return [score for score in evals if score.get("stage", 0) == stage]


def _comparable(evals: Sequence[Metrics]) -> list[Metrics]:
    """The scores of the main set that have the same tasks and rewards as its latest."""
    scores = [score for score in evals if score["set"] == MAIN_SET]
    return [score for score in scores if score["basis"] == scores[-1]["basis"]]


def best_step(evals: Sequence[Metrics]) -> int | None:
    """Of the trained policies that were evaluated; the later one wins a tie."""
    ranked = [(score["mean"], score["step"]) for score in _comparable(evals) if score["step"]]
    return max(ranked)[1] if ranked else None


def recorded_tools(folder: RunFolder, stage: int) -> list[Any]:
    """The schemas of the tools and the environment with which a stage was trained."""
    return next((line["tools"] for line in reversed(folder.lines(_TOOLS)) if line["stage"] == stage), [])


def _apart_from_row(episode: Episode) -> list[Any]:
    listed = episode.task.columns.get("tools")
    own = listed if isinstance(listed, list) else []
    return [tool for tool in episode.tools if tool not in own and tool["function"] not in own]


class Journal:
    def __init__(self, folder: RunFolder, terminal: Terminal, sinks: Sequence[Sink]) -> None:
        self._folder, self._terminal, self._sinks = folder, terminal, sinks
        self.evals = folder.lines("evals.jsonl")
        self._warned = {line["kind"]: line["step"] for line in folder.lines("warnings.jsonl")}

    def begin_stage(self, stage: int, steps: int, watchers: Sequence[health.Watcher] = ()) -> None:
        """`steps` is where the whole run is now planned to end. Health is judged within a stage."""
        self._stage, self._steps, self._watchers = stage, steps, watchers
        self._first: list[Metrics] = []
        self._tools: dict[str, Any] = {}
        self.recent: deque[Metrics] = deque(maxlen=health.WINDOW)
        for line in read_lines(self._folder.path / "metrics.jsonl"):
            if line["stage"] == stage:
                self._remember(line)

    def scores(self) -> list[Metrics]:
        """This stage's, on the main held-out set."""
        return _comparable(of_stage(self.evals, self._stage))

    def _remember(self, metrics: Metrics) -> None:
        self.recent.append(metrics)
        if len(self._first) < health.WINDOW:
            self._first.append(metrics)

    def warn(self, step: int, warnings: Iterable[tuple[str, str]]) -> None:
        for kind, message in warnings:
            if kind not in self._warned or step >= self._warned[kind] + _QUIET_STEPS:
                self._warned[kind] = step
                line = {"step": step, "kind": kind, "message": redact(message)}
                self._folder.append("warnings.jsonl", line)
                self._terminal.warn(message)

    def write_step(self, metrics: Metrics, batch: Batch, plan: Plan) -> None:
        step, groups = metrics["step"], [*batch.groups, *batch.discarded]
        self._folder.write_episodes(step, None, records.episode_records(step, groups, plan))
        self._folder.append("metrics.jsonl", metrics)
        self._remember(metrics)
        for sink in self._sinks:
            sink.write(step, metrics)
        sample = groups[0].episodes[0]
        self._terminal.show_step(
            metrics, self._steps, sample.reply if sample.is_text else None, sample.reward
        )
        self.warn(
            step,
            (
                (kind, f"{message} The first: {why_unscored(groups)}" if kind == "unscored" else message)
                for kind, message in health.step_warnings(self._first, self.recent, self._watchers)
            ),
        )
        self._watch_tools(step, groups)

    def _watch_tools(self, step: int, groups: Sequence[Group]) -> None:
        """Warns of failing calls, and records the schemas, since an environment shows them only in play."""
        episodes = [episode for group in groups for episode in group.episodes]
        self.warn(step, health.tool_warnings(episodes))
        for episode in episodes:
            self._tools |= {tool["function"]["name"]: tool for tool in _apart_from_row(episode)}
        if (tools := [*self._tools.values()]) != recorded_tools(self._folder, self._stage):
            self._folder.append(_TOOLS, {"stage": self._stage, "tools": tools})

    def write_eval(self, step: int, name: str, groups: Sequence[Group], score: Metrics) -> Metrics:
        score = {"step": step, "stage": self._stage, "set": name, **score}
        # One stage ends at the step at which the next starts.
        again = any(one["step"] == step for one in self.evals if one.get("stage", 0) < self._stage)
        label = f"{name}-stage{self._stage}" if again else name
        self._folder.write_episodes(step, label, records.episode_records(step, groups))
        self._folder.append("evals.jsonl", score)
        self.evals.append(score)
        for sink in self._sinks:
            sink.write(step, {"eval": {name: score}})
        self._terminal.say(f"{name} at step {step}: {describe_score(score)}", "cyan")
        if len(score["parts"]) > 1:
            self._terminal.say(
                "".join(f"  {part} {mean:.3f}" for part, mean in score["parts"].items()), "cyan"
            )
        self._watch_tools(step, groups)
        if name == MAIN_SET:
            self.warn(step, health.eval_warnings(self._first, self.recent, self.scores()))
        return score
