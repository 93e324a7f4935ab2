import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.accel import plain
from evojax_lab.accel.episodes.grid import is_rollout
from evojax_lab.accel.low_rank import call_factored
from evojax_lab.accel.replay import equations
from evojax_lab.core.factors import Factoring
from evojax_lab.core.genome import Layout
from tests.helpers import KEY, gaussian

pytestmark = pytest.mark.default_flags

CLASSES, TOKENS = np.arange(6) % 3, np.arange(18).reshape(6, 3)


def classifier(network, x, y=CLASSES):
    return el.SupervisedProblem(network, x, y, loss="cross_entropy", batch_size=5)


def factored(problem, members):
    """Return a function that scores a mean and rows of offsets, and the types of those two."""
    layout = Layout.of(jax.eval_shape(problem.init, KEY))
    factoring = Factoring(layout.shapes, rank=1)

    def score(params):
        return problem.score(KEY, params, problem.init_stats())

    def score_rows(mean, rows):
        one = jax.vmap(lambda offsets: call_factored(score, mean, layout, offsets))
        return one(factoring.offsets(rows))

    shapes = (layout.dim,), (members, factoring.width)
    return score_rows, [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def trace(problem, members):
    score_rows, types = factored(problem, members)
    eqns = list(equations(jax.make_jaxpr(score_rows)(*types).jaxpr))
    return eqns, {var.aval.shape for eqn in eqns for var in eqn.outvars}, types[0].size


def test_episodes_score_as_with_the_matrices_that_the_plain_path_builds(monkeypatch):
    options = {"max_steps": 9, "episodes": 2, "normalize_obs": True}
    problem = el.GymnaxProblem("Pendulum-v1", el.RNN(6), **options)
    results = []
    for is_plain in "", "1":
        monkeypatch.setenv(plain.VARIABLE, is_plain)
        assert ((5, 6, 6) in trace(problem, 5)[1]) == bool(is_plain)
        score_rows, types = factored(problem, 5)
        results.append(jax.jit(score_rows)(*(gaussian(*x.shape) / 3 for x in types)))
    chex.assert_trees_all_close(*results, rtol=2e-4, atol=1e-5)
    assert len(set(results[0].value.tolist())) == 5


class Wide(nn.Module):
    @nn.compact
    def __call__(self, x):
        table = nn.Embed(1000, 700)
        x = nn.remat(nn.Dense)(700)(table(x))
        return table.attend(nn.RNN(nn.SimpleCell(700))(x)[-1])[:3]


@pytest.mark.parametrize(
    "build",
    [
        lambda: classifier(el.MLP((1024, 256)), np.zeros((6, 784))),
        lambda: classifier(Wide(), TOKENS),
        lambda: classifier(el.Transformer(512, hidden_sizes=512), TOKENS, TOKENS),
        lambda: el.GymnaxProblem("CartPole-v1", el.GRU(600), episodes=2),
    ],
    ids=["mlp", "tied-embedding-remat-and-scan", "transformer", "environment"],
)
def test_no_member_is_built(build):
    eqns, shapes, dim = trace(build(), 4096)
    assert dim > 10**6 and max(map(np.prod, shapes)) < 4096 * dim / 40
    assert not [x for x in shapes if len(x) > 2 and x[0] > 10 and np.prod(x[1:]) >= 512 * 512]
    for eqn in filter(is_rollout, eqns):
        inside = equations(eqn.params["step"].jaxpr)
        assert not [x for inner in inside for x in inner.outvars if x.aval.size >= 600 * 600]


def test_a_narrow_layer_is_built_unless_the_members_share_its_input():
    problem = el.SupervisedProblem(el.MLP(9), gaussian(128, 8), gaussian(128, 3), loss="mse")
    shapes = trace(problem, 7)[1]
    assert (7, 9, 3) in shapes and (7, 8, 9) not in shapes
