import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize, minimize_scalar
from scipy.special import huber
from support import SHARED_DATA, manyheads

from manyheads.configs import UserError, load_config
from manyheads.configs.arithmetic import parameters
from manyheads.scaling import fit, plots
from manyheads.scaling.law import Cost, Law, Problem, interval

CHINCHILLA = SHARED_DATA / "scaling" / "chinchilla.csv"
TRUTH = {"E": 1.7, "A": 400, "B": 2000, "alpha": 0.34, "beta": 0.37}


def true_loss(n, d):
    return 1.7 + 400 / n**0.34 + 2000 / d**0.37


def grid(budgets=4, sizes=5):
    flops = np.repeat(np.geomspace(1e18, 1e21, budgets), sizes)
    n = np.sqrt(flops / 120) * np.tile(np.geomspace(0.25, 4, sizes), budgets)
    return n, flops / (6 * n)


def noisy(n, d, noise, seed=0):
    return true_loss(n, d) * np.exp(noise * np.random.default_rng(seed).standard_normal(len(n)))


@pytest.fixture
def fitted(tmp_path, monkeypatch):
    """Fits columns by way of a CSV file. Drawing takes most of the time, so it is left out."""
    monkeypatch.setattr(plots, "draw", lambda path, *_: path.touch())

    def fitted(n, d, loss, arm=None, overrides=(), **options):
        rows = zip(n, d, loss, arm or [""] * len(n), strict=True)
        (tmp_path / "t.csv").write_text(
            "parameters,tokens,loss,arm\n" + "".join(f"{a},{b},{c},{e}\n" for a, b, c, e in rows)
        )
        return fit(tmp_path / "t.csv", overrides, out=tmp_path / "out", **options)

    return fitted


@pytest.mark.slow
@pytest.mark.skipif(not CHINCHILLA.exists(), reason="needs ../shared/data")
def test_the_published_reanalysis_of_chinchilla_is_reproduced(tmp_path):
    result = json.loads(manyheads("fit", CHINCHILLA, "--drop-highest", 5, "--out", tmp_path, "--json").stdout)
    published = {"E": 1.8172, "A": 477.84, "B": 2143.86, "alpha": 0.3473, "beta": 0.3672}
    assert {name: result[name] for name in published} == pytest.approx(published, rel=1e-3)
    assert round(result["objective"], 8) <= 0.00101827
    assert result["runs"] == 240 and result["check"]["mean_error"] < 0.02
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


