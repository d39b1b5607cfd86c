"""Measures how much of its device's memory a learner has used."""

import resource
import sys

import psutil
import torch


def peak_memory(device: torch.device) -> tuple[int, int]:
    """Returns the most memory that this process has used on the device, and the device's total, in bytes."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device), torch.cuda.get_device_properties(device).total_memory
    unit = 1 if sys.platform == "darwin" else 1024  # macOS reports bytes, and Linux kibibytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, psutil.virtual_memory().total
