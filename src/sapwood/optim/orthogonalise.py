"""Newton-Schulz iteration on a stack of matrices of one shape."""

import torch
from torch import Tensor

_A, _B, _C = 3.4445, -4.7750, 2.0315


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Pushes every singular value towards 1. A zero matrix stays zero."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).float()
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-20)).to(dtype)
    # The Gram form squares the condition number, which bfloat16 cannot afford.
    if dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1]:
        x = _gram_rounds(_gram_rounds(x, 2), 3)
    else:
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x.mT if tall else x


def _gram_rounds(x: Tensor, rounds: int) -> Tensor:
    """The same rounds on the small square XXᵀ, with one product by the wide X at the end."""
    gram, product = x @ x.mT, None
    for left in reversed(range(rounds)):
        factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        factor.diagonal(dim1=1, dim2=2).add_(_A)
        product = factor if product is None else product @ factor
        if left:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ x
