"""JAX's strict settings check a user's code, and leave ours alone."""

import contextlib
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import evojax_lab as el
from evojax_lab.core import promotion
from evojax_lab.core.code import is_library_code
from evojax_lab.core.errors import warn
from evojax_lab.core.node import Node
from tests import tiny_models
from tests.helpers import KEY, assert_same, gaussian

STRICT = ("raise", "strict", "error")
STANDARD = ("allow", "standard", "allow")
BOUNDS = (-3.0, 3.0)
X = gaussian(6, 3)
CLASSES = np.array([0, 1, 2, 0, 1, 2])


@contextlib.contextmanager
def strict():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.legacy_prng_key("error"),
    ):
        yield


def settings():
    return (
        jax.config.jax_numpy_rank_promotion,
        jax.config.jax_numpy_dtype_promotion,
        jax.config.jax_legacy_prng_key,
    )


def promote_rank():
    return jnp.sum(jnp.ones((2, 3)) + jnp.ones(3))


def promote_dtype():
    return jnp.ones((), jnp.float32) + jnp.ones((), jnp.int32)


def bowl(x):
    return x @ x


def function_problem(fn=bowl, **options):
    return el.FunctionProblem(fn, [1.0, 1.0], direction="minimize", **options)


def host_problem(fn=bowl, **options):
    return el.HostProblem(fn, [1.0, 1.0], direction="minimize", **options)


class Walk(el.Environment):
    action_space = el.Box(-1, 1, (2,))
    max_steps = 3

    def __init__(self, in_reset=float, in_step=float):
        self.in_reset = in_reset
        self.in_step = in_step

    def reset(self, key):
        x = jax.random.normal(key, (2,)) + self.in_reset()
        return x, x

    def step(self, key, x, action):
        x = x + action + self.in_step()
        return x, x, -bowl(x), False


def trace_score(problem):
    def score(key):
        params = jax.vmap(problem.init)(jax.random.split(key, 2))
        return problem.score_batch(key, params, problem.init_stats())

    return jax.eval_shape(score, KEY)


def trace_generation(strategy):
    has_front = isinstance(strategy, el.NSGA2 | el.NSGA3)

    def generation(key):
        state = strategy.init(key, space)
        population, state = strategy.ask(state)
        behavior = population[:, :2]
        fitness = behavior if has_front else population[:, 0]
        state = strategy.tell(state, population, el.Scores(fitness, behavior))
        return strategy.recommend(state), strategy.metrics(state), strategy.converged(state)

    space = el.Space(np.zeros(3), behavior_size=2, num_objectives=2 if has_front else 1)
    if isinstance(strategy, el.TPE):
        space = el.Space(np.zeros(3), lower=-1, upper=1)
    if isinstance(strategy, el.NEAT):
        problem = el.SupervisedProblem(el.NEATNetwork(max_hidden=2), X, X[:, 0], loss="mse")
        space = el.Evaluator(problem).space
    return jax.eval_shape(generation, KEY)


def test_the_contexts_nest_and_restore_the_settings_after_an_error():
    with strict():
        with pytest.raises(KeyError), promotion.standard(), promotion.standard():
            assert settings() == STANDARD
            with promotion.users():
                assert settings() == STRICT
                raise KeyError
        assert settings() == STRICT
    with promotion.users():
        assert settings() == STANDARD


def test_a_user_may_relax_a_setting_inside_their_own_code():
    def inner(x):
        return promote_rank()

    def outer(x):
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.legacy_prng_key("allow"),
        ):
            return function_problem(inner).score(KEY, x, None).value

    with strict():
        trace_score(function_problem(outer))


def test_global_settings_are_overridden_and_kept():
    jax.config.update("jax_numpy_rank_promotion", "warn")
    try:
        jax.eval_shape(el.functions.ellipsoid, X)
        with pytest.warns(UserWarning, match="rank promotion"):
            trace_score(function_problem(lambda x: promote_rank()))
        assert settings()[0] == "warn"
    finally:
        jax.config.update("jax_numpy_rank_promotion", "allow")


def test_a_relaxed_function_passes_for_the_function_itself():
    tournament = el.operators.tournament
    assert list(inspect.signature(tournament).parameters) == ["key", "fitness", "size"]
    assert tournament.__kwdefaults__ == {"size": 3}
    assert pickle.loads(pickle.dumps(tournament)) is tournament
    assert is_library_code([tournament, el.Problem.score_batch])
    assert promotion.original(tournament).__code__.co_name == "tournament"


def test_a_warning_still_points_at_the_users_line():
    with strict(), pytest.warns(RuntimeWarning) as caught:
        promotion.relaxed(warn)("Take care.")
    assert caught[0].filename == __file__


def public_subclasses(base):
    public = [getattr(el, name) for name in el.__all__]
    return [x for x in public if isinstance(x, type) and issubclass(x, base) and x is not base]


