"""Sends copies of a run's metrics to TensorBoard and to Weights & Biases, if the recipe asks for them."""

import hashlib
import importlib.util
import math
import os
import time
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

from pydantic import Field

from sapwood.errors import BadInput, missing_extra
from sapwood.settings import Config
from sapwood.utils.text import redact


class LogConfig(Config):
    """The recipe's `[log]` section. `wandb` is the name of a project."""

    tensorboard: bool = False
    wandb: str | None = Field(
        default=None, pattern=r"^[^/\\#?%:]{1,128}$"
    )  # These are the names that W&B allows.


class Sink(Protocol):
    """A destination for a run's metrics."""

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Logs metrics. A step may be logged more than once: for its update, and for its evaluation."""

    def close(self) -> None: ...


def _scalars(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yields each finite number in nested metrics but the step, with a name such as `parts/format`."""
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _scalars(value, f"{prefix}{key}/")
        elif isinstance(value, Real) and math.isfinite(value) and f"{prefix}{key}" != "step":
            yield f"{prefix}{key}", float(value)


class _TensorBoard:
    """Writes each TensorBoard event at once, with no thread or queue, so that a kill loses none."""

    def __init__(self, folder: Path, resume_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event = Event
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        name = f"events.out.tfevents.{time.time_ns() / 1e9:.6f}.sapwood"
        self._records = RecordWriter((folder / name).open("xb"))
        self._add(file_version="brain.Event:2")
        # This event tells readers to forget the steps that came after the checkpoint.
        self._add(step=resume_step + 1, session_log=SessionLog(status=SessionLog.START))

    def _add(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(metrics)]
        self._add(step=step, summary={"value": values})

    def close(self) -> None:
        self._records.close()


class _WeightsAndBiases:
    """Logs metrics to a run on Weights & Biases."""

    def __init__(self, project: str, folder: Path, resume_step: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # W&B cannot take back steps, so each resume is a new run there, grouped with the earlier ones.
        group = f"{folder.name}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:6]}"
        name = f"{folder.name} from step {resume_step}" if resume_step else folder.name
        # Only metrics are sent, since the command line and the console can hold secrets.
        settings = wandb.Settings(
            console="off",
            silent=True,
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            login_timeout=30,
        )
        try:
            self._run = wandb.init(
                project=project, name=name, group=group, dir=folder, reinit="create_new", settings=settings
            )
        except wandb.Error as error:
            hint = "run `wandb login`, or set WANDB_MODE=offline"
            raise BadInput(f"log.wandb: {redact(str(error))} ({hint})") from None
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._run.log({**dict(_scalars(metrics)), "step": step})

    def close(self) -> None:
        self._run.finish()


def check_sinks(config: LogConfig) -> None:
    """Raises an error that names the extra to install, if a sink is turned on and its package is missing."""
    for name in ("tensorboard", "wandb"):
        if not getattr(config, name):
            continue
        spec = importlib.util.find_spec(name)
        # A folder of logs with the package's name is found too, but has no origin.
        if spec is None or not spec.origin:
            raise missing_extra(f"log.{name}", name)


def open_sinks(config: LogConfig, folder: Path, resume_step: int) -> list[Sink]:
    """Opens the sinks that are turned on. `resume_step` is the last step that is kept, or 0 in a new run."""
    check_sinks(config)
    sinks: list[Sink] = []
    if config.wandb:  # W&B comes first, since it is the one that may refuse.
        sinks.append(_WeightsAndBiases(config.wandb, folder.resolve(), resume_step))
    if config.tensorboard:
        sinks.append(_TensorBoard(folder / "tensorboard", resume_step))
    return sinks
