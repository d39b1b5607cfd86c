"""Linear layers for sampling, where a pass has few rows and its time goes on reading the weights."""

from typing import Any

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 32
_SMALLEST_FOR_ONEDNN = 1 << 16
_FEW_ROWS = range(3, 65)  # outside it, the usual product is as fast
_MOST_ROWS_FOR_MKL = 24
_IS_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")  # MKL is tuned for no other


def _has_onednn(dtype: torch.dtype) -> bool:
    x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return x86 and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, matrix, bias, "none", [], "")


class Linear(nn.Module):
    """On a CPU, float32 weights are read where they lie. A bfloat16 copy is packed for oneDNN."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.offset = dtype, None
        onednn = layer.weight.is_cpu and layer.weight.numel() >= _SMALLEST_FOR_ONEDNN and _has_onednn(dtype)
        self._swaps, self._packs = onednn and dtype == torch.float32, onednn and dtype != torch.float32
        self.set_weight(layer.weight)
        if layer.bias is not None:
            self.set_bias(layer.bias)
        self.weight = layer.weight.new_empty(0)  # models read its type and device

    def set_weight(self, weight: Tensor) -> None:
        matrix = weight.detach().to(self.dtype)
        self.matrix = (
            torch.ops.mkldnn._reorder_linear_weight(matrix, _TYPICAL_ROWS) if self._packs else matrix
        )

    def set_bias(self, bias: Tensor) -> None:
        self.offset = bias.detach().to(self.dtype)  # type: ignore[assignment]

    def product(self, rows: Tensor) -> Tensor:
        """The result may lie column by column."""
        if self._packs:
            return _onednn(rows.to(self.dtype), self.matrix, self.offset)
        if self._swaps and (count := rows.shape[0]) in _FEW_ROWS:
            # A library repacks its second operand on every call, so that had better be the small one.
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


class Lora(nn.Module):
    """Plain LoRA without peft's work on each call. Merged into bfloat16, small steps would round away."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.base, self.scale = layer.base_layer, layer.scaling["default"]
        self.down, self.up = layer.lora_A["default"], layer.lora_B["default"]

    def product(self, rows: Tensor) -> Tensor:
        rows, up = rows.to(self.base.dtype), self.up
        result = self.base.product(rows)
        if up.offset is None and not up.matrix.is_mkldnn:
            return result.addmm_(self.down.product(rows), up.matrix.T, alpha=self.scale)
        return result.add_(up.product(self.down.product(rows)), alpha=self.scale)

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return self.base.forward(x)
        return self.product(x.reshape(-1, x.shape[-1])).contiguous().view(*x.shape[:-1], -1)
