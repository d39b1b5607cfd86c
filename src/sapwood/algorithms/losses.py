"""Losses for each decision, as pure functions. `log_ratio` is the learner's against the sampler's."""

import math

import torch
from torch import Tensor

# With a negative advantage the usual clip has no upper bound, and one stray token would dominate.
RATIO_CAP = 3.0
_LARGEST_LOG_RATIO = 20.0
_KL_KNEE = 5.0


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_LARGEST_LOG_RATIO).exp()


def clipped_loss(log_ratio: Tensor, advantage: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """PPO's surrogate, and where it was clipped."""
    ratio = _ratio(log_ratio)
    bounded = torch.where(advantage >= 0, ratio.clamp(max=1 + high), ratio.clamp(1 - low, RATIO_CAP))
    return -bounded * advantage, bounded != ratio


def weighted_loss(log_ratio: Tensor, advantage: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """CISPO: the clipped ratio is a fixed weight, so a clipped token still has a gradient."""
    ratio = _ratio(log_ratio.detach())
    weight = ratio.clamp(1 - low, 1 + high)
    # The last factor is 1, with the gradient of the log-probability.
    return -weight * advantage * (1 + log_ratio - log_ratio.detach()), weight != ratio


def sequence_mean(values: Tensor, lengths: Tensor) -> Tensor:
    """Gives each decision the mean over its own episode."""
    owner = torch.repeat_interleave(lengths, output_size=len(values))
    return (values.new_zeros(len(lengths)).index_add(0, owner, values) / lengths)[owner]


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """exp(d) - d - 1, which goes on as a straight line past the knee so that its gradient is bounded."""
    gap = reference - logprobs
    near = gap.clamp(max=_KL_KNEE)
    return near.expm1() - near + (gap - near) * math.expm1(_KL_KNEE)


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error. With `clip`, moving further than that from the old value gains nothing."""
    error = (values - returns).square()
    if clip:
        error = torch.maximum(error, (old + (values - old).clamp(-clip, clip) - returns).square())
    return error / 2
