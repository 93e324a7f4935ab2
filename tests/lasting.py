"""Checks that any pair of a strategy and a problem must pass, to last and to scale."""

import jax
import numpy as np

import evojax_lab as el
from evojax_lab.accel.replay import equations
from evojax_lab.engine.drivers import compiled as compiled_driver
from evojax_lab.engine.drivers.base import Stop
from tests.helpers import assert_same, new_run


def whole(result):
    elites = result.elites and (result.elites.params, result.elites.value)
    winner = result.solution.params, result.solution.stats, np.asarray(result.value)
    return result.state, result.stats, result.history, winner, elites, np.int64(result.evaluations)


def assert_resumes(strategy, problem, folder, stops=(7, 23), **options):
    """Extend a run that ended between two validations, and return it."""
    for stop in stops:
        seen = []
        resumed = el.evolve(
            strategy,
            problem,
            generations=stop,
            checkpoint_dir=folder,
            callback=seen.append,
            **options,
        )
    assert seen[0].generations > stops[-2]
    assert_same(whole(resumed), whole(el.evolve(strategy, problem, generations=stop, **options)))
    return resumed


def assert_lowers(strategy, problem):
    """Lower a block for CUDA and TPU, along the path that the rollout takes there."""
    driver, state = new_run(strategy, problem)
    advance = jax.jit(lambda *args: jax.tree.leaves(compiled_driver.run_block(*args)))
    exported = jax.export.export(advance, platforms=["cuda", "tpu"])(
        driver.setup, state.carry, np.zeros(3, np.int32)
    )
    assert exported.platforms == ("cuda", "tpu")
    assert "stablehlo.while" in exported.mlir_module()
    return driver, state


def assert_fits_accelerators(strategy, problem):
    driver, state = assert_lowers(strategy, problem)

    def generation(state):
        population, state = strategy.ask(state)
        return strategy.tell(state, population, el.Scores(population[:, 0], population[:, :2]))

    for eqn in equations(jax.make_jaxpr(generation)(state.carry.state).jaxpr):
        if eqn.primitive.name == "dot_general":
            assert eqn.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2
    state = driver.advance(driver.validate_start(state), Stop(1))
    with jax.transfer_guard("disallow"):
        assert driver.advance(state, Stop(25)).generation == 25
