"""`Auto`, `minimize` and `maximize`. How well they do is measured in benchmarks/."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import evojax_lab as el
from tests.helpers import assert_same

DESIGN = {
    "model": el.Choice([{"kind": "a", "x": el.Real(0, 1)}, {"kind": "b", "n": el.Integer(1, 9)}]),
    "rate": el.Real(1e-4, 1, log=True),
}


def design_loss(design):
    model = design["model"]
    own = 1 + model["x"] if model["kind"] == "a" else abs(model["n"] - 7) / 10
    return own + (np.log10(design["rate"]) + 1) ** 2


def bowl(x):
    return float(np.sum((x - 1) ** 2))


def bumpy(x):
    return float(np.sum(np.floor(4 * np.abs(x - 1))) + 0.01 * bowl(x))


def function(x0, fn=el.functions.sphere, direction="minimize", **options):
    return el.FunctionProblem(fn, x0, direction=direction, **options)


def cartpole(network=None, **options):
    return el.GymnaxProblem("CartPole-v1", network or el.MLP((4,)), max_steps=50, **options)


def data(network, **options):
    return el.SupervisedProblem(network, np.eye(8), np.arange(8.0), loss="mse", **options)


def noisy(x, key):
    return x @ x + jax.random.normal(key)


KINDS = {
    "smooth": (lambda: function(np.ones(4)), "QuasiNewton"),
    "mixed": (lambda: el.HostProblem(design_loss, DESIGN, direction="minimize"), "TPE"),
    "constrained": (lambda: function(np.ones(4), constraints=lambda x: 1 - x[0]), "SurrogateCMAES"),
    "noisy": (lambda: function(np.ones(4), noisy, stochastic=True), "CMAES"),
    "large": (lambda: function(np.ones(400)), "CRFMNES"),
    "orders": (lambda: function(el.Permutation(9), lambda x: 1.0 * x @ jnp.arange(9)), "GA"),
    "two objectives": (lambda: function(np.ones(2), abs, ("minimize",) * 2), "NSGA2"),
    "three objectives": (lambda: function(np.ones(3), abs, ("minimize",) * 3), "NSGA3"),
    "policy": (cartpole, "CMAES"),
    "topology": (lambda: cartpole(el.NEATNetwork()), "NEAT"),
    "batches": (lambda: data(el.MLP((4,)), batch_size=4), "OpenES"),
    "large network": (lambda: data(el.MLP((256, 256))), "LowRankES"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_problem_gets_its_strategy_and_the_printed_code_is_that_run(kind):
    make, name = KINDS[kind]
    problem = make()
    text = el.explain(el.Auto(), problem, max_evaluations=160)
    assert text.startswith(f"plan       0. {name},")
    result = el.evolve(el.Auto(), problem, max_evaluations=160)
    assert result.evaluations <= 160 and np.isfinite(result.value).all()

    script = {"el": el, "problem": problem}
    exec(text.partition("as code:")[2], script)
    first_stage = np.sum(result.history["restarts"] == 0)
    assert_same(*(x.history["best"][:first_stage] for x in (result, script["result"])))


def test_a_python_function_is_searched_in_float64_and_called_under_the_users_settings():
    settings = set()

    def fn(x):
        settings.add(jax.config.jax_enable_x64)
        return bowl(x * [1, np.pi])

    result = el.minimize(fn, [0.1, 0], max_calls=60, callback=lambda _: fn(np.ones(2)) < 0)
    assert result.value < 1e-15 and result.calls <= 60 and settings == {False}
    assert result.trials[0].params.tolist() == [0.1, 0]
    problem = el.HostProblem(fn, [0.1, 0], direction="minimize")
    assert el.evaluate(problem, result, repeats=1) == result.value == fn(result.solution.params)


def test_a_larger_budget_extends_the_plan_and_repeats_no_call(tmp_path):
    calls = []
    for budget in 60, 150:
        fn = lambda x: calls.append(x.tobytes()) or bumpy(x)  # noqa: E731
        result = el.minimize(fn, [0, 0], max_calls=budget, checkpoint_dir=tmp_path)
    assert result.calls == 150 and result.value < 0.01
    assert len(calls) - len(set(calls)) <= 1  # One call tests that the function is the same.


@pytest.mark.slow
def test_an_extended_run_of_generations_equals_an_unbroken_one(tmp_path):
    for generations in 2, 25, 200:
        resumed = el.minimize(bumpy, [0, 0], generations=generations, checkpoint_dir=tmp_path)
    unbroken = el.minimize(bumpy, [0, 0], generations=200)
    assert unbroken.history["restarts"][-1] >= 2
    assert_same(*((x.history["best"], x.solution.params) for x in (resumed, unbroken)))


@pytest.mark.parametrize("x0", [[500, 1e-4], [500, 1e-12], [500, 0]])
def test_a_small_start_is_a_guess_at_a_size_and_freezes_nothing(x0):
    for bottom in [240, 5e-4], [240, 3]:
        result = el.minimize(lambda x, b=bottom: bowl(x / b), x0, max_calls=150, target=1e-10)
        assert result.stop_reason == "target"


@pytest.mark.slow
@pytest.mark.parametrize("is_returned", [False, True])
def test_constraints_rule_out_gradients_from_the_first_stage(is_returned):
    def limit(x):
        return x @ x - 1

    def fn(x):
        return el.Evaluation(x.sum(), constraints=limit(x) if is_returned else None)

    options = {} if is_returned else {"constraints": limit}
    result = el.minimize(fn, [0, 0], max_calls=100, **options)
    assert "tau" in result.history and np.isfinite(result.history["tau"][0])
    assert result.violation == 0 and result.value == pytest.approx(-(2**0.5), abs=1e-2)


@pytest.mark.slow
def test_a_tiny_run_that_is_extended_grows_its_population(tmp_path):
    for budget in 3, 2500:
        result = el.minimize(bumpy, [0, 0], max_calls=budget, checkpoint_dir=tmp_path)
    assert result.history["pop_size"].max() >= 12
    assert el.summarize([result])[0]["name"] == "Auto"


def test_a_models_own_weights_are_the_start_and_get_raw_inputs():
    problem = cartpole(el.from_nnx(nnx.Linear(4, 2, rngs=nnx.Rngs(0))))
    text = el.explain(el.Auto(), problem, max_episodes=100)
    assert "CMAES, from the start" in text and "normalize_obs" not in text
    assert "CMAES, from zeros" in el.explain(el.Auto(), cartpole(el.MLP(())), max_episodes=100)


def test_an_executors_workers_are_kept_busy():
    with concurrent.futures.ThreadPoolExecutor(20) as executor:
        problem = el.HostProblem(design_loss, DESIGN, direction="minimize", executor=executor)
        assert "pop_size=20, sigma=0.1, min_batch=20" in el.explain(
            el.Auto(), problem, max_calls=99
        )


@pytest.mark.slow
def test_an_optimizer_goes_on_from_its_file_in_any_stage(tmp_path):
    def run(optimizer, count):
        for _ in range(count):
            for trial in optimizer.ask(4):
                optimizer.tell(trial, bumpy(trial.params))
        return optimizer

    original = run(el.Optimizer(el.Auto(), [0, 0], direction="minimize"), 70)
    assert original.result.history["restarts"][-1] >= 1 and original.result.value < 0.01
    original.save(tmp_path / "search")
    loaded = el.Optimizer.load(tmp_path / "search")
    assert run(loaded, 5).trials == run(original, 5).trials


@pytest.mark.slow
def test_a_winner_that_auto_has_normalised_acts_so_on_the_users_own_problem():
    problem = cartpole()
    result = el.evolve(el.Auto(), problem, max_episodes=1000, repeats=4)
    assert (result.stop_reason, result.evaluations) == ("episodes", 992)
    assert result.stats is not None and not problem.normalize_obs
    assert_same(el.evaluate(problem, result), el.evaluate(cartpole(normalize_obs=True), result))


def test_auto_sets_only_what_the_user_left_unset():
    def prepared(problem, max_episodes=10**6):
        problem = el.Auto().prepare(problem, max_episodes)
        return problem.episodes, problem.normalize_obs

    edited = cartpole()
    edited.episodes = 3
    assert prepared(cartpole()) == (16, True)
    assert prepared(cartpole(), max_episodes=500) == (1, True)
    assert prepared(cartpole(episodes=1, normalize_obs=False)) == (1, False)
    assert prepared(edited) == (3, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a budget"),
        ({"max_call": 9}, "max_calls"),
        ({"direction": "maximize"}, "takes no direction"),
        ({"jit": True, "timeout": 3}, "timeout needs jit=False"),
        ({"strategy": el.Auto, "max_calls": 9}, "Auto()"),
    ],
)
def test_mistakes_are_named_before_any_call(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        el.maximize(pytest.fail, [0, 0], **options)


def test_what_auto_cannot_search_is_refused_with_the_fix():
    el.Encoding("a list of moves", like={"auto_moves": 0}, fix="Use Tabu.")
    with pytest.raises(ValueError, match=r"no strategy for a list of moves\. Use Tabu"):
        el.minimize(pytest.fail, {"auto_moves": np.zeros(3)}, max_calls=9)
