"""Prints a run's progress on standard error. Text from users and models is shown, never interpreted."""

import datetime
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
_REDRAW_SECONDS = 0.5
_LOG_SECONDS = 15.0  # The time between two lines of progress, where they cannot be redrawn.


def number(value: float | None, digits: int = 3) -> str:
    """Formats a value with that many decimals, or as "none" if it is missing."""
    return "none" if value is None else f"{value:.{digits}f}"


def duration(seconds: float) -> str:
    """Formats seconds as H:MM:SS."""
    return str(datetime.timedelta(seconds=round(seconds)))


def describe_interval(low: float | None, high: float | None) -> str:
    """Formats a 95% interval, with as many decimals as it takes to tell its ends apart."""
    if low is None or high is None:
        return "no interval, as no two tasks differ"
    digits = next((digits for digits in range(3, 12) if round(low, digits) != round(high, digits)), 3)
    return f"95% interval {number(low, digits)} to {number(high, digits)}"


def describe_score(score: Metrics) -> str:
    """Formats an evaluation's mean reward with its 95% interval, and its counts of tasks and failures."""
    counts = _tasks(score["count"])
    if score.get("repeats"):
        counts += f" in {len(score['rewards'])} rows"
    samples = score.get("samples", 1)
    if samples > 1:
        counts += f", {samples} samples each"
    if score.get("temperature"):
        counts += f" at temperature {score['temperature']:g}"
    if score["unscored"]:
        counts += f", {score['unscored']}{' of the samples' if samples > 1 else ''} unscored"
    for name, count in score.get("unscored_by", {}).items():
        counts += f", {count} with no `{name}`"
    return f"{number(score['mean'])} ({describe_interval(score['low'], score['high'])}; {counts})"


def _tasks(count: int) -> str:
    return "1 task" if count == 1 else f"{count} tasks"


def score_details(score: Metrics, before: Metrics | None = None) -> list[str]:
    """Returns indented lines with an evaluation's pass@k and its scores by value, beside those `before`."""

    def shown(earlier: float | None, value: float | None) -> str:
        return number(value) if earlier is None else f"{number(earlier)} before, {number(value)} after"

    lines, before = [], before or {}
    if score.get("samples", 1) > 1:
        for k, chance in score["pass_at"].items():
            lines.append(f"  pass@{k}: {shown(before.get('pass_at', {}).get(k), chance)}")
        if not score["pass_at"]:
            lines.append("  no pass@k: these rewards have no clear pass. Give eval.rewards one of 0 or 1.")
    column = score.get("by_column")
    earlier_by = before.get("by", {}) if before.get("by_column") == column else {}
    for value, entry in score.get("by", {}).items():
        means = shown(earlier_by.get(value, {}).get("mean"), entry["mean"])
        lines.append(f"  {column} = {' '.join(value.split())}: {means} ({_tasks(entry['count'])})")
    return lines


def _reward_details(metrics: Metrics) -> str:
    """Formats what a step's line shows after the reward: its parts, failed tool calls and missing scores."""
    details = []
    if sources := metrics.get("sources"):
        shown = [(name, own["reward"]) for name, own in sources.items() if own["reward"] is not None]
        details += [f"{name} {reward:.2f}" for name, reward in shown[:_MOST_PARTS]]
    elif 1 < len(metrics["parts"]) <= _MOST_PARTS:
        details += [f"{name} {value:.2f}" for name, value in metrics["parts"].items()]
    if "teacher_kl" in metrics and metrics["signal"] is not None:
        details.append(f"teacher KL {metrics['teacher_kl']:.3f}")
    if failed := metrics.get("tool_errors"):
        details.append(f"{failed} of {metrics['tool_calls']} calls failed")
    details += [f"{count} with no `{name}`" for name, count in metrics.get("unscored_by", {}).items()]
    return "".join(f"  {detail}" for detail in details)


def _update_remark(metrics: Metrics) -> str:
    """Returns a remark for a step that made no update, or made one though its rewards had no signal."""
    if not metrics["optimizer_steps"]:
        return "  (no update)"
    if metrics.get("signal") == 0 and not metrics.get("grad_norm"):
        return "  (rewards all alike, so only the critic was updated)"
    if metrics.get("signal") == 0 and "teacher_kl" not in metrics:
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

    @contextmanager
    def progress(self, title: str, tasks: int, announce: bool = False) -> Iterator[Callable[[int], None]]:
        """Yields a function to call often with the number of tasks done. It draws a bar, or logs a line."""
        started = last_shown = time.monotonic()
        pause = _REDRAW_SECONDS if self._console.is_terminal else _LOG_SECONDS
        earlier_display = self._live and self._live.get_renderable()

        def show(done: int) -> None:
            nonlocal last_shown
            if time.monotonic() - last_shown < pause:
                return
            last_shown = time.monotonic()
            text = f"{title}: {done} of {_tasks(tasks)} done after {duration(last_shown - started)}"
            if self._console.is_terminal:
                self._show_progress(text, done, tasks)
            else:
                self.say(text)

        if announce:
            self.say(f"{title}: {_tasks(tasks)}")
        try:
            yield show
        finally:
            if self._live is not None:
                self._live.update(earlier_display or Group(), refresh=True)
                if earlier_display is None:
                    self._live.stop()
                    self._live = None

    def _show_progress(self, sample: str, step: int, steps: int) -> None:
        """Redraws a line of text and the progress bar, which stay below the printed lines."""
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
