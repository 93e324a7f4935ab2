"""Each call computes the user's code as it is then, and unchanged code compiles nothing."""

import gc
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.accel import programs
from evojax_lab.accel.fingerprint import fingerprint
from tests.helpers import DIM, KEY, Landscape, gaussian

ES = el.SimpleES(pop_size=8, sigma=0.3)
T = {"t": 1.0}


@pytest.fixture(autouse=True)
def first_target():
    T["t"] = 1.0


def problem_of(fn):
    return el.FunctionProblem(fn, [0, 0], direction="minimize")


def assert_finds(problem, optimum, strategy=ES):
    result = el.evolve(strategy, problem, generations=40)
    np.testing.assert_allclose(result.solution.params, [optimum] * 2, atol=0.15)
    assert result.value == pytest.approx(
        np.sum((np.array(result.solution.params) - optimum) ** 2), 1e-3
    )


def reads_global(x):
    return jnp.sum((x - T["t"]) ** 2)


@pytest.mark.parametrize("array", [jnp.array, np.array])
def test_a_jitted_helper_that_is_redefined(array):
    def helper_for(target):
        return jax.jit(lambda x: jnp.sum((x - target) ** 2))

    def fn(x):
        return helper(x)

    for target in 1, -2:
        helper = helper_for(array([target, target], np.float32))
        assert_finds(problem_of(fn), target)


def test_a_global_in_any_order_of_calls():
    problem = problem_of(reads_global)
    assert el.evaluate(problem, [0, 0])[0] == 2
    T["t"] = -2.0
    assert_finds(problem, -2)
    (result,) = el.sweep(ES, problem, seeds=1, generations=1)
    T["t"] = 1.0
    assert_finds(problem_of(reads_global), 1)
    assert el.sweep(ES, problem, seeds=1, generations=1)[0].value < 2 < result.value


def test_the_function_behind_a_callback(compilations):
    def problem(target):
        def outside(x):
            return np.sum((np.asarray(x) - target) ** 2, axis=-1, dtype=np.float32)

        out = jax.ShapeDtypeStruct((), np.float32)
        return problem_of(lambda x: jax.pure_callback(outside, out, x, vmap_method="expand_dims"))

    one, other = problem(1), problem(-2)
    assert [el.evaluate(x, [0, 0], devices=1)[0] for x in (one, other)] == [2, 8]
    with compilations() as compiled:
        assert el.evaluate(one, [1, 0], devices=1)[0] == 1
    assert compiled == []


def test_callbacks_that_each_trace_makes_anew_are_told_apart_only_if_they_differ():
    class Outside(Landscape):
        def simulate(self, x):
            return self.shift + x[..., 0]

        def score(self, key, params, stats):
            jax.debug.callback(lambda x: None, params)
            value = jax.pure_callback(self.simulate, params[0], params, vmap_method="expand_dims")
            return el.Evaluation(value)

    def traced(problem):
        return el.Evaluator(problem)._bound.traced.static.fingerprint

    problem = Outside()
    problem.shift = 1
    first = traced(problem)
    assert traced(problem) == first
    problem.shift = 2
    assert traced(problem) != first


def test_code_for_whole_batches_is_traced_at_its_real_size(compilations):
    class Ramp(Landscape):
        def score_batch(self, key, params, stats):
            shift = T["t"] if len(params) == 4 else 0
            return el.Evaluation(params[:, 0] + shift)

    def values():
        return el.Evaluator(Ramp(), devices=1)(KEY, np.zeros((4, DIM))).fitness[0]

    assert values() == -1
    with compilations() as compiled:
        values()
    T["t"] = 5.0
    assert "_score" not in str(compiled) and values() == -5


def test_an_operator_that_reads_a_global(compilations):
    def jump(key, population, *, sigma, probability):
        return jnp.full_like(population, T["t"])

    def run(**options):
        problem = problem_of(lambda x: -jnp.sum(x))
        return el.evolve(el.GA(pop_size=4, mutation=jump), problem, generations=2, **options).value

    assert run() == -2
    with compilations() as compiled:
        run(seed=1)
    T["t"] = 4.0
    assert compiled == [] and run() == -8


def test_an_evaluator_traces_at_its_first_use_and_keeps_that():
    def value(score):
        return -score(KEY, np.zeros((1, 2))).fitness[0]

    problem = problem_of(reads_global)
    used, unused = el.Evaluator(problem), el.Evaluator(problem)
    assert value(used) == 2
    T["t"] = -2.0
    assert [value(used), value(unused), value(el.Evaluator(problem))] == [2, 8, 8]
    assert jax.jit(lambda x: el.Evaluator(problem)(KEY, x).fitness)(np.zeros((1, 2))) == -8


def test_a_network_that_reads_a_global(compilations):
    class Shifted(nn.Module):
        @nn.compact
        def __call__(self, x):
            return 0 * nn.Dense(1)(x) + T["t"]

    problem = el.SupervisedProblem(Shifted(), gaussian(4, 2), np.zeros(4), loss="mse")
    score = el.Evaluator(problem)
    assert score.solution(np.zeros(3))([0, 0]) == 1
    with compilations() as compiled:
        score.solution(np.ones(3))([0, 0])
    T["t"] = 3.0
    assert compiled == [] and score.solution(np.zeros(3))([0, 0]) == 3


def set_global(problem):
    T["t"] = -2.0


def set_array(problem):
    problem.numbers = problem.numbers * 2


