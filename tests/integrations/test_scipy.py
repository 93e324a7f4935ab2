import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import evojax_lab as el

pytestmark = pytest.mark.slow


def minimize(fun, x0=(0, 0), **options):
    return optimize.minimize(fun, x0, method=el.integrations.scipy_method(el.CMAES()), **options)


def bowl(x, at=2):
    return np.sum((x - at) ** 2)


def test_it_converges_and_counts_its_calls():
    calls = []
    result = minimize(lambda x: calls.append(x) or np.array([optimize.rosen(x)]))
    assert result.success and result.nfev == len(calls) < 2000
    assert result.fun == optimize.rosen(result.x) < 1e-9
    assert minimize(optimize.rosen, tol=1e-3).nfev < result.nfev


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": [(None, 1), (-1, 0.5)], "args": (3,)},
        {"bounds": optimize.Bounds(0.5, 1)},
        {"constraints": {"type": "ineq", "fun": lambda x, r: r - x @ x, "args": (1,)}},
        {"constraints": [{"type": "eq", "fun": lambda x: x[0] + 2 * x[1] - 1}]},
        {"constraints": optimize.LinearConstraint([[1, 1], [1, 0]], [-np.inf, 0], [1, 0.2])},
        {"constraints": optimize.NonlinearConstraint(lambda x: x @ x, 20, np.inf)},
    ],
)
def test_bounds_and_constraints_give_what_slsqp_gives(options):
    ours = minimize(bowl, [0.1, 0.1], **options)
    theirs = optimize.minimize(bowl, [0.1, 0.1], method="SLSQP", **options)
    assert ours.success and ours.fun == pytest.approx(theirs.fun, rel=1e-4)


def test_tol_is_not_met_by_failures_a_penalty_or_infeasible_points():
    for bad in np.nan, 1e10:
        assert (
            minimize(lambda x, y: bowl(x[1]) if abs(x[0]) < 0.1 else y, args=bad, tol=1e-8).fun
            < 1e-6
        )
    far = {"type": "ineq", "fun": lambda x: x.sum() - 10}
    assert minimize(lambda x: 0, tol=1e-6, constraints=far).success


def test_limits_and_callbacks_end_it():
    def stop(intermediate_result):
        if intermediate_result.nit == 3:
            raise StopIteration

    seen = []
    assert minimize(bowl, options={"maxfev": 10}).nfev == 10
    assert minimize(bowl, [2, 2], options={"maxiter": 4}, callback=seen.append).fun == 0
    assert np.array(seen).tolist() == [[2, 2]] * 4
    stopped = minimize(bowl, callback=stop)
    assert (stopped.nit, stopped.success) == (3, False)
    never = minimize(
        bowl, constraints={"type": "ineq", "fun": lambda x: -1}, options={"maxfev": 50}
    )
    assert (never.success, never.maxcv) == (False, 1)
    with pytest.warns(optimize.OptimizeWarning, match="maxfevs"):
        minimize(bowl, options={"maxfevs": 1, "maxiter": 1})


@pytest.mark.parametrize(
    ("x0", "optimum", "unit"),
    [([1e7, 0], [3e7, 1], [1e7, 1]), ([1e9, 0], [1e9 + 0.3, 1], 1), ([0, 0], [1e-9, 0], 1e-9)],
)
def test_parameters_of_any_size_are_found(x0, optimum, unit):
    def loss(x):
        assert jnp.asarray(1.0).dtype == np.float32  # The user's JAX is left as it is.
        return np.sum(((x - optimum) / unit) ** 2)

    result = minimize(loss, x0)
    assert result.success and result.fun < 1e-4


def test_a_search_that_ends_short_of_the_optimum_is_no_success():
    weights = np.arange(1.0, 5)
    result = optimize.minimize(
        lambda x: weights @ x**2,
        np.full(4, 0.25),
        method=el.integrations.scipy_method(el.SNES()),
        constraints={"type": "EQ", "fun": lambda x: x.sum() - 1},
        options={"maxfev": 4000},
    )
    assert result.fun > 1.01 / np.sum(1 / weights) and not result.success


def test_a_plateau_is_a_success_once_two_searches_end_on_it():
    result = minimize(lambda x: max(bowl(x), 1))
    assert result.success and result.fun == 1 and result.nfev < 2000


def test_a_gentle_slope_or_a_flat_start_is_no_success():
    assert minimize(lambda x: 1e-9 * bowl(x, at=100), tol=1e-6).fun < 1e-6
    for tol in None, 1e-6:
        result = minimize(lambda x: 1 - np.exp(-bowl(x, at=30)), tol=tol)
        assert not result.success and "value of the start" in result.message


def test_what_it_cannot_honour_is_named():
    inside = optimize.LinearConstraint([[1, 1]], ub=1, keep_feasible=True)
    with pytest.raises(ValueError, match="keep_feasible"):
        minimize(pytest.fail, constraints=inside)
    with pytest.warns(RuntimeWarning, match=r"derivatives \(jac\)"):
        minimize(lambda x: (bowl(x), 2 * x), jac=True, options={"maxiter": 1, "maxfev": np.inf})
