"""GSPO: GRPO with one ratio for a whole episode, the geometric mean of its tokens' ratios."""

from typing import TYPE_CHECKING

import numpy as np

from sapwood.algorithms import losses
from sapwood.algorithms.grpo import Grpo
from sapwood.algorithms.policy_gradient import ActionTokens
from sapwood.utils.transfer import tensor_like

if TYPE_CHECKING:
    from torch import Tensor


class Gspo(Grpo):
    default_clip = (3e-4, 4e-4)  # The published range. A mean over many tokens stays very close to 1.

    @property
    def needs_start(self) -> bool:
        return self.loss is None

    def surrogate_loss(self, tokens: ActionTokens) -> tuple["Tensor", "Tensor"]:
        """Clips the ratio to the weights with which the update began, and weighs by theirs to the sampler's.

        The range is narrower than a sampler's rounding errors, so those must stay out of the clipped ratio.
        """
        scores = tokens.scores
        start = tokens.old_logprobs if scores.start is None else scores.start
        log_ratio = _episode_mean(tokens, scores.logprobs - start)
        loss, clipped = losses.clipped_loss(log_ratio, tokens.advantages, *self.clip_range)
        weight = losses.ratio(_episode_mean(tokens, start - tokens.old_logprobs)).clamp(max=losses.RATIO_CAP)
        return loss * weight, (clipped * tokens.sampled).sum()


def _episode_mean(tokens: ActionTokens, values: "Tensor") -> "Tensor":
    """Returns at each token the mean over its episode's sampled tokens. Given tokens have no ratio."""
    episodes = [target.episode for target in tokens.targets]
    lengths = [episode.length for episode in episodes]
    mean = losses.sequence_mean(values * tokens.metric_weight, lengths)
    correction = np.repeat([episode.length / max(episode.sampled, 1) for episode in episodes], lengths)
    return mean * tensor_like(mean, correction)
