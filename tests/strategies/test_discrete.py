"""The operators for permutations, integers and choices, and the strategies that use them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import KEY

ORDERS = np.tile(np.arange(6), (400, 1))
STRETCHES = list(itertools.combinations(range(6), 2))


def distinct(rows):
    return set(map(tuple, np.asarray(rows).tolist()))


def test_order_crossover_is_that_of_davis():
    father = np.array([3, 5, 0, 2, 4, 1])

    def child(first, last):
        kept = list(range(first, last + 1))
        return np.roll(kept + [x for x in np.roll(father, -last - 1) if x not in kept], first)

    children = jax.jit(el.operators.order_crossover)(KEY, ORDERS, father[ORDERS])
    assert distinct(children) == distinct([child(*x) for x in STRETCHES])


def test_inversion_and_swap_change_every_stretch():
    inverted = {(*range(i), *range(j, i - 1, -1), *range(j + 1, 6)) for i, j in STRETCHES}
    swapped = {tuple({i: j, j: i}.get(x, x) for x in range(6)) for i, j in STRETCHES}
    for operator, expected in (el.operators.inversion, inverted), (el.operators.swap, swapped):
        assert distinct(jax.jit(operator)(KEY, ORDERS)) == expected
        assert distinct(jax.jit(operator)(KEY, ORDERS, probability=0.0)) == distinct(ORDERS)


def test_integers_and_choices_change_and_stay_in_range():
    crept = jax.jit(el.operators.creep)(KEY, ORDERS, lower=0, upper=5, sigma=1.0)
    reset = jax.jit(el.operators.random_reset)(KEY, ORDERS, num_options=6)
    for values in np.asarray(crept), np.asarray(reset):
        assert [set(x) for x in values.T] == [set(range(6)) - {i} for i in range(6)]


@pytest.mark.slow
def test_the_ga_finds_a_round_trip_that_noise_on_genes_misses():
    cities = jnp.exp(2j * np.pi * np.random.default_rng(0).permutation(30) / 30)

    def length(order):
        return jnp.abs(cities[order] - cities[jnp.roll(order, 1)]).sum()

    problem = el.FunctionProblem(length, el.Permutation(30), direction="minimize")
    on_genes = el.GA(crossover=el.operators.uniform, mutation=el.operators.gaussian)
    native, plain = (el.evolve(x, problem, generations=150).value for x in (el.GA(), on_genes))
    assert native == pytest.approx(60 * np.sin(np.pi / 30), rel=1e-5) and plain > 1.2 * native


def test_an_operator_in_the_wrong_field_is_refused():
    with pytest.raises(ValueError, match="Pass it as permutation_mutation"):
        el.GA(mutation="inversion")
    with pytest.raises(ValueError, match="Unknown permutation_crossover 'ordered'"):
        el.GA(permutation_crossover="ordered")