def test_every_public_method_of_a_strategy_or_a_problem_is_relaxed():
    computing_nothing = vars(Node)
    for kind in public_subclasses(el.Strategy) + public_subclasses(el.Problem):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_") and name not in computing_nothing:
                assert promotion.original(method) is not method, f"{kind.__name__}.{name}"


STRATEGIES = [x for x in public_subclasses(el.Strategy) if x is not el.StrategyWrapper]


@pytest.mark.parametrize("kind", STRATEGIES)
def test_a_strategy_works_in_the_users_own_loop(kind):
    with strict():
        strategy = kind(el.GA()) if kind is el.NoveltySearch else kind()
        trace_generation(strategy)


PROBLEMS = {
    "function": lambda: function_problem(el.functions.transform(el.functions.griewank, shift=1)),
    "named_loss": lambda: el.SupervisedProblem(el.MLP(), X, CLASSES, loss="cross_entropy"),
    "optax_loss": lambda: el.SupervisedProblem(el.MLP(), X, CLASSES, loss=optax.squared_error),
    "environment": lambda: el.EnvironmentProblem(Walk(), el.GRU(), normalize_obs=True),
    "gymnax": lambda: el.GymnaxProblem("CartPole-v1", el.MLP()),
    "maze": lambda: el.GymnaxProblem(el.maze(), el.MLP()),
}


@pytest.mark.parametrize("build", PROBLEMS.values(), ids=PROBLEMS)
def test_a_problem_is_built_and_scored(build):
    with strict():
        trace_score(build())


NETWORKS = {
    "mlp": (el.MLP(out_features=2), CLASSES),
    "cnn": (el.CNN(out_features=2), np.zeros((8, 8, 1), np.uint8)),
    "polynomial": (el.Polynomial(), X[0, 0]),
    "transformer": (el.CausalTransformer(vocab_size=3, out_features=3), CLASSES),
}


@pytest.mark.parametrize(("network", "x"), NETWORKS.values(), ids=NETWORKS)
def test_a_network_is_called_directly(network, x):
    with strict():
        jax.eval_shape(network.init, KEY, x)


def test_operators_and_test_functions_are_called_directly():
    operators = el.operators
    orders = np.tile(np.arange(3), (6, 1))

    def use_all(key, x, orders):
        operators.one_point(key, x, x)
        operators.gaussian(key, x, sigma=x[0])
        operators.polynomial(key, x, sigma=x[0])
        operators.order_crossover(key, orders, orders)
        operators.inversion(key, orders)
        operators.swap(key, orders)
        operators.creep(key, orders, lower=0, upper=orders[0], sigma=1.0)
        operators.random_reset(key, orders, num_options=orders[0])
        operators.novelty(x, num_neighbors=2)
        el.functions.ellipsoid(x)
        el.functions.transform(el.functions.griewank, shift=X[0])(x)

    with strict():
        jax.eval_shape(use_all, KEY, X, orders)


def own_problem(method, violate):
    def score(self, key, params, stats):
        return el.Evaluation(jnp.sum(params, axis=-1) + violate())

    members = {"direction": "minimize", "stochastic": False, "init": lambda self, key: jnp.ones(2)}
    return type("Own", (el.Problem,), members | {method: score})()


def own_strategy(method, violate):
    def override(self, *args):
        inherited = getattr(el.SimpleES, method)(self, *args)
        violate()
        return inherited

    return type("Own", (el.SimpleES,), {method: override})()


def trace_evaluator(problem):
    return jax.eval_shape(el.Evaluator(problem), KEY, X[:, :2])


USERS_CODE = {
    "objective": lambda f: trace_evaluator(function_problem(lambda x: f())),
    "transformed": lambda f: trace_score(function_problem(el.functions.transform(lambda x: f()))),
    "constraints": lambda f: trace_score(function_problem(constraints=lambda x: f())),
    "behavior": lambda f: trace_score(function_problem(behavior=lambda x: f())),
    "host": lambda f: host_problem(lambda x: f()).score_batch(KEY, X[:1, :2], None),
    "score": lambda f: trace_evaluator(own_problem("score", f)),
    "score_batch": lambda f: trace_evaluator(own_problem("score_batch", f)),
    "loss": lambda f: trace_score(el.SupervisedProblem(el.MLP(), X, X, loss=lambda y, t: f())),
    "reset": lambda f: trace_score(el.EnvironmentProblem(Walk(in_reset=f), el.MLP())),
    "step": lambda f: trace_score(el.EnvironmentProblem(Walk(in_step=f), el.MLP())),
    "init": lambda f: trace_generation(own_strategy("init", f)),
    "ask": lambda f: trace_generation(own_strategy("ask", f)),
    "tell": lambda f: trace_generation(own_strategy("tell", f)),
}


