"""On the device, a change in `env_params` takes effect or is refused, and physics is exact."""

import re

import gymnax
import jax
import jax.numpy as jnp
import pytest

import evojax_lab as el
from tests.helpers import KEY

LINEAR = el.MLP(())


class Spring(el.Environment):
    action_space = el.Box(-1, 1, (2,))
    max_steps = 3
    stiffness = 1.0
    is_damped = False
    colour = "red"

    def __init__(self):
        self.mass = 2.0
        self.inverse_mass = 1 / self.mass

    def reset(self, key):
        x = jnp.ones((2, 2)) @ jax.random.normal(key, (2,))
        return x, x

    def step(self, key, x, action):
        x = jnp.full((2, 2), self.stiffness * self.inverse_mass) @ x + action
        x = 0.5 * x if self.is_damped else x
        return x, x, x[0], False


def test_what_the_simulator_never_reads_is_refused_wherever_it_is_given():
    def build(**options):
        return el.EnvironmentProblem(Spring(), LINEAR, **options)

    for options in (
        {"env_params": {"stiffness": 2.0, "mass": 3.0}},
        {"env_params": lambda key: {"mass": jax.random.uniform(key)}},
        {"curriculum": lambda key, generation: {"mass": 2.0 + generation}},
    ):
        with pytest.raises(ValueError, match="'mass' in env_params would have no effect"):
            build(**options)
    with pytest.raises(ValueError, match="'colour'"):
        build().with_env_params({"colour": "blue"})
    with pytest.raises(ValueError, match="'max_steps'"):  # All episodes have one limit.
        build(env_params=lambda key: {"max_steps": jax.random.randint(key, (), 1, 9)})
    read = {"stiffness": 2.0, "is_damped": True, "max_steps": 9, "mass": 2.0, "colour": "red"}
    assert build(env_params=read).max_steps == 9


def test_the_fields_of_a_cart_pole_follow_those_that_they_come_from():
    def params(env_params):
        return el.GymnaxProblem("CartPole-v1", LINEAR, env_params=env_params).env_params

    heavy = params({"masscart": 9.0, "masspole": 1.0, "length": 2.0})
    assert (heavy.total_mass, heavy.polemass_length) == (10, 2)
    assert params({"masscart": 9.0, "total_mass": 5.0}).total_mass == 5
    drawn = el.GymnaxProblem(
        "CartPole-v1", LINEAR, env_params=lambda key: {"masscart": jax.random.uniform(key)}
    )._params(KEY)
    assert drawn.total_mass == pytest.approx(drawn.masscart + 0.1)
    with pytest.raises(ValueError, match="'masscart'"):  # A whole object is taken as it is.
        params(gymnax.make("CartPole-v1")[1].replace(masscart=9.0))


def test_a_field_that_gymnax_does_not_use_is_refused():
    with pytest.raises(ValueError, match="'link_length_2'"):
        el.GymnaxProblem("Acrobot-v1", LINEAR, env_params={"link_length_2": 2.0})
    el.GymnaxProblem("Acrobot-v1", LINEAR, env_params=lambda key: {"link_length_1": 2.0})


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_only_the_products_of_the_simulator_are_lowered_at_full_precision(platform):
    problem = el.EnvironmentProblem(Spring(), el.MLP((64,)))
    score = jax.jit(lambda key, params: problem.score(key, params, {}).value)
    traced = score.trace(KEY, jax.eval_shape(problem.init, KEY))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = re.findall("stablehlo.dot_general.*", text)
    assert {"HIGHEST" in x for x in products if "64x" not in x} == {True}
    assert {"HIGHEST" in x for x in products if "64x" in x} <= {False}
