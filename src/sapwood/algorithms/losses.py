"""Per-token terms that several algorithms use, as pure functions on tensors.

`log_ratio` is a token's log-probability under the learner, less its log-probability when it was sampled.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sapwood.utils.transfer import to_device

if TYPE_CHECKING:
    from torch import Tensor

# With a negative advantage the usual clip has no upper bound, and one stray token would dominate.
RATIO_CAP = 3.0
_LARGEST_LOG_RATIO = 20.0
_KL_KNEE = 5.0


def ratio(log_ratio: "Tensor") -> "Tensor":
    """Returns the importance ratio, bounded so that it cannot overflow."""
    return log_ratio.clamp(max=_LARGEST_LOG_RATIO).exp()


def clipped_loss(
    log_ratio: "Tensor", advantage: "Tensor", low: float, high: float
) -> tuple["Tensor", "Tensor"]:
    """Returns PPO's clipped surrogate loss for each token, and whether the token was clipped."""
    unclipped = ratio(log_ratio)
    clipped = unclipped.clamp(max=1 + high).where(advantage >= 0, unclipped.clamp(1 - low, RATIO_CAP))
    return -clipped * advantage, clipped != unclipped


def sequence_mean(values: "Tensor", lengths: Sequence[int]) -> "Tensor":
    """Replaces each token's value with the mean over its episode. `lengths` are those of the episodes."""
    import torch

    sizes = to_device(lengths, values.device)
    episode_index = torch.repeat_interleave(sizes, output_size=len(values))
    return (values.new_zeros(len(sizes)).index_add(0, episode_index, values) / sizes)[episode_index]


def kl_estimate(logprobs: "Tensor", reference: "Tensor") -> "Tensor":
    """Returns the k3 estimate of the KL divergence, exp(d) - d - 1, where d = reference - logprobs.

    Above d = 5 it continues as a straight line, so that its gradient is bounded.
    """
    gap = reference - logprobs
    near = gap.clamp(max=_KL_KNEE)
    return near.expm1() - near + (gap - near) * math.expm1(_KL_KNEE)


def value_loss(values: "Tensor", old: "Tensor", returns: "Tensor", clip: float) -> "Tensor":
    """Returns half the squared error. With `clip`, moving further than that from `old` gains nothing."""
    error = (values - returns).square()
    if clip:
        error = error.maximum((old + (values - old).clamp(-clip, clip) - returns).square())
    return error / 2
