"""Whole runs whose x0 has variables, on the host and on the device."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import evojax_lab as el

KINDS, SIZES = ["relu", (8, 8), None], [0.1, 16, 0.3]
X0 = {
    "rate": el.Real(1e-6, 0.7, log=True),
    "weights": el.Real(-1, 0.1, shape=2),
    "layers": el.Integer(1, 8, start=2),
    "kind": el.Choice(KINDS, start="relu"),
    "size": el.Choice(SIZES),
    "order": el.Permutation(3),
    "plain": 0.5,
}
BOUNDS = dict.fromkeys(X0) | {"plain": 0.25}, None
BEST = {"layers": 8, "kind": None, "size": 0.3, "order": [2, 0, 1]}
STRATEGY = el.CMAES(pop_size=24)


def cost(x, kind, xp):
    """Least where `BEST` is, and at an end of the range of each float."""
    floats = -xp.log(x["rate"] / 0.7) / 8 + (0.1 - x["weights"]).sum() + x["plain"] - 0.25
    order = abs(x["order"] - xp.array(BEST["order"])).sum()
    return floats + (8 - x["layers"]) / 4 + (2 - kind) + xp.sqrt(abs(x["size"] - 0.3)) + order


def on_host(x):
    return cost(x, KINDS.index(x["kind"]), np)


def traced(x):
    return cost(x, x["kind"], jnp)


def host_problem(fn=on_host, x0=X0):
    return el.HostProblem(fn, x0, direction="minimize", bounds=BOUNDS)


def types_of(x):
    return {k: (v.dtype.kind, v.shape) if type(v) is np.ndarray else type(v) for k, v in x.items()}


def assert_is_best(x):
    floats = {"rate": float, "plain": float, "size": float, "weights": ("f", (2,))}
    assert types_of(x) == floats | {"layers": int, "kind": type(None), "order": ("i", (3,))}
    assert {name: np.array(x[name]).tolist() for name in BEST} == BEST
    assert 0.6 < x["rate"] <= 0.7 and 0.25 <= x["plain"] < 0.3
    assert all(0.05 < weight <= 0.1 for weight in x["weights"].tolist())


def test_a_host_function_and_its_winner_get_pythons_own_types(tmp_path):
    seen = []
    problem = host_problem(lambda x: seen.append(x) or on_host(x))
    result = el.evolve(STRATEGY, problem, generations=90)
    assert (seen[0]["layers"], seen[0]["kind"], seen[0]["plain"]) == (2, "relu", 0.5)
    assert {id(x["kind"]) for x in seen} == set(map(id, KINDS))
    assert {x["layers"] for x in seen} == set(range(1, 9))
    assert all(1e-6 <= x["rate"] <= 0.7 and x["plain"] >= 0.25 for x in seen)
    result.save(tmp_path / "run")
    for solution in (result.solution, el.load(tmp_path / "run")):
        assert_is_best(solution.params)
        assert on_host(solution.params) == result.value
        for given in (solution, solution.params):
            assert el.evaluate(problem, given, repeats=1).tolist() == [result.value]


def test_a_traced_function_gets_arrays_and_its_winner_pythons_types():
    seen = []
    problem = el.FunctionProblem(
        lambda x: seen.append(x) or traced(x), X0, direction="minimize", bounds=BOUNDS
    )
    result = el.evolve(STRATEGY, problem, generations=90)
    integers = {"layers", "kind", "order"}
    assert {name for name, x in seen[-1].items() if x.dtype == jnp.int32} == integers
    assert_is_best(result.solution.params)
    assert on_host(result.solution.params) == pytest.approx(result.value, abs=1e-6)
    assert el.evaluate(problem, result, repeats=1)[0] == pytest.approx(result.value, abs=1e-6)


def test_a_run_starts_from_typed_params():
    start = X0 | BEST | {"rate": 0.65, "weights": [0.1, 0.09], "plain": 0.25}
    for init in (start, pd.DataFrame([start, start | {"kind": "relu"}])):
        result = el.evolve(STRATEGY, host_problem(), generations=1, init=init)
        assert_is_best(result.solution.params)
        assert result.solution.params["rate"] == 0.65


def test_a_checkpoint_resumes_with_the_same_variables_alone(tmp_path):
    def run(generations, x0=X0, **options):
        return el.evolve(STRATEGY, host_problem(x0=x0), generations=generations, **options)

    run(2, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match=r"run: x0\['layers'\].upper was 8, and is now 9. Undo"):
        run(4, X0 | {"layers": el.Integer(1, 9, start=2)}, checkpoint_dir=tmp_path)
    resumed, whole = run(4, checkpoint_dir=tmp_path), run(4)
    np.testing.assert_array_equal(resumed.history["mean"], whole.history["mean"])


def test_a_front_of_a_bare_variable_calls_each_point_once(tmp_path):
    options, calls = [(1, 2), [3], None, "worst"], []

    def objectives(x):
        calls.append(options.index(x))
        return [(0, 2), (1, 1), (2, 0), (3, 3)][calls[-1]]

    problem = el.HostProblem(objectives, el.Choice(options), direction=("minimize",) * 2)
    result = el.evolve(el.NSGA2(pop_size=16), problem, generations=3)
    assert sorted(calls) == [0, 1, 2, 3]
    result.save(tmp_path / "front")
    for front in (result.elites, el.load_elites(tmp_path / "front")):
        front = front[np.argsort(front.value[:, 0])]
        assert front.params.tolist() == [x.params for x in front] == options[:3]
        np.testing.assert_array_equal(el.reevaluate(problem, front).value, front.value)


def test_starts_are_drawn_from_the_whole_range_beside_a_random_init():
    class Drawn(el.Problem):
        direction, stochastic = "minimize", False

        def init(self, key):
            return {"n": el.Integer(1, 3, start=1), "w": 100 + jax.random.uniform(key)}

        def score(self, key, params, stats):
            return el.Evaluation(params["n"] + params["w"])

    space = el.Evaluator(Drawn()).space
    drawn = np.asarray(jax.jit(jax.vmap(space.sample))(jax.random.split(jax.random.key(0), 300)))
    assert np.bincount(el.Integer(1, 3).decode(drawn[:, :1]))[1:].min() > 70
    assert 100 <= drawn[:, 1].min() < drawn[:, 1].max() <= 101


@pytest.mark.parametrize(
    ("x0", "bounds", "complaint"),
    [
        (el.Real(0, 1), (0, 1), "bounds are for plain floats"),
        ([el.Real(0, 1), 0.5], ([0, 0], 1), r"lower bound has 0 for x0\[0\], a variable"),
        ([el.Real(0, 1), 0.5], (2, 3), r"x0 lies outside the bounds: parameter 1, in \[1\]"),
    ],
)
def test_bounds_are_for_the_plain_floats(x0, bounds, complaint):
    with pytest.raises(ValueError, match=complaint):
        el.FunctionProblem(len, x0, direction="minimize", bounds=bounds)


def test_x64_holds_integers_and_ranges_that_float32_cannot():
    with jax.enable_x64():
        x0 = [el.Integer(0, 2**40), el.Real(1e9, 1e9 + 1)]
        problem = el.FunctionProblem(lambda x: x[0] + x[1], x0, direction="minimize")
        value = el.evaluate(problem, [2**40 - 1, 1e9 + 0.25], repeats=1)
    assert value.tolist() == [2**40 + 1e9 - 0.75]


def test_the_objectives_constraints_come_before_those_of_the_keyword():
    def scores(fn, constraints):
        problem = el.FunctionProblem(fn, [0, 0], direction="minimize", constraints=constraints)
        found = problem.score(None, np.array([1.0, 2.0]), None)
        return float(found.value), np.array(found.constraints).tolist()

    def both(x):
        return el.Evaluation(x.sum(), constraints=x[1])

    assert scores(both, lambda x: [-x[0], 3 * x]) == (3, [2, -1, 3, 6])
    assert scores(both, None) == scores(np.sum, lambda x: x[1]) == (3, [2])
    assert scores(np.sum, lambda x: []) == (3, None)
    for wrong in (lambda x: x[0] <= 1, lambda x: None, lambda x: [1.0, "a"]):
        with pytest.raises(ValueError, match="at most 0 where satisfied"):
            scores(np.sum, wrong)


def test_neat_refuses_variables():
    with pytest.raises(ValueError, match="NEAT evolves"):
        el.evolve(el.NEAT(), host_problem(), generations=1)


SMALL = {"n": el.Integer(1, 9, start=1), "kind": el.Choice([3, 1, 0], start=3)}
SMALL |= {"order": el.Permutation(3), "rate": el.Real(1e-3, 1, log=True)}


def small(x):
    return abs(x["n"] - 6) + x["kind"] + abs(x["order"][0] - 2) + (x["rate"] > 0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("GA", "DifferentialEvolution", "SimpleES", "OpenES", "PGPE", "ARS", "LowRankES"),
        *("SepCMAES", "SNES", "CRFMNES", "MAPElites", "CMAMAE", "SurrogateCMAES"),
    ],
)
def test_every_strategy_finds_a_mixed_optimum(name):
    problem = el.FunctionProblem(small, SMALL, direction="minimize", behavior=lambda x: x["n"])
    result = el.evolve(getattr(el, name)(pop_size=32), problem, generations=150, target=0)
    assert result.value == small(result.solution.params) == 0


@pytest.mark.slow
def test_sweeps_restarts_and_the_contract_check_take_variables():
    problem = el.FunctionProblem(
        small, SMALL, direction="minimize", constraints=lambda x: x["n"] - 5
    )
    el.testing.check_problem(problem)
    restarted = el.evolve(el.SNES(), problem, max_evaluations=4000, restarts=el.IPOP())
    assert restarted.history["restarts"][-1] > 0
    for result in (restarted, *el.sweep(el.SNES(pop_size=32), problem, seeds=2, generations=40)):
        assert (result.value, result.solution.params["n"]) == (1, 5)


def test_a_landscape_is_drawn_in_the_variables_own_units():
    x0 = {"$n": el.Integer(1, 3), "rate": el.Real(1e-4, 1, log=True)}
    problem = el.HostProblem(
        lambda x: x["$n"] + abs(math.log(x["rate"] * 100)), x0, direction="minimize"
    )
    result = el.evolve(el.SimpleES(), problem, generations=5)
    (axes,) = el.plot.landscape(problem, result, resolution=3, limits=((0, 9), (1e-3, 1))).axes
    assert (axes.get_yscale(), axes.get_ylabel()) == ("log", "x['rate']")
    np.testing.assert_allclose([axes.get_xlim(), axes.get_ylim()], [(0.5, 3.5), (1e-3, 1)])
    star = axes.collections[-1].get_offsets()[0]
    np.testing.assert_allclose(star, list(result.solution.params.values()), 1e-5)
    with pytest.raises(ValueError, match=r"span an axis, as parameter 0, in \['kind'\], does not"):
        el.plot.landscape(host_problem(), result)
