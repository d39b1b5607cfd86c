"""Logs each step and evaluation to the run folder, the terminal and the metric sinks, and gives warnings."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from sapwood.episode import Episode, Group, Stop
from sapwood.protocols import Batch, Metrics, Plan
from sapwood.runs import health, records
from sapwood.runs.files import read_lines
from sapwood.runs.folder import RunFolder
from sapwood.runs.scores import RowsByValue
from sapwood.runs.sinks import Sink
from sapwood.runs.terminal import Terminal, describe_score, score_details
from sapwood.utils.text import redact

MAIN_SET = "held_out"
_TOOLS_FILE = "tools.jsonl"
_STEPS_BETWEEN_WARNINGS = 25  # A warning of the same kind is not repeated sooner.
_MOST_UNPAID_PARTS = 100  # An environment that makes up new names must not make every later line longer.


def why_unscored(groups: Sequence[Group]) -> str:
    """Returns the row of the first unscored episode, and the reason. There must be such an episode."""
    episode = next(episode for group in groups for episode in group.episodes if episode.reward is None)
    return f"{episode.task.place}: {'; '.join(episode.notes.values()) or 'no reward applies to it'}"


def of_stage(evals: Sequence[Metrics], stage: int) -> list[Metrics]:
    """Returns the evaluations that belong to one stage."""
    return [score for score in evals if score.get("stage", 0) == stage]


def _comparable_scores(evals: Sequence[Metrics]) -> list[Metrics]:
    """Returns the main set's evaluations that used the same tasks and rewards as its latest one."""
    scores = [score for score in evals if score["set"] == MAIN_SET]
    return [score for score in scores if score["basis"] == scores[-1]["basis"]]


def best_step(evals: Sequence[Metrics]) -> int | None:
    """Returns the step with the best held-out score, not counting step 0. The later step wins a tie."""
    ranked = [(score["mean"], score["step"]) for score in _comparable_scores(evals) if score["step"]]
    return max(ranked)[1] if ranked else None


def recorded_tools(folder: RunFolder, stage: int) -> list[Any]:
    """Returns the tool schemas that a stage was trained with, including those of its environment."""
    for line in reversed(folder.lines(_TOOLS_FILE)):
        if line["stage"] == stage:
            return line["tools"]
    return []


def _tools_not_from_row(episode: Episode) -> list[Any]:
    """Returns the episode's tool schemas, except those that came from its row's `tools` column."""
    column = episode.task.columns.get("tools")
    row_tools = column if isinstance(column, list) else []
    return [tool for tool in episode.tools if tool not in row_tools and tool["function"] not in row_tools]


def _add_unpaid_parts(metrics: Metrics, paid_before: Collection[str]) -> None:
    """Gives 0 to the parts that no episode earned this time, so that their curves fall and do not end."""
    unpaid = sorted(set(paid_before) - set(metrics["parts"]))[:_MOST_UNPAID_PARTS]
    if unpaid and metrics["stops"].keys() != {Stop.ERROR}:
        metrics["parts"] = dict(sorted((metrics["parts"] | dict.fromkeys(unpaid, 0.0)).items()))
        metrics["env_parts"] = sorted([*metrics["env_parts"], *unpaid])


