"""The clipped policy-gradient loss, which GRPO, its variants and PPO share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from sapwood.algorithms import custom, losses
from sapwood.algorithms.base import Algorithm, StageFacts
from sapwood.protocols import Target
from sapwood.settings import Mark
from sapwood.utils.transfer import tensor_like

if TYPE_CHECKING:
    from torch import Tensor

    from sapwood.config.recipe import Recipe
    from sapwood.models.base import Scores


@dataclass(frozen=True)
class ActionTokens:
    """The action tokens of a micro-batch, episode after episode. Each tensor has one value for each token."""

    targets: Sequence[Target]
    scores: "Scores"
    advantages: "Tensor"
    old_logprobs: "Tensor"  # Under the weights that sampled the token.
    log_ratio: "Tensor"  # The current log-probability less the old one, or 0 if the token was not sampled.
    sampled: "Tensor"  # 1 if the policy sampled the token, and 0 if a demonstration or a branch gave it.
    metric_weight: "Tensor"  # `sampled`, times `scores.weights` if the policy scored only a subset.


class PolicyGradient(Algorithm):
    """A subclass defines `plan`, and may replace `token_advantages` or `surrogate_loss`."""

    default_clip: ClassVar[tuple[float, float]] = (0.2, 0.2)  # How far the ratio may go below and above 1.

    loss: Annotated[Any, Mark.CODE] = None  # The user's function, in place of `surrogate_loss`.
    clip_low: float | None = Field(default=None, gt=0, le=1)
    clip_high: PositiveFloat | None = None
    kl: NonNegativeFloat = 0.0
    entropy: NonNegativeFloat = 0.0
    minibatches: PositiveInt = 1  # Optimizer steps in each epoch, each on a part of the step's tasks.
    target_kl: PositiveFloat | None = None

    @field_validator("loss")
    @classmethod
    def _check_loss(cls, loss: Any) -> Any:
        if loss is not None and not custom.names_function(loss):
            raise ValueError(f'give a function, as "file.py:function" (got {loss!r:.60})')
        return loss

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.target_kl and self.epochs * self.minibatches == 1:
            raise ValueError(
                "`target_kl` ends an update early, so it needs `epochs` above 1, or `minibatches`"
            )
        if self.loss is not None and (self.clip_low or self.clip_high):
            raise ValueError("`clip_low` and `clip_high` have no effect on your own `loss`; clip there")
        return self

    @property
    def needs_reference(self) -> bool:
        return self.kl > 0 or (self.loss is not None and custom.reads_reference(self.loss))

    @property
    def needs_entropy(self) -> bool:
        return self.entropy > 0

    @property
    def minibatch_count(self) -> int:
        return self.minibatches

    @property
    def kl_limit(self) -> float | None:
        return self.target_kl

    @property
    def clip_range(self) -> tuple[float, float]:
        return self.clip_low or self.default_clip[0], self.clip_high or self.default_clip[1]

    def check_recipe(self, recipe: "Recipe") -> None:
        if self.minibatches > recipe.rollout.prompts:
            raise ValueError(
                f"algorithm.minibatches: each takes whole tasks, so the most is rollout.prompts = "
                f"{recipe.rollout.prompts}"
            )

    def for_stage(self, facts: StageFacts) -> Self:
        ready = super().for_stage(facts)
        return ready if self.loss is None else ready.model_copy(update={"loss": custom.load_loss(self.loss)})

    def token_advantages(self, target: Target) -> np.ndarray:
        """Returns an advantage for each action token of the target's episode."""
        return np.full(target.episode.length, target.advantage)

    def surrogate_loss(self, tokens: ActionTokens) -> tuple["Tensor", "Tensor"]:
        """Returns the loss of each token, and the number of tokens that were clipped."""
        loss, clipped = losses.clipped_loss(tokens.log_ratio, tokens.advantages, *self.clip_range)
        return tokens.scores.weighted(loss), (clipped * tokens.metric_weight).sum()

    def given_token_loss(self, tokens: ActionTokens) -> "Tensor":
        """Returns the loss for tokens that were given and not sampled, which have no importance ratio."""
        return tokens.advantages.new_zeros(len(tokens.advantages))

    def compute_loss(
        self, targets: Sequence[Target], scores: "Scores"
    ) -> tuple["Tensor", Mapping[str, "Tensor"]]:
        tokens, weights = self._gather(targets, scores)
        is_capped = tokens.log_ratio.detach().exp() > losses.RATIO_CAP
        sums = {"capped_share": (is_capped * tokens.metric_weight).sum()}
        if self.epochs * self.minibatches > 1:
            moved = losses.kl_estimate(tokens.old_logprobs, scores.logprobs.detach())
            sums["step_kl"] = (moved * tokens.metric_weight).sum()

        if self.loss is None:
            loss, sums["clip_share"] = self.surrogate_loss(tokens)
        else:
            loss = scores.weighted(self._custom_loss(tokens))
        # Adam and Muon scale any gradient up to a full step. If the KL and entropy terms were all that a
        # step had, they would therefore act with full force, however small their weights are.
        strength = 1.0 if targets[0].step_has_signal or self._learns_without_signal(tokens) else 0.0
        if scores.reference is not None:
            kl = scores.weighted(losses.kl_estimate(scores.logprobs, scores.reference))
            loss = loss + strength * self.kl * kl
            sums["kl"] = (kl.detach() * tokens.sampled).sum()
        if scores.entropy is not None:
            loss = loss - strength * self.entropy * scores.weighted(scores.entropy)
        loss = loss.where(tokens.sampled > 0, self.given_token_loss(tokens))
        return (loss * weights).sum(), sums

    def _gather(self, targets: Sequence[Target], scores: "Scores") -> tuple[ActionTokens, "Tensor"]:
        """Returns the micro-batch's tokens, and the weight of each in the step's loss."""
        episodes = [target.episode for target in targets]
        was_sampled = [
            episode.for_each_decision([not turn.given for turn in episode.turns]) for episode in episodes
        ]
        columns = [
            np.concatenate([self.token_advantages(target) for target in targets]),
            np.repeat([target.weight for target in targets], [episode.length for episode in episodes]),
            np.concatenate([turn.logprobs for episode in episodes for turn in episode.turns]),
            np.concatenate(was_sampled),
        ]
        # Stacked, so that there is one copy to the device.
        advantages, weights, old_logprobs, sampled = tensor_like(scores.logprobs, np.stack(columns))
        if scores.old is not None:
            old_logprobs = scores.old
        log_ratio = (scores.logprobs - old_logprobs) * sampled
        metric_weight = scores.weighted(sampled)
        return ActionTokens(
            targets, scores, advantages, old_logprobs, log_ratio, sampled, metric_weight
        ), weights

    def _learns_without_signal(self, tokens: ActionTokens) -> bool:
        """Whether the user's loss has a gradient although every advantage is 0, as distillation has."""
        import torch

        if self.loss is None or not (self.kl or self.entropy):
            return False
        logprobs = tokens.scores.logprobs.detach().requires_grad_()
        loss = self._custom_loss(replace(tokens, scores=replace(tokens.scores, logprobs=logprobs)))
        return loss.requires_grad and bool(torch.autograd.grad(loss.sum(), logprobs)[0].any())

    def _custom_loss(self, tokens: ActionTokens) -> "Tensor":
        logprobs = tokens.scores.logprobs
        lengths = [target.episode.length for target in tokens.targets]
        episode_index = np.repeat(np.arange(len(lengths)), lengths)
        return custom.call_loss(
            self.loss,
            logprobs=logprobs,
            # A token that was not sampled or not scored gets a ratio of 1, so that it cannot overflow.
            old_logprobs=tokens.old_logprobs.where(tokens.metric_weight > 0, logprobs.detach()),
            advantages=tokens.advantages,
            episode_index=tensor_like(logprobs, episode_index).long(),
            reference_logprobs=tokens.scores.reference,
        )