@settings(max_examples=15)
@given(st.floats(0.5, 3), st.floats(0.15, 0.8), st.floats(0.15, 0.8), st.floats(0.2, 2), st.floats(0.2, 2))
def test_exact_points_give_back_their_constants(floor, alpha, beta, by_size, by_tokens):
    n, d = grid()
    a, b = by_size * 1e8**alpha, by_tokens * 2e9**beta
    assert Problem(n, d, floor + a / n**alpha + b / d**beta).law == pytest.approx((floor, a, b, alpha, beta), rel=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_scipy_finds_no_lower_objective_from_the_truth(seed):
    n, d = grid()
    loss = noisy(n, d, 0.01, seed)

    def objective(x):
        return huber(1e-3, np.log((np.exp(x[0]) + np.exp(x[1]) / n ** x[3] + np.exp(x[2]) / d ** x[4]) / loss)).sum()

    problem = Problem(n, d, loss)
    assert problem.objective == pytest.approx(objective([*np.log(problem.law[:3]), *problem.law[3:]]))
    theirs = minimize(objective, [*np.log([1.7, 400, 2000]), 0.34, 0.37], method="BFGS", tol=1e-12)
    assert problem.objective <= theirs.fun * (1 + 1e-6)


def test_outliers_and_repeated_points_leave_the_fit_alone():
    n, d = grid(6, 7)
    loss = noisy(n, d, 0.002)
    law = Problem(n, d, loss).law
    assert Problem(*(np.tile(x, 10) for x in (n, d, loss))).law == pytest.approx(law, rel=1e-3)
    loss[[3, 17, 30]] *= 1.5
    assert Problem(n, d, loss).law.alpha == pytest.approx(0.34, rel=0.05)


def test_intervals_cover_the_truth_about_as_often_as_they_say():
    (n, d), rng, covered = grid(3, 5), np.random.default_rng(0), []
    for seed in range(40):
        draws = Problem(n, d, noisy(n, d, 0.005, seed)).bootstrap(200, rng)
        covered += [interval(x)[0] <= true <= interval(x)[1] for true, x in zip(TRUTH.values(), draws, strict=True)]
    assert 0.88 <= np.mean(covered) < 1


@given(st.floats(15, 26), st.floats(1, 20), st.floats(0.9, 1.1))
@settings(max_examples=20)
def test_the_optimum_is_the_one_that_a_search_finds(digits, factor, exponent):
    law, cost, flops = Law(**TRUTH), Cost(factor, exponent), 10**digits
    found = minimize_scalar(lambda x: true_loss(math.exp(x), flops / (factor * math.exp(x * exponent))), bounds=(5, 35))
    assert law.optimum(flops, cost)[0] == pytest.approx(math.exp(found.x), rel=1e-3)
    assert law.flops_to_reach(found.fun, cost) == pytest.approx(flops, rel=1e-3)


def test_a_budget_gets_a_size_a_loss_and_a_config(fitted, dataset):
    n, d = grid()
    result = fitted(n, d, true_loss(n, d), overrides=[f"data.path={dataset}", "slurm.nodes=2"], budget="1e22")
    found = minimize_scalar(lambda x: true_loss(math.exp(x), 1e22 / 6 / math.exp(x)), bounds=(5, 35))
    best = result["recommended"]
    assert (best["parameters"], best["loss"]) == pytest.approx((math.exp(found.x), found.fun), rel=1e-3)
    config = load_config(best["config"])
    assert parameters(config.model) == pytest.approx(best["parameters"], rel=0.1)
    assert config.train.steps * config.train.batch * config.data.seq_len == pytest.approx(best["tokens"], rel=1e-3)
    assert config.slurm.nodes == 2 and any("data will repeat" in warning for warning in result["warnings"])

    assert result["isoflop"]["size_exponent"] == pytest.approx(0.37 / 0.71, abs=0.01)
    assert result["check"]["worst_error"] < 1e-4 and len(result["check"]["measured"]) == 5


def test_a_single_power_law_follows_the_best_run_of_each_size(fitted):
    n, d = (x.flatten() for x in np.meshgrid(np.geomspace(1e6, 1e9, 4), [1e7, 1e8, 1e9, 1e30]))
    law = fitted(n, d, 20 / n**0.08 + 300 / d**0.4)["kaplan"]["parameters"]
    assert (law["coefficient"], law["exponent"]) == pytest.approx((20, 0.08))


def test_an_arm_that_needs_half_the_tokens_saves_half_the_compute(fitted, tmp_path, monkeypatch):
    monkeypatch.undo()
    n, d = grid()
    name = "<script>$\\broken{$"
    loss = np.concatenate([noisy(n, 2 * d, 0.001, 1), noisy(n, d, 0.001, 2)])
    arm = fitted(np.tile(n, 2), np.tile(d, 2), loss, [name] * 20 + ["baseline"] * 20)["arms"][name]
    low, high = arm["compute_saved_interval"]
    assert 0.35 < low < 0.5 < high < 0.65 and arm["compute_saved"] == pytest.approx(0.5, abs=0.05)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page


N, D = grid()
SIZES = np.geomspace(1e7, 1e9, 10)


@pytest.mark.parametrize(
    ("n", "d", "loss", "message"),
    [
        (N[:0], D[:0], None, "too few runs.*are 0"),
        (np.tile(N[:4], 5), np.tile(D[:4], 5), None, "too few runs.*are 4"),
        (np.full(20, 1e8), D, None, "too few model sizes"),
        (N, np.full(20, 1e9), None, "too few token counts"),
        (SIZES, 20 * SIZES, None, "degenerate.*its own number of tokens"),
        (SIZES, 1e18 / SIZES, None, "degenerate.*one FLOP budget"),
        (N, D, np.full(20, 3.0), "does not fall"),
        (N, D, 9 - true_loss(N, D), "does not fall"),
        (N, D, noisy(1e8 + 0 * N, D, 0.003), "does not fall with the size"),
    ],
)
def test_runs_that_hold_no_law_are_refused(fitted, tmp_path, n, d, loss, message):
    with pytest.raises(UserError, match=message):
        fitted(n, d, true_loss(n, d) if loss is None else loss)
    assert not (tmp_path / "out").exists()
