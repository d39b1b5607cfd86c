"""Progress for a person, on standard error. Text from users and models is shown, never interpreted."""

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
_MOST_PARTS = 7  # more would not fit a line
_SAMPLE_CHARACTERS = 240


def number(value: float | None, digits: int = 3) -> str:
    return "none" if value is None else f"{value:.{digits}f}"


def duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def describe_score(score: Metrics) -> str:
    unscored = f", {score['unscored']} unscored" if score["unscored"] else ""
    unscored += "".join(f", {count} with no `{name}`" for name, count in score.get("unscored_by", {}).items())
    bounds = f"95% interval {number(score['low'])} to {number(score['high'])}"
    return f"{number(score['mean'])} ({bounds}; {score['count']} tasks{unscored})"


class Terminal:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._live: Live | None = None
        self._seconds: deque[float] = deque(maxlen=10)

    def say(self, message: str, style: str = "") -> None:
        self._console.print(Text(printable(redact(message)), style))

    def warn(self, message: str) -> None:
        self.say(f"warning: {message}", "yellow")

    def show_step(self, metrics: Metrics, steps: int, reply: str | None, reward: float | None) -> None:
        step = metrics["step"]
        first = not self._seconds
        self._seconds.append(metrics["seconds"])
        parts = "".join(f"  {name} {value:.2f}" for name, value in metrics["parts"].items())
        parts *= 1 < len(metrics["parts"]) <= _MOST_PARTS
        shown = "loss" if metrics.get("signal", 0) is None else "reward"
        remark = "  (no update)" * (not metrics["optimizer_steps"])
        if not remark and metrics.get("signal") == 0:
            remark = "  (rewards all alike, but updated)"
        if failed := metrics.get("tool_errors"):
            parts += f"  {failed} of {metrics['tool_calls']} calls failed"
        parts += "".join(
            f"  {count} with no `{name}`" for name, count in metrics.get("unscored_by", {}).items()
        )
        self.say(
            f"step {step}/{steps}  {shown} {number(metrics[shown])}{parts}  "
            f"length {metrics['length']:.0f}  {metrics['seconds']:.1f} s  "
            f"{duration(fmean(self._seconds) * (steps - step))} "
            f"left{remark}"
        )
        if shown == "loss" or reply is None:  # no text was sampled
            return
        shortened = " ".join(reply.split())
        shortened = shortened[:_SAMPLE_CHARACTERS] + "..." * (len(shortened) > _SAMPLE_CHARACTERS)
        sample = f"  sample reply (reward {number(reward, 2)}): {shortened}"
        if self._console.is_terminal:
            if self._live is None:
                self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=False)
                self._live.start()
            self._live.update(
                Group(Text(printable(sample), "dim"), ProgressBar(steps, step, width=60)), refresh=True
            )
        elif first or step % _SAMPLE_EVERY == 0:
            self.say(sample)

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._console.line()
            self._live = None
