"""No kernel enters a run before it has matched XLA on that run's first members, on its device.

After one failure the process warns, and builds no more kernels.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, Device, lax
from jax.extend import core

from evojax_lab.accel import internals
from evojax_lab.accel.episodes.gpu import kernel
from evojax_lab.accel.episodes.gpu.unroll import Code, Declined
from evojax_lab.accel.episodes.grid import Episodes, is_rollout, key_data
from evojax_lab.accel.replay import equations, replay
from evojax_lab.core import errors
from evojax_lab.core.scorer import Evaluation
from evojax_lab.core.types import Numbers

_STEPS = 20  # after which every number of the carry is compared
_TOLERANCE = 1e-3
_MAX_DIFFERENT = 0.05  # of the episodes, as rounding can tip an action or a threshold
_STANDARD_ERRORS = 4  # by which two means may differ, as a chaotic episode goes its own way

_failures: list[str] = []


class Comparison(NamedTuple):
    """Shares of the episodes, and whether means over whole episodes agree."""

    different: Array  # after the first steps
    informative: Array  # that ran and stayed finite; two NaNs agree, and prove nothing
    same_return: Array
    same_length: Array


def plan(episodes: Episodes, devices: Sequence[Any]) -> Code:
    """Return the code of the kernel that these devices would try, or raise `Declined`."""
    if obstacle := next(filter(None, map(kernel.device_obstacle, devices)), None):
        raise Declined(obstacle)
    if _failures:
        raise Declined(f"earlier in this process it {_failures[0]}")
    if not episodes.total:
        raise Declined("there is no episode")
    return kernel.code_of(episodes.step)


def passes(score: Callable[[Any], Evaluation], members: Numbers, device: Device) -> bool:
    """Whether `score(members)` comes out the same with its rollouts in the kernel as without."""
    try:
        # The NaNs of members that fail are compared too, and the verdict is read on the host.
        with jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
            compare = jax.jit(partial(_compare, score))
            found = jax.device_get(compare(jax.device_put(members, device)))
    except Declined:
        return False
    except Exception as error:
        _give_up(f"failed to compile or run ({errors.first_line(error)})")
        return False
    if found.different > _MAX_DIFFERENT:
        share = f"{found.different:.0%} of the first members' episodes"
        _give_up(f"differed from XLA within {_STEPS} steps, in {share}")
    elif not found.same_return:
        _give_up("differed from XLA in the first members' mean return")
    elif not found.same_length:
        _give_up("differed from XLA in the mean length of the first members' episodes")
    return not _failures and bool(found.informative > 2 * _MAX_DIFFERENT)


def _give_up(what: str) -> None:
    _failures.append(what)
    errors.warn(
        f"The fused GPU kernel {what}. Episodes now run through XLA, which may be slower. "
        "Please report this, with your GPU and your version of jax."
    )


def _compare(score: Callable[[Any], Evaluation], members: Any) -> Comparison:
    traced, shapes = jax.make_jaxpr(score, return_shape=True)(members)
    different = list[Array]()
    informative = list[Array]()
    longest = list[Array]()

    def evaluated(play: Callable[[Episodes, list[Array]], list[Array]]) -> Evaluation:
        def rule(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
            if is_rollout(eqn):
                return play(Episodes(**eqn.params), [jnp.asarray(x) for x in inputs])
            inner = (x for jaxpr in core.jaxprs_in_params(eqn.params) for x in equations(jaxpr))
            if any(map(is_rollout, inner)):
                raise Declined("a rollout lies in a loop or a branch, where it cannot be compared")
            return internals.bind(eqn, *inputs)

        outputs = replay(traced, jax.tree.leaves(members), object, rule)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    def by_xla(episodes: Episodes, operands: list[Array]) -> list[Array]:
        ours = kernel.play(kernel.code_of(episodes.step), episodes, operands, max_steps=_STEPS)
        expected, steps = _play_exactly(episodes, operands, _STEPS)
        agrees = _in_each_episode(episodes, list(map(_is_close, ours, expected)))
        is_finite = _in_each_episode(episodes, [jnp.isfinite(key_data(x)) for x in expected])
        different.append(1 - agrees.mean())
        informative.append((is_finite & (steps > 0)).mean())
        ended, steps = _play_exactly(episodes, operands, 2**30)
        longest.append(steps.max())
        return ended

    def by_kernel(episodes: Episodes, operands: list[Array]) -> list[Array]:
        limit = 2 * longest.pop(0) + _STEPS  # A wrong kernel might never end an episode.
        return kernel.play(kernel.code_of(episodes.step), episodes, operands, max_steps=limit)

    expected = evaluated(by_xla)
    if not different:
        raise Declined("no rollout decides the scores")
    actual = evaluated(by_kernel)
    return Comparison(
        different=jnp.stack(different).max(),
        informative=jnp.stack(informative).min(),
        same_return=_has_same_mean(actual.value, expected.value),
        same_length=_has_same_mean(actual.steps, expected.steps),
    )


def _play_exactly(
    episodes: Episodes, operands: list[Array], max_steps: int
) -> tuple[list[Array], Array]:
    """Return each episode's last carry and its length. Products are in float32, as the kernel's."""
    count = episodes.num_changing

    def exactly(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        if eqn.primitive.name == "dot_general":
            return internals.bind(eqn, *inputs, precision=(lax.Precision.HIGHEST,) * 2)
        return internals.bind(eqn, *inputs)

    def play_one(*operands: Array) -> tuple[list[Array], Array]:
        def goes_on(loop: tuple[list[Array], Array]) -> Array:
            state, steps = loop
            return state[0] & (steps < max_steps)

        def advance(loop: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            state, steps = loop
            inputs = [*state[1:], *operands[count:]]
            return replay(episodes.step, inputs, object, exactly), steps + 1

        state, steps = lax.while_loop(goes_on, advance, (list(operands[:count]), jnp.int32(0)))
        return state[1:], steps

    return episodes.mapped(play_one)(*operands)


def _is_close(ours: Array, expected: Array) -> Array:
    if ours.dtype == jnp.float32:
        return jnp.isclose(ours, expected, _TOLERANCE, _TOLERANCE / 10, equal_nan=True)
    return ours == expected


def _in_each_episode(episodes: Episodes, conditions: list[Array]) -> Array:
    """Return for each episode whether all of its entries, in all the `conditions`, are true."""
    grid = len(episodes.shape)
    return jnp.stack([x.all(axis=range(grid, x.ndim)) for x in conditions]).all(axis=0)


def _has_same_mean(ours: Array | None, expected: Array | None) -> Array:
    """Whether the members' values differ by no more than chance and rounding explain."""
    if ours is None or expected is None:  # A problem need not report its steps.
        return jnp.array(True)
    ours = ours.astype(jnp.float32)
    expected = expected.astype(jnp.float32)
    fails_alike = jnp.mean(jnp.isfinite(ours) != jnp.isfinite(expected)) <= _MAX_DIFFERENT
    is_finite = jnp.isfinite(ours) & jnp.isfinite(expected)
    gaps = jnp.where(is_finite, ours - expected, 0)
    chance = _STANDARD_ERRORS * gaps.std() / gaps.size**0.5
    rounding = _TOLERANCE * jnp.where(is_finite, jnp.abs(expected), 0).mean()
    return fails_alike & (jnp.abs(gaps.mean()) <= chance + rounding)
