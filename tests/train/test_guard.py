import math
import random

from hypothesis import given
from hypothesis import strategies as st

from manyheads.train.guard import Guard


def longest_bad_stretch(losses):
    guard, longest = Guard(), 0
    for loss in losses:
        guard.observe(loss, skipped=False)
        longest = max(longest, guard.bad_steps)
    return longest


def learning(steps):
    return [3 + 7 * math.exp(-step / 40) for step in range(steps)]


@given(st.integers(0, 99), st.floats(0, 1.5))
def test_noise_is_not_divergence(seed, noise):
    rng = random.Random(seed)
    assert longest_bad_stretch(loss + rng.gauss(0, noise) for loss in learning(1500)) < 15


def test_sources_that_take_turns_are_not_divergence():
    assert longest_bad_stretch(loss - 2.5 * (step % 7 < 5) for step, loss in enumerate(learning(2000))) < 5


def test_a_spike_that_heals_is_forgotten():
    assert longest_bad_stretch([*learning(400), *[9] * 20, *[3.1] * 200]) == 20


def test_a_jump_a_slow_climb_and_nan_are_all_noticed():
    for tail in [7] * 300, [3 + step / 100 for step in range(1000)], [math.nan] * 300:
        assert longest_bad_stretch([*learning(400), *tail]) >= 300


def test_a_steady_climb_is_dated_to_where_it_passes_the_margin():
    for steps in 50, 200, 1000:
        climb = [3 + 6 * step / steps for step in range(steps)]
        assert longest_bad_stretch([*learning(1000), *climb]) >= 0.8 * steps


def test_a_blow_up_in_the_first_steps_is_noticed():
    assert longest_bad_stretch([9, 8.9, *[30 + step % 9 for step in range(60)]]) == 60
