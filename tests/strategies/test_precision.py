"""GPUs and TPUs multiply in fewer bits than float32, unless a product asks for them all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.accel.replay import equations
from evojax_lab.policy import normalizer
from evojax_lab.strategies.operators import neighbors, pareto
from evojax_lab.strategies.operators.crossover import CROSSOVERS
from evojax_lab.strategies.operators.mutation import MUTATIONS
from tests.helpers import KEY
from tests.strategies.test_contract import STRATEGIES

MORE = {
    "separable_cma_mae": el.CMAMAE(pop_size=8, separable=True),
    "rank_3": el.LowRankES(pop_size=8, rank=3),
}


def rounded_products(fn):
    return [
        str(eqn)
        for eqn in equations(jax.make_jaxpr(fn)().jaxpr)
        if eqn.primitive.name in ("dot_general", "conv_general_dilated")
        and eqn.params["precision"] != (jax.lax.Precision.HIGHEST,) * 2
    ]


def test_a_plain_product_is_found_inside_a_loop():
    assert rounded_products(lambda: jax.lax.map(lambda x: x @ x, jnp.ones((2, 3))))


@pytest.mark.parametrize("name", STRATEGIES | MORE)
def test_every_method_of_a_strategy_multiplies_in_full(name):
    strategy = (STRATEGIES | MORE)[name]

    def everything():
        space = el.Space(jnp.zeros(600), shapes=((20, 30),), lower=-1, upper=1, behavior_size=2)
        population, state = strategy.ask(strategy.init(KEY, space))
        scores = el.Scores(population[:, 0], population[:, :2])
        state = strategy.tell_as_asked(strategy.tell(state, population, scores), population, scores)
        reports = strategy.recommend, strategy.metrics, strategy.converged
        return strategy.genome(state, population[0]), [report(state) for report in reports]

    assert rounded_products(everything) == []


def test_operators_distances_and_the_normaliser_multiply_in_full():
    def everything():
        x = jnp.ones((8, 40))
        moments = jax.vmap(normalizer.add, (None, 0))(normalizer.empty((40,)), x)
        return (
            [cross(KEY, x, x) for cross in CROSSOVERS.values()],
            [mutate(KEY, x, sigma=1.0) for mutate in MUTATIONS.values()],
            neighbors.novelty(x, num_neighbors=2, archive=x),
            neighbors.nearest(x, x),
            pareto.crowding(x[:, :3], pareto.fronts(x[:, :3])),
            normalizer.affine(normalizer.pool(moments)),
            el.functions.transform(el.functions.sphere, rotation=np.eye(40))(x[0]),
        )

    assert rounded_products(everything) == []
