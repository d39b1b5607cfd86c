"""Linear layers tuned for sampling, where a pass has few rows and most time goes on reading the weights."""

from typing import Any

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 32
_SMALLEST_FOR_ONEDNN = 1 << 16
_FEW_ROWS = range(3, 65)  # Outside this range, the usual product is as fast.
_MOST_ROWS_FOR_MKL = 24
_IS_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")  # MKL is tuned only for Intel.


def _has_onednn(dtype: torch.dtype) -> bool:
    """Returns whether this CPU has oneDNN's kernels for the dtype."""
    x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return x86 and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `x @ matrix.T + bias` with oneDNN."""
    return torch.ops.mkldnn._linear_pointwise.default(x, matrix, bias, "none", [], "")


class Linear(nn.Module):
    """An inference-only linear layer that picks the fastest matrix product for its device and batch.

    On a CPU, float32 weights are shared with the learner, and bfloat16 weights are copied into oneDNN's
    layout. The real weight is `matrix`, and the bias is `offset`.
    """

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.offset: Tensor | None = None
        is_large = layer.weight.numel() >= _SMALLEST_FOR_ONEDNN
        use_onednn = layer.weight.is_cpu and is_large and _has_onednn(dtype)
        self._swaps_operands = use_onednn and dtype == torch.float32
        self._is_reordered = use_onednn and dtype != torch.float32
        self.set_weight(layer.weight)
        if layer.bias is not None:
            self.set_bias(layer.bias)
        self.weight = layer.weight.new_empty(0)  # Models read the dtype and device of `weight`.

    def set_weight(self, weight: Tensor) -> None:
        matrix = weight.detach().to(self.dtype)
        if self._is_reordered:
            matrix = torch.ops.mkldnn._reorder_linear_weight(matrix, _TYPICAL_ROWS)
        self.matrix = matrix

    def set_bias(self, bias: Tensor) -> None:
        self.offset = bias.detach().to(self.dtype)

    def product(self, rows: Tensor) -> Tensor:
        """Applies the layer to a matrix of rows. The result may be in column-major order."""
        if self._is_reordered:
            return _onednn(rows.to(self.dtype), self.matrix, self.offset)
        if self._swaps_operands and (count := rows.shape[0]) in _FEW_ROWS:
            # The libraries repack their second operand on every call, so the small one goes second.
            if _IS_INTEL and count <= _MOST_ROWS_FOR_MKL:
                result = torch.mm(self.matrix, rows.T.contiguous()).T
            else:
                result = _onednn(self.matrix, rows).T
            return result if self.offset is None else result.add_(self.offset)
        return nn.functional.linear(rows, self.matrix, self.offset)

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty((*x.shape[:-1], self.matrix.shape[0]))
        return self.product(x.reshape(-1, x.shape[-1])).contiguous().view(*x.shape[:-1], -1)


class Quantized(nn.Module):
    """A 4-bit layer with the interface of `Linear`. A converted copy would undo the saving."""

    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer, self.dtype, self.weight = layer, dtype, layer.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)

    product = forward


class Lora(nn.Module):
    """An inference-only LoRA layer, without peft's overhead on each call.

    The adapter is not merged into the base weight, where its small steps would round away in bfloat16.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.base = layer.base_layer
        self.scale = layer.scaling["default"]
        self.down = layer.lora_A["default"]
        self.up = layer.lora_B["default"]

    def product(self, rows: Tensor) -> Tensor:
        """Applies the base layer and the adapter to a matrix of rows."""
        rows = rows.to(self.base.dtype)
        up = self.up
        result = self.base.product(rows)
        if up.offset is None and not up.matrix.is_mkldnn:
            return result.addmm_(self.down.product(rows), up.matrix.T, alpha=self.scale)
        return result.add_(up.product(self.down.product(rows)), alpha=self.scale)

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return self.base.forward(x)
        return self.product(x.reshape(-1, x.shape[-1])).contiguous().view(*x.shape[:-1], -1)