@pytest.mark.parametrize("use", USERS_CODE.values(), ids=USERS_CODE)
@pytest.mark.parametrize(
    ("violate", "words"),
    [(promote_rank, "rank_promotion='raise'"), (promote_dtype, "dtype_promotion=strict")],
)
def test_the_users_own_code_is_still_checked(use, violate, words):
    with strict():
        with pytest.raises((ValueError, el.EvolutionError), match=words):
            use(violate)
        assert settings() == STRICT


def test_a_run_gives_the_same_result_and_calls_back_under_the_users_settings():
    seen = set()

    def run(callback):
        problem = function_problem(bounds=BOUNDS)
        return el.evolve(el.CMAES(), problem, generations=2, callback=callback)

    with strict():
        result = run(lambda result: seen.add(settings()))
    assert seen == {STRICT}
    assert_same(result.solution.params, run(None).solution.params)


class Weighted(el.Strategy):
    def init(self, key, space):
        return space.x0

    def ask(self, mean):
        return mean[None] + jnp.eye(2, dtype=mean.dtype), mean

    def tell(self, mean, population, scores):
        return jax.nn.softmax(scores.fitness) @ population

    def recommend(self, mean):
        return mean


def test_the_float64_scores_of_a_host_problem_do_not_fail_a_users_strategy():
    with strict():
        assert el.evolve(Weighted(), host_problem(), generations=2).generations == 2


def asked_and_told(folder):
    x0 = {"rate": el.Real(1e-3, 1, log=True), "size": el.Integer(1, 8), "kind": el.Choice([1, 2])}
    optimizer = el.Optimizer(el.CMAES(), x0, direction="minimize")
    for trial in optimizer.ask():
        optimizer.tell(trial, trial.params["rate"])
    optimizer.save(folder / "optimizer")
    return [trial.params["rate"] for trial in el.Optimizer.load(folder / "optimizer").ask()]


def in_own_jit(folder):
    evaluator = el.Evaluator(PROBLEMS["named_loss"]())
    strategy = el.LowRankES(pop_size=8)

    @jax.jit
    def generation(state):
        population, state = strategy.ask(state)
        scores = evaluator(KEY, population, asked=(strategy, state))
        return strategy.recommend(strategy.tell(state, population, scores))

    return generation(strategy.init(KEY, evaluator.space))


def classified(folder):
    problem = PROBLEMS["named_loss"]()
    el.explain(el.OpenES(), problem)
    el.sweep(el.OpenES(), problem, seeds=2, generations=2)[1].save(folder / "winner")
    solution = el.load(folder / "winner")
    solution.to_onnx(folder / "winner.onnx")
    return solution.probabilities(X[0]), el.accuracy(problem, solution, X, CLASSES)


def played(folder):
    problem = el.GymnaxProblem("CartPole-v1", el.GRU(), max_steps=5, sample_actions=True)
    solution = el.evolve(el.GA(pop_size=8), problem, generations=2).solution
    el.plot.episode(problem, solution, folder / "episode.gif")
    action = solution.step(solution.initial_carry(KEY), np.zeros(4))[1]
    return action, el.evaluate(problem, solution)


def archived(folder):
    problem = function_problem(behavior=lambda x: x, bounds=BOUNDS)
    result = el.evolve(el.MAPElites(pop_size=8), problem, generations=2)
    el.plot.archive(result, folder / "archive.png")
    return el.reevaluate(problem, result.elites).value, result.elites[0].params


def on_the_host(folder):
    return el.evolve(el.SurrogateCMAES(), host_problem(), generations=3).value


def in_gymnasium(folder):
    problem = el.GymnasiumProblem("Pendulum-v1", el.MLP(), max_steps=5, normalize_obs=True)
    return el.evolve(el.GA(pop_size=4), problem, generations=1, repeats=1).value


def in_brax(folder):
    problem = el.BraxProblem("inverted_pendulum", el.MLP(), max_steps=2)
    return trace_score(problem).value.shape


def on_text(folder):
    model = el.LanguageModel.load(tiny_models.write(folder))
    prompts = [tiny_models.PROMPT]
    problem = el.TextProblem(model, prompts, lambda prompt, reply: len(reply), max_new_tokens=2)
    return el.evaluate(problem, problem.init(KEY)), model.loss(tiny_models.PROMPT)


def checked(folder):
    el.testing.check_strategy(el.SimpleES())
    el.testing.check_problem(el.experiments.get("regression").problem)


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        asked_and_told,
        in_own_jit,
        classified,
        played,
        archived,
        on_the_host,
        in_gymnasium,
        in_brax,
        on_text,
        checked,
    ],
)
def test_a_program_gives_the_same_result(program, tmp_path):
    with strict():
        found = program(tmp_path)
    np.testing.assert_equal(jax.device_get(found), jax.device_get(program(tmp_path)))
