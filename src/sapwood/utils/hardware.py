"""Chooses the device and the precision, and tunes how the process holds on to CPU memory."""

import ctypes
import platform
from typing import Literal

import psutil
import torch

from sapwood.errors import BadInput

Precision = Literal["auto", "float32", "bfloat16"]

# Below this width a CPU spends more on converting than it gains from bfloat16 products.
_NARROWEST_FOR_BFLOAT16 = 512
# These two constants are from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def choose_device(name: str) -> torch.device:
    """Returns the named device, or the best available for "auto". Raises BadInput if it cannot be used."""
    if name == "auto":
        if torch.cuda.is_available():
            name = "cuda"
        elif torch.backends.mps.is_available():
            name = "mps"
        else:
            name = "cpu"
    try:
        torch.empty(1, device=name)
    except (RuntimeError, AssertionError) as error:
        raise BadInput(f"device: `{name}` cannot be used here: {str(error).splitlines()[0]}") from None
    return torch.device(name)


def fast_dtype(device: torch.device, width: int) -> torch.dtype:
    """Returns bfloat16 if the device multiplies matrices of this width faster in it, or else float32.

    The choice follows from the hardware's features and never from a timing, so that a run repeats exactly.
    """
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
    """Returns the dtype that the recipe's `precision` names, or the fastest one for "auto"."""
    return fast_dtype(device, width) if precision == "auto" else getattr(torch, precision)


def free_memory(device: torch.device) -> int:
    """Returns the bytes that are free on the GPU or, for any other device, on the machine."""
    if device.type == "cuda":
        unused_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_by_torch
    return psutil.virtual_memory().available


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has a class for this. The CPU's and Apple's allocators raise a plain RuntimeError."""
    is_plain = isinstance(error, RuntimeError) and any(
        text in str(error) for text in ("can't allocate memory", "out of memory")
    )
    return is_plain or isinstance(error, torch.OutOfMemoryError | MemoryError)


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory, so that a step need not page in its gradients and activations anew."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


def stop_keeping_freed_memory() -> None:
    """Undoes `keep_freed_memory`. The threshold is the highest that glibc would choose by itself."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 26)
        ctypes.CDLL(None).malloc_trim(0)


def return_free_memory() -> None:
    """Makes glibc return the memory that small tensors have freed, which it cannot reuse for large ones."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def compute_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Returns an autocast context for bfloat16, or one that does nothing for any other dtype."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