class Journal:
    """The run's logger. It starts from the records in the folder, so a resumed run keeps its history."""

    def __init__(self, folder: RunFolder, terminal: Terminal, sinks: Sequence[Sink]) -> None:
        self._folder = folder
        self._terminal = terminal
        self._sinks = sinks
        self.evals = folder.lines("evals.jsonl")
        self._last_warned_at = {line["kind"]: line["step"] for line in folder.lines("warnings.jsonl")}

    def begin_stage(self, stage: int, steps: int, watchers: Sequence[health.Watcher] = ()) -> None:
        """Starts or resumes logging a stage. Warnings compare only steps of the same stage.

        `steps` is the step at which the whole run is now planned to end.
        """
        self._stage = stage
        self._total_steps = steps
        self._watchers = watchers
        self._first_steps: list[Metrics] = []
        self._tools: dict[str, Any] = {}
        self._reward_range: list[float] = []
        self._env_parts: set[str] = set()  # Those that any step of the stage has paid.
        self.recent: deque[Metrics] = deque(maxlen=health.WINDOW)
        for line in read_lines(self._folder.path / "metrics.jsonl"):
            if line["stage"] == stage:
                self._remember(line)

    def scores(self) -> list[Metrics]:
        """Returns this stage's evaluations of the main held-out set that are comparable with the latest."""
        return _comparable_scores(of_stage(self.evals, self._stage))

    def _remember(self, metrics: Metrics) -> None:
        self.recent.append(metrics)
        self._env_parts.update(metrics.get("env_parts", ()))
        if bounds := [*self._reward_range, *(metrics.get("reward_range") or ())]:
            self._reward_range = [min(bounds), max(bounds)]
        if len(self._first_steps) < health.WINDOW:
            self._first_steps.append(metrics)

    def warn(self, step: int, warnings: Iterable[tuple[str, str]], always: bool = False) -> None:
        """Shows and records each (kind, message) pair, unless a warning of that kind was given recently."""
        for kind, message in warnings:
            if (
                always
                or kind not in self._last_warned_at
                or step >= self._last_warned_at[kind] + _STEPS_BETWEEN_WARNINGS
            ):
                self._last_warned_at[kind] = step
                line = {"step": step, "kind": kind, "message": redact(message)}
                self._folder.append("warnings.jsonl", line)
                self._terminal.warn(message)

    def write_step(self, metrics: Metrics, batch: Batch, plan: Plan) -> None:
        """Logs a training step's episodes and metrics, and warns of any problems that they show."""
        step = metrics["step"]
        if "sources" not in metrics:  # In a mix, the entry that pays a part may have had no task.
            _add_unpaid_parts(metrics, self._env_parts)
        groups = [*batch.groups, *batch.discarded]
        self._folder.write_episodes(step, None, records.episode_records(step, groups, plan))
        self._folder.append("metrics.jsonl", metrics)
        self._remember(metrics)
        for sink in self._sinks:
            sink.write(step, metrics)
        sample = groups[0].episodes[0]
        sample_reply = sample.reply if sample.is_text else None
        self._terminal.show_step(metrics, self._total_steps, sample_reply, sample.reward)
        warnings = health.step_warnings(self._first_steps, self.recent, self._watchers, self._reward_range)
        for kind, message in warnings:
            if kind == "unscored":
                message = f"{message} The first: {why_unscored(groups)}"
            self.warn(step, [(kind, message)])
        self._watch_tools(step, groups)

    def _watch_tools(self, step: int, groups: Sequence[Group]) -> None:
        """Warns of failing tool calls, and records the schemas, which an environment reveals only in play."""
        episodes = [episode for group in groups for episode in group.episodes]
        self.warn(step, health.tool_warnings(episodes))
        for episode in episodes:
            self._tools |= {tool["function"]["name"]: tool for tool in _tools_not_from_row(episode)}
        tools = list(self._tools.values())
        if tools != recorded_tools(self._folder, self._stage):
            self._folder.append(_TOOLS_FILE, {"stage": self._stage, "tools": tools})

    def write_eval(
        self, step: int, name: str, groups: Sequence[Group], score: Metrics, rows_by_value: RowsByValue
    ) -> Metrics:
        """Logs an evaluation of the held-out set `name`, and returns its line of `evals.jsonl`."""
        score = {"step": step, "stage": self._stage, "set": name, **score}
        of_set = [line for line in of_stage(self.evals, self._stage) if line["set"] == name]
        comparable = [line for line in of_set if line["basis"] == score["basis"]]
        _add_unpaid_parts(score, {part for line in comparable for part in line.get("env_parts", ())})
        # One stage ends at the step at which the next starts, and their episodes need different file names.
        earlier_steps = [line["step"] for line in self.evals if line.get("stage", 0) < self._stage]
        label = f"{name}-stage{self._stage}" if step in earlier_steps else name
        self._folder.write_episodes(step, label, records.episode_records(step, groups))
        self._folder.append("evals.jsonl", score)
        self.evals.append(score)
        for sink in self._sinks:
            sink.write(step, {"eval": {name: score}})
        self._terminal.say(f"{name} at step {step}: {describe_score(score)}", "cyan")
        if len(score["parts"]) > 1:
            parts = "".join(f"  {part} {mean:.3f}" for part, mean in score["parts"].items())
            self._terminal.say(parts, "cyan")
        for detail in score_details(score):
            self._terminal.say(detail, "cyan")
        if comparable:
            self.warn(step, health.group_warnings(comparable[0], score, rows_by_value))
        self._watch_tools(step, groups)
        if name == MAIN_SET:
            self.warn(step, health.eval_warnings(self._first_steps, self.recent, self.scores()))
        return score
