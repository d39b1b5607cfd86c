"""A stand-in for a GPU: a device whose tensors lie on the CPU, but may not meet the CPU's own.

Inside `with SecondDevice() as device`, "cpu:1" behaves as CUDA does. An operation on tensors of both devices
raises, and each one that would make the host wait for a GPU is listed in `device.waits`.
"""

import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

import sapwood

NAME = "cpu:1"
_DEVICE = torch.device(NAME)
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal"}
_INDEXES = {"__getitem__", "__setitem__", "index_put_"}
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "__get__", "backward", "grad", "set_"}


def _place(tensor):
    """True on the device, False on the host, and None for a tensor that torch made out of sight."""
    if tensor.layout != torch.strided or tensor.is_meta:
        return None
    try:
        return getattr(tensor.untyped_storage(), "is_on_second_device", None)
    except NotImplementedError:  # A tensor within `vmap` has no storage.
        return None


def _mark(result, place):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided and _place(tensor) is None:
            try:
                tensor.untyped_storage().is_on_second_device = place
            except NotImplementedError:
                continue
    return result


def _named_device(values):
    for value in values:
        if isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cpu", "meta"))):
            return torch.device(value)
    return None


class SecondDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []  # For each, the line of Sapwood that caused it.
        self._in_backward = False
        run_backward = torch.autograd._engine_run_backward

        def watched_backward(*arguments, **options):
            """A mode is off within the call that it handles, and hand-written backward passes need it too."""
            outer, self._in_backward = self._in_backward, True
            TorchFunctionMode.__enter__(self)
            try:
                return run_backward(*arguments, **options)
            finally:
                TorchFunctionMode.__exit__(self, None, None, None)
                self._in_backward = outer

        self._patches = [
            mock.patch.object(torch.autograd, "_engine_run_backward", watched_backward),
            # Checkpointing compares devices, which it reads with the mode off and again with it on.
            mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda saved: saved.shape),
        ]

    def __enter__(self):
        for patch in self._patches:
            patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        for patch in self._patches:
            patch.stop()
        return super().__exit__(*error)

    def _is_on_device(self, tensor):
        # The gradients that autograd hands to a backward pass are on the device of the forward pass.
        place = _place(tensor)
        return self._in_backward if place is None else place

    def _wait(self):
        frames = [one for one in traceback.extract_stack() if one.filename.startswith(sapwood.__path__[0])]
        self.waits.append(f"{Path(frames[-1].filename).name}: {frames[-1].line}" if frames else "the test")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if name == "__deepcopy__":  # Its other argument holds all that has been copied so far.
            tensors = [args[0]]
        on_device = any(map(self._is_on_device, tensors))
        if name == "__get__" and on_device and function.__self__.__name__ in ("device", "is_cpu"):
            return _DEVICE if function.__self__.__name__ == "device" else False
        if name in ("to", "cpu"):
            return self._move(function, name, args, kwargs)
        if on_device:
            self._check(name, args, tensors)
        target = _named_device([kwargs.get("device")])
        if target is not None:
            was_on_device, on_device = on_device, target == _DEVICE
            if name in ("as_tensor", "tensor", "asarray") and on_device != was_on_device:
                self._wait()
                return _mark(function(*args, **kwargs).clone(), on_device)
        return _mark(function(*args, **kwargs), on_device)

    def _move(self, function, name, args, kwargs):
        source = self._is_on_device(args[0])
        device = _named_device([*args[1:], kwargs.get("device")])
        if name == "cpu" or device is not None:
            target = device == _DEVICE
        else:
            target = self._is_on_device(args[1]) if args[1:] and isinstance(args[1], Tensor) else source
        args = [torch.device("cpu") if _named_device([one]) == _DEVICE else one for one in args]
        result = function(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == _DEVICE else {}))
        if target != source and not result.is_meta:
            result = result.clone()
            if not (target and (kwargs.get("non_blocking") or True in args[2:])):
                self._wait()
        return _mark(result, target)

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert a tensor on {NAME} to numpy")
        if name in _READS or name == "new_tensor":
            self._wait()
        on_host = [one for one in tensors if not self._is_on_device(one) and one.dim() and not one.is_meta]
        if name in _INDEXES and self._is_on_device(args[0]):
            # An index may be on the host. It is then copied, and the size of a masked result must be read.
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            for part in index:
                is_tensor = isinstance(part, Tensor)
                is_copied = any(part is one for one in on_host) or isinstance(part, np.ndarray | list)
                if is_copied or (is_tensor and part.dtype == torch.bool):
                    self._wait()
            on_host = [one for one in on_host if not any(one is part for part in index)]
            if name == "__setitem__" and not any(isinstance(part, Tensor | np.ndarray) for part in index):
                return  # Assigning to a slice is a copy.
        if on_host and name not in _MAY_MIX:
            raise RuntimeError(f"`{name}` got tensors of two devices: {NAME} and cpu")
