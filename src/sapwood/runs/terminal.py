"""Prints a run's progress on standard error. Text from users and models is shown, never interpreted."""

import datetime
from collections import deque
from statistics import fmean

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from sapwood.protocols import Metrics
from sapwood.utils.text import printable, redact

_SAMPLE_EVERY = 10
_MOST_PARTS = 7  # More reward parts than this would not fit on a line.
_SAMPLE_CHARACTERS = 240


def number(value: float | None, digits: int = 3) -> str:
    """Formats a value with that many decimals, or as "none" if it is missing."""
    return "none" if value is None else f"{value:.{digits}f}"


def duration(seconds: float) -> str:
    """Formats seconds as H:MM:SS."""
    return str(datetime.timedelta(seconds=round(seconds)))


def describe_score(score: Metrics) -> str:
    """Formats an evaluation's mean reward with its 95% interval, and its counts of tasks and failures."""
    unscored = f", {score['unscored']} unscored" if score["unscored"] else ""
    for name, count in score.get("unscored_by", {}).items():
        unscored += f", {count} with no `{name}`"
    bounds = f"95% interval {number(score['low'])} to {number(score['high'])}"
    return f"{number(score['mean'])} ({bounds}; {score['count']} tasks{unscored})"


def _reward_details(metrics: Metrics) -> str:
    """Formats what a step's line shows after the reward: its parts, failed tool calls and missing scores."""
    details = []
    if 1 < len(metrics["parts"]) <= _MOST_PARTS:
        details += [f"{name} {value:.2f}" for name, value in metrics["parts"].items()]
    if failed := metrics.get("tool_errors"):
        details.append(f"{failed} of {metrics['tool_calls']} calls failed")
    details += [f"{count} with no `{name}`" for name, count in metrics.get("unscored_by", {}).items()]
    return "".join(f"  {detail}" for detail in details)


def _update_remark(metrics: Metrics) -> str:
    """Returns a remark for a step that made no update, or made one though its rewards had no signal."""
    if not metrics["optimizer_steps"]:
        return "  (no update)"
    if metrics.get("signal") == 0:
        return "  (rewards all alike, but updated)"
    return ""


class Terminal:
    """Prints messages and one line for each step. An interactive terminal also gets a progress bar."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._live: Live | None = None
        self._seconds: deque[float] = deque(maxlen=10)

    def say(self, message: str, style: str = "") -> None:
        """Prints a message, with the credentials in URLs hidden and control characters escaped."""
        self._console.print(Text(printable(redact(message)), style))

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}", "yellow")

    def show_step(self, metrics: Metrics, steps: int, reply: str | None, reward: float | None) -> None:
        """Prints a step's metrics and the estimated time left, and shows a sample completion if any."""
        step = metrics["step"]
        is_first = not self._seconds
        self._seconds.append(metrics["seconds"])
        time_left = duration(fmean(self._seconds) * (steps - step))
        # `signal` is None for a step that compares no rewards, as in SFT. Its loss is shown instead.
        compares_rewards = metrics.get("signal", 0) is not None
        headline = "reward" if compares_rewards else "loss"
        self.say(
            f"step {step}/{steps}  {headline} {number(metrics[headline])}{_reward_details(metrics)}  "
            f"length {metrics['length']:.0f}  {metrics['seconds']:.1f} s  "
            f"{time_left} left{_update_remark(metrics)}"
        )
        if not compares_rewards or reply is None:
            return
        shortened = " ".join(reply.split())
        if len(shortened) > _SAMPLE_CHARACTERS:
            shortened = shortened[:_SAMPLE_CHARACTERS] + "..."
        sample = f"  sample reply (reward {number(reward, 2)}): {shortened}"
        if self._console.is_terminal:
            self._show_progress(sample, step, steps)
        elif is_first or step % _SAMPLE_EVERY == 0:
            self.say(sample)

    def _show_progress(self, sample: str, step: int, steps: int) -> None:
        """Redraws the sample and the progress bar, which stay below the printed lines."""
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=False)
            self._live.start()
        display = Group(Text(printable(sample), "dim"), ProgressBar(steps, step, width=60))
        self._live.update(display, refresh=True)

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._console.line()
            self._live = None
