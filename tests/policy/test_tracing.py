"""A built-in network is traced once, and one with a user's code each time."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.accel import plain
from tests.helpers import KEY

X = np.ones(5, np.float32)


def trace_of(network):
    policy = el.Policy(network, el.Box(-1, 1, X.shape), el.Box(-1, 1, (2,)))

    def act(key):
        return policy.step(policy.init(key), None, policy.initial_carry(key), X)

    return jax.make_jaxpr(act)(KEY)


@pytest.mark.parametrize("network", [el.MLP((7,)), el.GRU(), nn.Sequential([nn.Dense(2)])])
def test_a_kept_trace_computes_what_a_new_one_does(network):
    trace_of(network)
    kept = trace_of(network)
    with plain.forced(True):
        new = trace_of(network)
    found, expected = (jax.core.eval_jaxpr(x.jaxpr, x.consts, KEY) for x in (kept, new))
    np.testing.assert_equal(jax.device_get(found), jax.device_get(expected))


@pytest.mark.parametrize(("activation", "is_traced_again"), [("relu", False), (lambda x: x, True)])
def test_only_a_users_code_is_traced_again(activation, is_traced_again):
    calls = []

    def noting(method, args, kwargs, context):
        calls.append(context.method_name)
        return method(*args, **kwargs)

    trace_of(el.MLP((7,), activation))
    with nn.intercept_methods(noting):
        trace_of(el.MLP((7,), activation))
    assert bool(calls) == is_traced_again
