"""What two devices send each other, for strategies that keep members or a matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from benchmarks.collectives import received
from evojax_lab.accel import placement, sharding
from evojax_lab.engine.drivers import compiled as compiled_driver
from tests.helpers import gaussian, new_run, numbers

GRID = el.GridArchive(shape=8)


@pytest.fixture(autouse=True)
def split_small_populations(monkeypatch):
    monkeypatch.setattr(sharding, "_SMALL_BYTES", 2**12)


@pytest.mark.parametrize(
    ("strategy", "dim"),
    [
        (el.GA(pop_size=63), 200),
        (el.DifferentialEvolution(pop_size=63), 200),
        (el.NSGA2(pop_size=63), 200),
        (el.MAPElites(pop_size=63, archive=GRID), 200),
        (el.CMAES(pop_size=63), 200),
        (el.CMAES(pop_size=1023), 50),
        pytest.param(
            el.CMAMAE(pop_size=64, num_emitters=2, archive=GRID), 200, marks=pytest.mark.slow
        ),
    ],
    ids=lambda x: type(x).__name__ if isinstance(x, el.Strategy) else x,
)
def test_a_population_is_not_sent_and_the_search_is_that_of_one_device(strategy, dim):
    problem = el.FunctionProblem(
        lambda x: x[0], np.zeros(dim), direction="maximize", behavior=lambda x: x[1:3]
    )
    driver, state = new_run(strategy, problem, devices=jax.devices("cpu"))
    args = driver.setup, state.carry, np.int32([3, 0, 0])
    whole = state.carry.generation.sharding
    block = (
        jax.jit(lambda *x: compiled_driver.run_block(*x), out_shardings=whole)
        .lower(*args)
        .compile()
    )
    sizes, half = received(block.as_text(), 2), 4 * strategy.pop_size * dim / 2
    assert 0 < sizes[2] < half / 4  # in every generation
    assert sizes[3] < half / 10  # in each round of winners

    state = jax.device_put(state.carry.state, jax.devices("cpu")[0])
    for _ in range(3):
        population, state = strategy.ask(state)
        state = strategy.tell_as_asked(
            state, population, el.Scores(population[:, 0], population[:, 1:3])
        )
    for shared, alone in zip(numbers(block(*args)[0].state), numbers(state), strict=True):
        if shared.dtype != np.uint32:  # DE's checksums tell roundings apart.
            np.testing.assert_allclose(shared, alone, atol=1e-4)


def test_rows_travel_in_as_many_rounds_as_the_busiest_device_needs(monkeypatch):
    calls, all_gather = [], jax.lax.all_gather

    def counted(x, axis):
        jax.debug.callback(lambda: calls.append(None))
        return all_gather(x, axis)

    monkeypatch.setattr(jax.lax, "all_gather", counted)
    mesh, new, old = placement.make_mesh(jax.devices("cpu")), gaussian(69, 20), np.zeros((69, 20))

    @jax.jit
    def merge(new, is_wanted):
        with sharding.spread_over(mesh):
            return sharding.only(new, is_wanted, jnp.asarray(old))

    # A device holds 35 rows, and sends 3 in a round.
    for wanted, rounds in ([], 0), ([0, 34, 68], 1), ([1, 2, 3, 4, 40], 2), (range(69), 12):
        calls.clear()
        is_wanted = np.isin(np.arange(69), wanted)
        merged = merge(*placement.replicate((new, is_wanted), mesh))
        np.testing.assert_array_equal(merged, np.where(is_wanted[:, None], new, old))
        jax.effects_barrier()
        assert len(calls) == 2 * rounds
