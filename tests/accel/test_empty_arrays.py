"""On jax 0.11, an empty array that enters a `shard_map` crashes the compiler."""

import jax
import jax.numpy as jnp
import numpy as np

import evojax_lab as el
from tests.helpers import KEY


class Reversed(el.Problem):
    """An update of a whole slice has empty indices, and the problem has empty data too."""

    direction, stochastic = "maximize", False

    def __init__(self):
        self.no_rows = jnp.zeros((0, 3))

    def init(self, key):
        return jnp.zeros(3)

    def score(self, key, x, stats):
        x = x.at[:].set(x[::-1]).at[...].add(1.0)
        return el.Evaluation(x[0] + jnp.sum(self.no_rows @ x))


def test_a_problem_with_empty_arrays_runs_on_several_devices():
    score = el.Evaluator(Reversed(), devices=jax.device_count())
    rows = np.arange(12.0).reshape(4, 3)
    assert score(KEY, rows).fitness.tolist() == [3, 6, 9, 12]
    result = el.evolve(el.GA(pop_size=4), Reversed(), generations=2, devices=jax.device_count())
    assert result.value == result.solution.params[2] + 1
