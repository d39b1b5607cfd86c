"""Chooses the device and the precision."""

import ctypes
import platform
from typing import Literal

import torch

from sapwood.errors import BadInput

Precision = Literal["auto", "float32", "bfloat16"]

# Below this width a CPU spends more on converting than it gains from bfloat16 products.
_NARROWEST_FOR_BFLOAT16 = 512
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.empty(1, device=name)
    except (RuntimeError, AssertionError) as error:
        raise BadInput(f"device: `{name}` cannot be used here: {str(error).splitlines()[0]}") from None
    return torch.device(name)


def fast_dtype(device: torch.device, width: int) -> torch.dtype:
    """Decided from the hardware's features, never from a timing, so that a run repeats exactly."""
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = (
            device.type == "cpu"
            and width >= _NARROWEST_FOR_BFLOAT16
            and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        )
    return torch.bfloat16 if fast else torch.float32


def choose_dtype(precision: Precision, device: torch.device, width: int) -> torch.dtype:
    return fast_dtype(device, width) if precision == "auto" else getattr(torch, precision)


def keep_freed_memory() -> None:
    """Or glibc gives gradients and activations back after each step, and the next faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


def return_free_memory() -> None:
    """glibc keeps what small tensors have freed, and cannot use it for large ones."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def compute_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
