"""Quick runs on a tiny model, and ways to read them."""

import json
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sapwood
from sapwood.cli.main import main
from sapwood.runs.journal import Journal

ANY_CHARACTER = [*map(chr, range(32, 127)), "\ufffd"]  # as stop strings, they end a random reply at once


def letters(completion):
    return sum(character.isascii() and character.isalpha() for character in completion) / 6


def quick_settings(model, out, /, **changes):
    settings = {
        "model": model,
        "out": out,
        "steps": 4,
        "device": "cpu",
        "data": {"train": [f"task {number}" for number in range(8)], "eval": ["new 1", "new 2", "new 3"]},
        "rewards": [letters],
        "rollout": {"prompts": 2, "group_size": 4, "max_tokens": 6},
        "optimizer": {"lr": 1e-2},
    }
    for key, value in changes.items():
        merge = isinstance(value, dict) and isinstance(settings.get(key), dict)
        settings[key] = settings[key] | value if merge else value
    return settings


def write_recipe(folder, model, extra=""):
    """The same run as files, for the command."""
    folder = Path(folder)
    (folder / "tasks.jsonl").write_text(
        "".join(json.dumps({"prompt": f"task {n}"}) + "\n" for n in range(12))
    )
    (folder / "mine.py").write_text(
        "def letters(completion):\n    return sum(c.isascii() and c.isalpha() for c in completion) / 6\n"
    )
    (folder / "recipe.toml").write_text(
        f'model = "{model}"\nout = "run"\nsteps = 4\ndevice = "cpu"\n{extra}\n'
        '[data]\ntrain = "tasks.jsonl"\neval_fraction = 0.25\n[rewards]\n"mine.py:letters" = 1.0\n'
        "[rollout]\nprompts = 2\ngroup_size = 4\nmax_tokens = 6\n[optimizer]\nlr = 1e-2\n"
    )
    return folder / "recipe.toml"


def command(*words):
    """Runs `sapwood` in this process, and gives its exit status."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["sapwood", *map(str, words)])
        try:
            main()
        except SystemExit as exit:
            return exit.code or 0
    return 0


def lines(run, name="metrics.jsonl"):
    """Reads a log. One that is missing or empty fails the test, since anything holds of no lines."""
    path = Path(run) / name
    if name == "warnings.jsonl" and not path.exists():
        return []
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert records or name == "warnings.jsonl", f"{path} is empty"
    return records


def has_a_step(run):
    path = Path(run) / "metrics.jsonl"
    return path.exists() and "\n" in path.read_text()


def summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def episodes(run):
    paths = sorted(Path(run).glob("episodes/train-*"))
    assert paths, f"{run} has no training episodes"
    return [line for path in paths for line in lines(path.parent, path.name)]


def untimed(run):
    return [
        {key: value for key, value in line.items() if not key.startswith("seconds")} for line in lines(run)
    ]


def exported(run):
    return load_file(Path(run) / "model" / "model.safetensors")


def assert_same_run(one, other):
    assert untimed(one) == untimed(other)
    weights = exported(other)
    assert weights and weights.keys() == exported(one).keys()
    for name, weight in exported(one).items():
        assert torch.equal(weight, weights[name]), name


def interrupt_after(step, settings):
    """Trains until a real Ctrl-C, which comes as that step is written down."""
    write_step = Journal.write_step

    def write_and_interrupt(journal, metrics, *rest):
        write_step(journal, metrics, *rest)
        if metrics["step"] == step:
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "write_step", write_and_interrupt)
        sapwood.train(**settings)


def checkpoints(run):
    """Their steps. A folder that was left half written makes this fail."""
    return sorted(int(path.name.removeprefix("step-")) for path in Path(run).glob("checkpoints/*"))


def contents(folder):
    assert Path(folder).is_dir(), f"{folder} is not a folder"
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
