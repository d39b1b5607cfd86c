"""`sapwood.train` works whatever its caller has set, and leaves the caller's process as it was."""

import contextlib
import csv
import os
import random
import signal
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
import transformers

import sapwood
from sapwood.rewards.deadline import stop_watching_signals
from support.runs import assert_same_run, letters, write_recipe


def process_state():
    return {
        "random": random.getstate(),
        "numpy": np.random.get_state()[1].tolist(),
        "torch": torch.get_rng_state().tolist(),
        "threads": torch.get_num_threads(),
        "grad": torch.is_grad_enabled(),
        "environment": dict(os.environ),
        "path": list(sys.path),
        "streams": (sys.stdout, sys.stderr),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "alarm": signal.alarm,
        "csv": csv.field_size_limit(),
        "bars": transformers.logging.is_progress_bar_enabled(),
        "children": {child.pid for child in psutil.Process().children()},
        "own threads": {one for one in threading.enumerate() if one.name.startswith("sapwood")},
    }


@pytest.mark.parametrize("fails", [False, True])
def test_the_process_is_left_as_it_was(models, tmp_path, fails):
    async def reward(completion):
        return 1 / (not fails) * letters(completion)

    recipe = write_recipe(tmp_path, models())
    (tmp_path / "tasks.csv").write_text("prompt,answer\n" + "".join(f"task {n},{n}\n" for n in range(8)))
    csv.field_size_limit(131072)
    stop_watching_signals()
    before = process_state()
    with pytest.raises(sapwood.RunFailed) if fails else contextlib.nullcontext():
        sapwood.train(recipe, steps=1, data=str(tmp_path / "tasks.csv"), eval={"rewards": [reward]})
    after = process_state()
    assert after.pop("own threads") <= before.pop(
        "own threads"
    )  # An earlier test's may have ended meanwhile.
    assert after == before


def test_a_random_search_around_it_draws_new_values(settings_for, tmp_path):
    draws = []
    for trial in range(2):
        sapwood.train(**settings_for(steps=1, out=tmp_path / str(trial)))
        draws.append((random.random(), np.random.rand(), torch.rand(1).item()))
    assert all(first != second for first, second in zip(*draws, strict=True))


@contextlib.contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_callers_torch_modes_change_nothing(settings_for, tmp_path):
    plain = sapwood.train(**settings_for(steps=2)).path
    modes = [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), float64_by_default]
    for number, mode in enumerate(modes):
        with mode():
            is_grad_enabled = torch.is_grad_enabled()
            run = sapwood.train(**settings_for(steps=2, out=tmp_path / str(number))).path
            assert torch.is_grad_enabled() == is_grad_enabled
        assert_same_run(run, plain)
