"""Lets `sapwood.train` work whatever its caller has set, and leaves the caller's process as it was."""

import contextlib
import csv
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from sapwood.rewards.deadline import stop_watching_signals


@contextlib.contextmanager
def caller_state_kept() -> Iterator[None]:
    """Undoes, after the block, what a run does to the process-wide state of Python and its libraries."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(csv.field_size_limit, csv.field_size_limit())
        stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(stop_watching_signals)
        stack.enter_context(_progress_bars_kept())
        stack.enter_context(_torch_state_kept())
        yield


def _restore_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        if not name.startswith("RAY_AUTH_"):  # Ray has read these, and any later use of it must agree.
            del os.environ[name]
    os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})


@contextlib.contextmanager
def _progress_bars_kept() -> Iterator[None]:
    logging = sys.modules.get("transformers.utils.logging")
    were_on = (
        logging.is_progress_bar_enabled() if logging else "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    )
    try:
        yield
    finally:
        logging = sys.modules.get("transformers.utils.logging")
        if logging and were_on and not logging.is_progress_bar_enabled():
            logging.enable_progress_bar()


@contextlib.contextmanager
def _torch_state_kept() -> Iterator[None]:
    """torch is not imported here, since bad input is refused before the seconds that this takes."""
    with ExitStack() as stack:
        stack.callback(_stop_keeping_memory)
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for device in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            if (default_device := torch.get_default_device()).type != "cpu":
                stack.callback(torch.set_default_device, default_device)
                torch.set_default_device(None)
        else:
            stack.callback(_unseed_torch)
        yield


def _unseed_torch() -> None:
    """Leaves torch as a first import does, with a seed from the system."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.backends.cuda.enable_cudnn_sdp(True)


def _stop_keeping_memory() -> None:
    if hardware := sys.modules.get("sapwood.utils.hardware"):
        hardware.stop_keeping_freed_memory()
