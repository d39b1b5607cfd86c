"""Runs the `sapwood` command with bfloat16 matrix products emulated, on a CPU that has no such instructions.

python benchmarks/emulated_bfloat16.py train quickstart precision=bfloat16

Like those instructions, it multiplies bfloat16 inputs, sums in float32 and rounds the result. torch's own
fallback is 10 to 30 times slower. It shows what a run learns in bfloat16, and nothing about its speed.
"""

import torch

from sapwood.cli.main import main


def emulated(name: str):
    def product(*matrices: torch.Tensor, **scales) -> torch.Tensor:
        dtype = matrices[-1].dtype
        if dtype == torch.bfloat16:
            matrices = tuple(matrix.float() for matrix in matrices)
        # The form with `out` is another operator, so this does not call itself.
        return getattr(torch, name)(*matrices, **scales, out=matrices[-1].new_empty(0)).to(dtype)

    return product


if __name__ == "__main__":
    library = torch.library.Library("aten", "IMPL")
    for operator in ("mm", "bmm", "addmm"):
        library.impl(operator, emulated(operator), "CPU")
    main()