def set_bounds(problem):
    problem.bounds = (-1, 0)


def around_a_callback(x):
    scale = 2  # Each trace makes another closure around it.
    half = jax.pure_callback(lambda x: x / scale, x, x, vmap_method="expand_dims")
    return reads_global(half)


@pytest.mark.parametrize(
    ("make", "edit"),
    [
        (lambda: problem_of(reads_global), set_global),
        (Landscape, set_array),
        (lambda: problem_of(reads_global), set_bounds),
        (lambda: problem_of(around_a_callback), set_global),
    ],
)
def test_a_callback_that_edits_the_problem_is_refused(make, edit):
    problem = make()
    with pytest.raises(ValueError, match="callback has changed the problem") as error:
        el.evolve(ES, problem, generations=30, callback=lambda _: edit(problem), devices=1)
    assert 10 <= error.value.result.generations <= 30


class Shifted(el.HostProblem):
    def __init__(self):
        super().__init__(self.simulate, [0, 0], direction="minimize")
        self.shift, self.names = 0, {0: "keys", "that": "do not sort"}

    def simulate(self, x):
        self.model = np.poly1d(x)
        return np.sum((x - T["t"] - self.shift) ** 2)


@pytest.mark.parametrize("edit", [set_global, lambda problem: vars(problem).update(shift=-3)])
def test_a_run_on_the_host_follows_a_callbacks_edit(edit):
    problem, ga = Shifted(), el.GA(pop_size=8, sigma=0.3)
    assert el.evolve(ga, problem, generations=20, callback=lambda _: None).value < 0.1
    with pytest.warns(RuntimeWarning, match="before the callback"):
        result = el.evolve(ga, problem, generations=40, callback=lambda _: edit(problem))
    assert result.value == problem.simulate(result.solution.params) < 0.1


def test_a_callback_that_edits_and_stops_gets_its_result():
    problem = problem_of(reads_global)
    with pytest.warns(RuntimeWarning, match="callback has changed"):
        result = el.evolve(ES, problem, generations=30, callback=lambda _: not set_global(problem))
    assert result.stop_reason == "callback"


def test_bounds_and_action_spaces_that_are_changed_later():
    class Push(el.Environment):
        power, max_steps = 1, 3
        action_space = property(lambda self: el.Box(-self.power, self.power, (1,)))

        def reset(self, key):
            return 1.0, 0.0

        def step(self, key, state, action):
            return 1.0, state, action[0], False

    problem = el.EnvironmentProblem(Push(), el.MLP(()))
    params = jax.tree.map(lambda x: np.full(x.shape, 9.0), jax.eval_shape(problem.init, KEY))
    problem.env.power = 5
    assert el.evaluate(problem, params, repeats=1, devices=1)[0] == pytest.approx(15)
    host = el.HostProblem(np.sum, [0, 0], direction="maximize", bounds=(-2, 2))
    host.bounds = -9, 9
    assert el.evaluate(host, [5, 5], repeats=1) == 10


def test_a_callback_may_keep_notes_on_the_problem():
    problem = problem_of(reads_global)

    def note(result):
        problem.latest = result.solution.params

    assert el.evolve(ES, problem, generations=30, callback=note).stop_reason == "generations"


def test_equal_objectives_share_a_program(compilations):
    el.evolve(ES, problem_of(reads_global), generations=1)
    with compilations() as compiled:
        twin = problem_of(lambda x: jnp.sum((x - 1.0) ** 2))
        el.evolve(ES.replace(sigma=2), twin, generations=3, seed=5)
    assert compiled == []


def test_settings_of_jax_count():
    problem = el.FunctionProblem(
        lambda x, key: jax.random.normal(key, (2,))[0], 0, direction="minimize", stochastic=True
    )
    usual = el.evaluate(problem, 0, repeats=1)
    with jax.threefry_partitionable(False):
        assert el.evaluate(problem, 0, repeats=1) != usual


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda x: x[0] - x[1], lambda x: x[1] - x[0]),
        (lambda x: x + 0.0, lambda x: x + -0.0),
        (lambda x: x * 1.0000001, lambda x: x * 1.0000002),
        (lambda x: x[:2], lambda x: x[1:]),
        (lambda x: x * np.arange(3), lambda x: x * np.arange(3)[::-1]),
        (lambda x: jax.lax.map(jnp.sin, x), lambda x: jax.lax.map(jnp.cos, x)),
        (lambda x: jax.random.bits(KEY), lambda x: jax.random.bits(jax.random.fold_in(KEY, 0))),
    ],
)
def test_fingerprints_tell_near_twins_apart(one, other):
    def of(fn):
        return fingerprint([jax.make_jaxpr(lambda x: fn(x))(np.zeros(3, np.float32))])

    assert of(one) == of(one) != of(other)


@pytest.mark.skipif(sys.platform != "linux", reason="It counts the maps in /proc.")
def test_many_objectives_take_bounded_memory(monkeypatch):
    def maps(targets):
        for target in targets:
            el.evaluate(problem_of(lambda x, t=target: jnp.sum((x - t) ** 2)), [0, 0], devices=1)
        gc.collect()
        with open("/proc/self/maps") as file:
            return len(file.readlines())

    monkeypatch.setattr(programs, "_cache", type(programs._cache)())
    monkeypatch.setattr(programs, "_MAX_KEYS", 8)
    first = maps(range(10))
    assert maps(range(10, 40)) - first < 30  # Each program that was kept would take several.
