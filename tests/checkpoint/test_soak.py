import pytest
from soak import assert_unharmed, soak


@pytest.mark.slow
def test_a_job_killed_at_random_moments_ends_with_the_unbroken_runs_weights(dataset, tmp_path):
    run, unbroken, _ = soak(dataset, tmp_path, kills=6, ranks=1, seed=0)
    assert_unharmed(run, unbroken)
