"""The pieces of PPO and of the fused log-probabilities, against their equations."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from manyheads.model import loss
from manyheads.model.objectives import advantages, policy_loss, value_loss


@given(st.integers(1, 40), st.floats(0, 1), st.integers(0, 99))
def test_advantages_follow_the_recurrence(length, decay, seed):
    rewards, values = torch.randn(2, length, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    expected, running, following = [], 0, 0
    for reward, value in zip(rewards.flip(0).tolist(), values.flip(0).tolist(), strict=True):
        running, following = reward + following - value + decay * running, value
        expected.insert(0, running)
    assert advantages(rewards[None], values[None], decay)[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ratio", "advantage", "surrogate", "moves"),
    [(1.1, 2, 2.2, True), (1.5, 2, 2.4, False), (0.5, 2, 1, True), (0.5, -2, -1.6, False), (1.5, -2, -3, True)],
)
def test_the_surrogate_is_clipped_only_where_the_policy_has_already_gained(ratio, advantage, surrogate, moves):
    log_ratio = torch.tensor([ratio]).log().requires_grad_()
    found = policy_loss(log_ratio, torch.tensor([advantage]), 0.2)
    found.backward()
    assert (found.item(), log_ratio.grad.item()) == pytest.approx((-surrogate, -ratio * advantage * moves))


@pytest.mark.parametrize(("value", "expected"), [(0.1, 0.9**2 / 2), (0.7, 0.8**2 / 2), (-0.5, 1.5**2 / 2)])
def test_a_value_is_not_credited_for_moving_past_its_clip(value, expected):
    assert value_loss(torch.tensor([value]), torch.zeros(1), torch.ones(1), 0.2).item() == pytest.approx(expected)


def test_chunked_log_probabilities_have_the_gradients_of_the_plain_ones(monkeypatch):
    monkeypatch.setattr(loss, "CPU_CHUNK", 200)
    torch.manual_seed(0)
    x, weight, scales = torch.randn(23, 8, requires_grad=True), torch.randn(64, 8, requires_grad=True), torch.randn(23)
    targets = torch.randint(-20, 50, (23,))
    ours = loss.log_probabilities(x, weight, targets, partial(loss.score, vocabulary=range(50)))
    plain = (x @ weight[:50].T).log_softmax(1)[range(23), targets] * (targets >= 0)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y @ scales, [x, weight])] for y in (ours, plain)))
