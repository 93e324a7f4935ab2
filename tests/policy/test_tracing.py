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
def test_only_a_users_code_is_traced_again(activation, is_traced_again, monkeypatch):
    def noting(*args, **options):
        calls.append(args)
        return apply(*args, **options)

    calls = []
    apply = nn.Module.apply
    trace_of(el.MLP((7,), activation))
    monkeypatch.setattr(nn.Module, "apply", noting)
    trace_of(el.MLP((7,), activation))
    assert bool(calls) == is_traced_again


def test_an_interceptor_counts_just_while_it_is_active():
    def with_sinh(method, args, kwargs, context):
        output = method(*args, **kwargs)
        is_layer = isinstance(context.module, nn.Dense) and context.method_name == "__call__"
        return jax.numpy.sinh(output) if is_layer else output

    for _ in range(2):
        with nn.intercept_methods(with_sinh):
            assert "sinh" in str(trace_of(el.MLP((9,))))
        assert "sinh" not in str(trace_of(el.MLP((9,))))
