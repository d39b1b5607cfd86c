"""Muon's Newton-Schulz iteration, which makes each matrix of a stack approximately orthogonal."""

import torch
from torch import Tensor

# One round maps X to _A * X + (_B * G + _C * G @ G) @ X, where G is the Gram matrix X @ X.T.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_STRIP = 192  # The rows in one strip. Narrower strips lose more speed than they save work.


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Pushes every singular value of each matrix towards 1, in five rounds. A zero matrix stays zero."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).float()
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-20)).to(dtype)
    # The Gram form squares the condition number, which bfloat16 cannot afford.
    if dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1]:
        x = _gram_rounds(_gram_rounds(x, 2), 3)
    else:
        for _ in range(5):
            x = torch.baddbmm(x, _polynomial(_symmetric(x, x.mT)), x, beta=_A)
    return x.mT if tall else x


def _in_strips(matrices: Tensor) -> bool:
    """Returns whether a symmetric product of this size is faster when only half of it is computed."""
    return matrices.is_cpu and matrices.dtype == torch.float32 and matrices.shape[1] >= 1.5 * _STRIP


def _symmetric(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right` for a product that is known to be symmetric.

    The product of any two polynomials in XXᵀ is symmetric. Where it pays, only the lower half is computed, in
    strips of rows, and then mirrored.
    """
    if not _in_strips(left):
        return left @ right
    count, size = left.shape[:2]
    result = left.new_empty(count, size, size)
    for start in range(0, size, _STRIP):
        end = start + _STRIP
        strip = left[:, start:end] @ right[:, :, :end]
        result[:, start:end, :end] = strip
        result[:, :start, start:end] = strip[:, :, :start].mT
    return result


def _polynomial(gram: Tensor) -> Tensor:
    """Returns `_B * gram + _C * gram @ gram`."""
    if _in_strips(gram):
        return _symmetric(gram, gram).mul_(_C).add_(gram, alpha=_B)
    return torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)


def _gram_rounds(x: Tensor, rounds: int) -> Tensor:
    """Runs Newton-Schulz rounds on the small square XXᵀ, and multiplies by the wide X only at the end."""
    gram = _symmetric(x, x.mT)
    product = None
    for rounds_left in reversed(range(rounds)):
        factor = _polynomial(gram)
        factor.diagonal(dim1=1, dim2=2).add_(_A)
        product = factor if product is None else _symmetric(product, factor)
        if rounds_left:
            gram = _symmetric(_symmetric(factor, gram), factor)
    assert product is not None
    return product @ x
