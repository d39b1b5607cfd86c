import json
import os
import subprocess
import sys

import pytest

from sapwood.errors import BadInput
from sapwood.runs.sinks import LogConfig, check_sinks, open_sinks
from sapwood.settings import parse


def test_nothing_is_written_by_default(tmp_path):
    assert open_sinks(LogConfig(), tmp_path, 0) == [] and not list(tmp_path.iterdir())


@pytest.mark.parametrize("values", [{"tensorboard": True}, {"wandb": "trees"}])
def test_a_missing_package_gives_its_install_line(values, monkeypatch):
    (name,) = values
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(BadInput, match=rf"sapwood\[{name}\]"):
        check_sinks(LogConfig(**values))


def test_a_project_name_that_wandb_would_refuse_is_refused_early():
    with pytest.raises(BadInput, match="wandb"):
        parse(LogConfig, {"wandb": "team/trees"}, "log")


def test_tensorboard_reads_back_the_steps_that_a_resume_kept(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for resume_step, rewards in [(0, [0.0, 0.25, 9.0, 9.0]), (2, [0.5])]:
        (sink,) = open_sinks(LogConfig(tensorboard=True), tmp_path, resume_step)
        for step, reward in enumerate(rewards, resume_step + 1):
            others = {"step": step, "kl": None, "loss": float("nan"), "skipped": "no signal"}
            sink.write(step, {"reward": reward, "parts": {"math": 1}, **others})
        sink.close()
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert sorted(board.Tags()["scalars"]) == ["parts/math", "reward"]
    assert [(point.step, point.value) for point in board.Scalars("reward")] == [(1, 0), (2, 0.25), (3, 0.5)]


WRITE_TO_WANDB = """
import pathlib, sys
from sapwood.runs.sinks import LogConfig, open_sinks
(sink,) = open_sinks(LogConfig(wandb="trees"), pathlib.Path(sys.argv[1]), 0)
print("a-secret-" + "on-the-console")
sink.write(1, {"reward": 0.25, "parts": {"math": 1}, "kl": None})
sink.write(1, {"eval": {"held_out": 0.5}})
sink.close()
"""


def test_wandb_records_the_metrics_and_no_command_line_when_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    records = pytest.importorskip("wandb.proto.wandb_internal_pb2")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    command = [sys.executable, "-c", WRITE_TO_WANDB, str(tmp_path), "a-secret-argument"]
    subprocess.run(command, env={"PATH": os.environ["PATH"], **offline}, check=True, timeout=90)
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    # After a 7-byte header, each record has 4 bytes of checksum, 2 of length and 1 of type.
    data, history = log.read_bytes()[7:], []
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        items = records.Record.FromString(data[7:end]).history.item
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
        history += [{key: value for key, value in row.items() if key[0] != "_"}] if row else []
        data = data[end:]
    assert history == [{"step": 1, "reward": 0.25, "parts/math": 1}, {"step": 1, "eval/held_out": 0.5}]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"a-secret" in path.read_bytes()]
