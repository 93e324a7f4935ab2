"""The programs of the `StepDriver`: the engine's pure functions, between unpacking and packing.

A call of a compiled program takes longer than a small strategy's arithmetic. So these take and give
few arrays, and `tell` also draws the next generation's rows, which leaves one call a generation.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.accel import packing, plain
from evojax_lab.accel.packing import Packed, pack
from evojax_lab.core import devices
from evojax_lab.core.node import with_fixed_dtype
from evojax_lab.core.scorer import Evaluation
from evojax_lab.engine import generation, validating
from evojax_lab.engine.drivers import base
from evojax_lab.engine.drivers.base import Standing
from evojax_lab.engine.generation import Carry, Log, Setup
from evojax_lab.engine.given import Given
from evojax_lab.engine.record import PackedProposal
from evojax_lab.engine.validating import Nomination, Scored

T = TypeVar("T")

# Drawing ahead holds two proposals at once, and adds one to each checkpoint. Beyond this size that
# costs more than the call which it saves.
_AHEAD_BYTES = 8 * packing.SMALL_BYTES


class Told(NamedTuple):
    carry: Packed[Carry]
    proposal: PackedProposal | None  # that of the next generation, if it is drawn ahead
    report: Packed[tuple[Log, Standing]]  # with a first axis of one run
    status: Array  # as in the report; it is all that Python needs at once


def start(setup: Packed[Setup], given: Given | None) -> tuple[Packed[Carry], Array]:
    carry, rows = base.start(_opened(setup), given)
    return pack(carry), rows


def propose(setup: Packed[Setup], carry: Packed[Carry]) -> PackedProposal:
    return _proposal(_opened(setup), _opened(carry))


def choose(
    setup: Packed[Setup], proposal: PackedProposal, evaluation: Evaluation, is_scored: Array
) -> Array:
    return generation.choose(_opened(setup), _opened(proposal), evaluation, is_scored)


def tell(
    packed_setup: Packed[Setup],
    packed_carry: Packed[Carry],
    packed_proposal: PackedProposal,
    evaluation: Evaluation,
    is_scored: Array | None,
    is_late: bool = False,
) -> Told:
    setup = _opened(packed_setup)
    proposal = _opened(packed_proposal)
    carry, log = generation.absorb(
        setup, _opened(packed_carry), proposal, evaluation, is_scored, is_late
    )
    upcoming = None
    if devices.size_in_bytes(proposal) <= _AHEAD_BYTES and not plain.is_on():
        upcoming = _proposal(setup, carry)
    standing = Standing.of(setup, carry)
    return Told(pack(carry), upcoming, pack(_of_one_run((log, standing))), standing.status)


def tell_late(*args: Any) -> Told:
    return tell(*args, is_late=True)  # type: ignore[misc]


def recommend(setup: Packed[Setup], carry: Packed[Carry]) -> Array:
    return validating.recommend(_opened(setup), _opened(carry))


def nominate(
    packed_setup: Packed[Setup],
    carry: Packed[Carry],
    stream: Array,
    recommended: Array | None = None,
) -> Packed[Nomination]:
    setup = _opened(packed_setup)
    nomination = validating.nominate(setup, _opened(carry), stream, recommended)
    return pack(nomination._replace(keys=_if_needed(setup, nomination.keys)))


def judge(
    packed_setup: Packed[Setup],
    packed_carry: Packed[Carry],
    nomination: Packed[Nomination],
    scored: Scored,
    is_check: Array,
) -> tuple[Packed[Carry], Packed[Standing]]:
    setup = _opened(packed_setup)
    candidates = _opened(nomination).candidates
    carry = validating.judge(setup, _opened(packed_carry), candidates, scored, is_check)
    return pack(carry), pack(_of_one_run(Standing.of(setup, carry, is_just_validated=True)))


def standing_of(setup: Packed[Setup], carry: Packed[Carry]) -> Packed[Standing]:
    return pack(_of_one_run(Standing.of(_opened(setup), _opened(carry))))


def _proposal(setup: Setup, carry: Carry) -> PackedProposal:
    proposal = generation.propose(setup, carry)
    state, asked = proposal
    # Choosing the first rows here saves a call. An `Optimizer` cannot, as it may have late results.
    if setup.strategy.traits().chooses_rows and not setup.keeps_noise:
        count = len(asked.population)
        unscored = setup.problem.unscored(count, jnp)
        is_first = generation.choose(setup, proposal, unscored, jnp.zeros(count, bool))
        asked = asked._replace(is_first=is_first)
    return PackedProposal(pack(state), pack(asked._replace(key=_if_needed(setup, asked.key))))


def _if_needed(setup: Setup, keys: Array) -> Array | None:
    """Unpacking a key in Python is slow, so a scorer that uses none gets none."""
    return keys if setup.gives_keys else None


def _opened(packed: Packed[Any] | PackedProposal) -> Any:
    """Unpack into JAX's arrays. Under `jax.disable_jit`, `unpack` alone would give NumPy's."""
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, packed.unpack()
    )


def _of_one_run(tree: T) -> T:
    """Add a first axis of length one, and make Python's numbers arrays."""
    return jax.tree.map(lambda x: with_fixed_dtype(x)[None], tree)
