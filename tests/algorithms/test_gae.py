import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sapwood.algorithms.gae import gae
from sapwood.algorithms.losses import value_loss

NUMBERS = st.floats(-5, 5)


def test_by_hand():
    # The surprises are 1 + 0.9 * 0.4 - 0.5 = 0.86, 0.9 * 0.2 - 0.4 = -0.22 and 2 + 0.9 * final - 0.2.
    rewards, values = np.array([1.0, 0, 2]), np.array([0.5, 0.4, 0.2])
    assert gae(rewards, values, 0.0, 0.9, 0.5) == pytest.approx([0.86 + 0.45 * 0.59, -0.22 + 0.45 * 1.8, 1.8])
    assert gae(rewards, values, 1.0, 0.9, 0.5) == pytest.approx([0.86 + 0.45 * 0.995, 0.995, 2.7])


@given(
    st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1, max_size=8), NUMBERS, st.floats(0, 1), st.floats(0, 1)
)
def test_it_is_the_weighted_mean_of_n_step_returns(steps, final, gamma, lam):
    rewards, values = np.array(steps).T
    following = [*values, final]

    def n_step(start, count):
        paid = sum(gamma**k * rewards[start + k] for k in range(count))
        return paid + gamma**count * following[start + count]

    for start, advantage in enumerate(gae(rewards, values, final, gamma, lam)):
        left = len(rewards) - start
        mixed = sum((1 - lam) * lam ** (n - 1) * n_step(start, n) for n in range(1, left))
        assert advantage == pytest.approx(
            mixed + lam ** (left - 1) * n_step(start, left) - values[start], abs=1e-9
        )


@pytest.mark.parametrize(
    ("value", "clip", "loss", "gradient"),
    [(0.1, 0.2, 0.405, -0.9), (0.5, 0.2, 0.32, 0), (-0.5, 0.2, 1.125, -1.5), (0.5, 0, 0.125, -0.5)],
)
def test_the_value_loss_from_0_towards_1(value, clip, loss, gradient):
    value = torch.tensor(value, requires_grad=True)
    (result := value_loss(value, torch.tensor(0.0), torch.tensor(1.0), clip)).backward()
    assert (result.item(), value.grad.item()) == pytest.approx((loss, gradient))
