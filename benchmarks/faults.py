"""Every strategy on every kind of problem, with the values that break searches.

A fault is three numbers that the problem holds as an array, so that each pair compiles once.
"""

import functools
import pathlib
import sys
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tables
from jax.tree_util import Partial

import evojax_lab as el

POP = 11  # Odd, and not divided by two devices.
AWKWARD = {"a/b": [np.zeros(2), [jnp.bfloat16.dtype.type(0.5)]], "c": 0.25}


def spoiled(fault, loss, xp=jnp):
    """Scale a loss, and put `bad` in its place at a `share` of points that follow no pattern."""
    scale, bad, share = fault
    return xp.where((997 * loss) % 1 < share, bad, scale * loss)


def fault(scale=1.0, bad=np.nan, share=0.0):
    return np.float32([scale, bad, share])


def bowl(params, xp):
    return sum(xp.sum((xp.asarray(x, "float32") - 1) ** 2) for x in jax.tree.leaves(params))


def of_params(numbers, params):
    return spoiled(numbers, bowl(params, jnp))


def of_outputs(numbers, outputs, targets):
    return spoiled(numbers, jnp.mean((outputs - targets) ** 2))


def place(params):
    return params["a/b"][0]


def function(numbers, network):
    fn = Partial(of_params, jnp.asarray(numbers))
    return el.FunctionProblem(fn, AWKWARD, direction="minimize", bounds=(-2, 3), behavior=place)


def host(numbers, network):
    def fn(params):
        return -float(spoiled(numbers, bowl(params, np), np)), place(params)

    return el.HostProblem(fn, AWKWARD, direction="maximize", behavior_size=2)


def supervised(numbers, network):
    x, loss = np.linspace(-1, 1, 9), Partial(of_outputs, jnp.asarray(numbers))
    return el.SupervisedProblem(network, x, (x + 0.3)[:, None], loss=loss, batch_size=4)


@functools.cache
def guessing():
    """An environment of one step, whose reward is for an action near 0.3."""
    import gymnax
    from flax import struct
    from gymnax.environments import environment, spaces

    @struct.dataclass
    class Params(gymnax.EnvParams):
        numbers: jax.Array = None

    class Guessing(environment.Environment):
        default_params = Params()

        def reset_env(self, key, params):
            return jax.random.normal(key, (2,)), gymnax.EnvState(time=0)

        def step_env(self, key, state, action, params):
            reward = -spoiled(params.numbers, (action[0] - 0.3) ** 2 + jax.random.uniform(key) / 9)
            return jnp.tile(action, 2), gymnax.EnvState(time=1), reward, True, {}

        def action_space(self, params):
            return spaces.Box(-1, 1, (1,))

    return Guessing()


def episodes(numbers, network):
    params = {"numbers": jnp.asarray(numbers)}
    return el.GymnaxProblem(guessing(), network, env_params=params, normalize_obs=True)


PROBLEMS = {
    function: "FunctionProblem",
    host: "HostProblem",
    supervised: "SupervisedProblem",
    episodes: "GymnaxProblem",
}


def strategies():
    """Return one of each strategy that has a population size. QuasiNewton has none."""
    public = [getattr(el, name) for name in el.__all__]
    kinds = [x for x in public if isinstance(x, type) and issubclass(x, el.Strategy)]
    without_size = el.Strategy, el.StrategyWrapper, el.NoveltySearch, el.QuasiNewton
    plain = [kind(pop_size=POP) for kind in kinds if kind not in without_size]
    return [*plain, el.NoveltySearch(el.GA(pop_size=POP), num_neighbors=3, archive_capacity=8)]


def assert_finite(result):
    for x in jax.tree.leaves((result.state, result.stats)):
        assert jnp.issubdtype(x.dtype, jax.dtypes.prng_key) or np.isfinite(x).all()


def survives(strategy, build):
    """Assert the right result for each fault. Return False for a pair that is rightly refused."""
    is_neat = isinstance(strategy, el.NEAT)
    network = el.NEATNetwork(max_hidden=2) if is_neat else el.MLP(hidden_sizes=(2,))

    def run(numbers, generations=30, **options):
        options |= {"generations": generations, "repeats": 4, "devices": jax.device_count()}
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            result = el.evolve(strategy, build(numbers, network), show_progress=False, **options)
        assert sum("NaN" in str(x.message) for x in said) == result.history["failed"].any()
        assert result.evaluations == generations * POP
        assert_finite(result)
        return result

    if (is_neat and build in (function, host)) or (
        strategy.traits().needs_behavior and build is supervised
    ):
        with pytest.raises(ValueError, match=r"NEATNetwork|needs behaviours"):
            run(fault())
        return False

    clean = run(fault())
    assert not clean.history["failed"].any()
    assert not np.array_equal(clean.history["mean"], run(fault(), seed=1).history["mean"])
    for bad in (np.nan, np.inf, -np.inf):
        result = run(fault(bad=bad, share=0.3))
        failed = result.history["failed"]
        assert (
            failed.any()
            and np.isfinite([result.value, *result.history["mean"][failed < POP]]).all()
        )
    with pytest.raises(el.EvolutionError, match="NaN or infinite for 50") as error:
        run(fault(share=2), 99)
    assert_finite(error.value.result)
    assert run(fault(scale=0), 200).value == 0
    assert np.isfinite(run(fault(scale=1e30), 200).value)

    with tempfile.TemporaryDirectory() as folder:
        run(fault(), 13, checkpoint_dir=folder)
        with pytest.raises(ValueError, match="seed was 0"):
            run(fault(), checkpoint_dir=folder, seed=1)
        resumed = run(fault(), checkpoint_dir=folder)
        np.testing.assert_equal((resumed.value, resumed.history), (clean.value, clean.history))
        resumed.save(path := pathlib.Path(folder, "result"))
        loaded, own = el.load(path).params, clean.solution.params
        jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), loaded, own)
    return True


def survives_x64(strategy, build):
    network = el.NEATNetwork(max_hidden=2) if isinstance(strategy, el.NEAT) else el.MLP((2,))
    with jax.enable_x64(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some networks could not")
        result = el.evolve(strategy, build(fault(), network), generations=12, show_progress=False)
        assert_finite(result)


def outcome(strategy, build):
    try:
        if not survives(strategy, build):
            return "refused"
        survives_x64(strategy, build)
        return "passed"
    except (Exception, pytest.fail.Exception) as error:
        print(f"{type(strategy).__name__} on {PROBLEMS[build]}: {error!r}", file=sys.stderr)
        return "failed"
    finally:
        jax.clear_caches()


def row_of(build):
    outcomes = [outcome(strategy, build) for strategy in strategies()]
    return {
        "Problem": f"`{PROBLEMS[build]}`",
        "Strategies that pass": tables.count(x == "passed" for x in outcomes),
        "Rightly refused": outcomes.count("refused"),
        "Failed": outcomes.count("failed"),
    }


def check(first):
    jax.config.update("jax_disable_most_optimizations", True)  # The runs are over in a moment.
    rows = [row_of(build) for build in PROBLEMS]
    jax.config.update("jax_disable_most_optimizations", False)
    return rows, not any(row["Failed"] for row in rows)
