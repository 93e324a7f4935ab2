"""The part of a `StepDriver`'s validation that runs in Python, between `nominate` and `judge`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.accel.host_scoring import DividedScorer
from evojax_lab.accel.packing import Packed
from evojax_lab.core.random import Stream, as_key
from evojax_lab.core.scorer import Evaluation, Members, Stats, joined
from evojax_lab.engine import race
from evojax_lab.engine.generation import Carry, Setup, Status
from evojax_lab.engine.record import RunState
from evojax_lab.engine.validating import Nomination, Scored

# The numbers of the genomes. Those of the shortlist follow.
_INCUMBENT = 0
_RECOMMENDED = 1
_SHORTLIST = 2


class SmallCandidates:
    """The genomes of one validation, if they are small enough to pass through its programs."""

    recommended_number = None

    def __init__(self, scorer: DividedScorer) -> None:
        self.validate = scorer.validate

    def for_programs(self, state: RunState) -> Any:
        return state.stored_carry

    def restored(self, judged: Packed[Carry]) -> Packed[Carry]:
        return judged


class LargeCandidates:
    """The genomes of one validation, if they are too large to copy, as a language model's are.

    A stack of the candidates would be a copy of each, and so would a winner that is taken from it.
    So the programs get a number in place of each genome, and Python keeps the genomes.

    Args:
        carry: as it is before the validation.
        recommended: the strategy's genome `[dim]`.
        scorer: what scores them.
        pack: puts a carry into the form that the programs take.
    """

    def __init__(
        self,
        carry: Carry,
        recommended: Array,
        scorer: DividedScorer,
        pack: Callable[[Carry], Packed[Carry]],
    ) -> None:
        self._validation = carry.validation
        self._recommended = recommended
        self._scorer = scorer
        self._pack = pack

    @property
    def recommended_number(self) -> np.ndarray:
        """What stands for the recommended genome."""
        return np.array([_RECOMMENDED], self._recommended.dtype)

    def for_programs(self, state: RunState) -> Packed[Carry]:
        """Return the carry with a number in place of each candidate's genome."""
        shortlist = self._validation.shortlist
        count = 0 if shortlist is None else len(shortlist.genome)
        numbers = np.arange(_SHORTLIST + count, dtype=self._recommended.dtype)[:, None]
        return self._pack(_with_genomes(state.carry, numbers[[_INCUMBENT]], numbers[_SHORTLIST:]))

    def validate(
        self, keys: Array, members: Members, stats: Stats, is_wanted: np.ndarray
    ) -> Evaluation:
        """As the scorer's `validate`, for members that are numbers. It scores one at a time."""

        def column(i: int) -> Evaluation:
            if not is_wanted[i]:
                return self._scorer.blank(1, len(keys))
            alone = members.replace(rows=self._genome(members.rows[i]))
            own_stats = jax.tree.map(lambda x: x[i : i + 1], stats)
            return _transposed(self._scorer.validate(keys, alone, own_stats, is_wanted[i : i + 1]))

        return _transposed(joined([column(i) for i in range(len(members))]))

    def restored(self, judged: Packed[Carry]) -> Packed[Carry]:
        """Return a numbered carry that has been judged, with the genomes back in their places."""
        carry = judged.unpack()
        winner = carry.validation.incumbent.genome[0]
        genome: Array | np.ndarray = self._validation.incumbent.genome
        if winner[0] == _RECOMMENDED:
            # On a CPU this copies nothing, so the winner shares its memory with a strategy's mean.
            genome = jax.device_put(self._genome(winner), self._recommended.sharding)
        elif winner[0] != _INCUMBENT:
            genome = self._genome(winner).copy()  # A view would keep the whole shortlist alive.
        shortlist = self._validation.shortlist
        listed = None if shortlist is None else shortlist.genome
        return self._pack(_with_genomes(carry, genome, listed))

    def _genome(self, row: Array | np.ndarray) -> np.ndarray:
        """Return the genome `[1, dim]` that a numbered row stands for. On a CPU it is a view."""
        number = int(row[0])
        if number == _INCUMBENT:
            return np.asarray(self._validation.incumbent.genome)
        if number == _RECOMMENDED:
            return np.asarray(self._recommended)[None]
        assert self._validation.shortlist is not None
        return np.asarray(self._validation.shortlist.genome)[number - _SHORTLIST, None]


Genomes = SmallCandidates | LargeCandidates


class CandidateScorer:
    """Scores the nominations of one run, in full or in a race."""

    def __init__(self, scorer: DividedScorer) -> None:
        self._scorer = scorer
        self._last_check: tuple[int, Scored] | None = None  # with its generation
        # For a scorer that uses no key, as the programs then give none.
        self._any_keys = as_key(np.zeros((1, 2), np.uint32))

    def scored(
        self,
        setup: Setup,
        state: RunState,
        stream: Stream,
        nomination: Nomination,
        genomes: Genomes,
        is_check: bool,
    ) -> Scored:
        """After a check has met the target, the last validation would make the same calls again."""
        is_repeat = stream == Stream.VALIDATION and state.runs[0].status == Status.TARGET
        if is_repeat and self._last_check and self._last_check[0] == state.generation:
            return self._last_check[1]
        scored = self._scored_anew(setup, nomination, genomes, is_check)
        if is_check and scored.has_finished.any():
            self._last_check = int(state.carry.generation), scored
        return scored

    def _scored_anew(
        self, setup: Setup, nomination: Nomination, genomes: Genomes, is_check: bool
    ) -> Scored:
        candidates, members, keys, _ = nomination
        is_wanted = np.asarray(nomination.is_wanted)
        if keys is None:
            keys = self._any_keys
        if len(keys) < race.LEAST_KEYS or not setup.is_race(len(members)):
            fresh = genomes.validate(keys, members, candidates.stats, is_wanted)
            return Scored(fresh, np.ones_like(is_wanted), np.int32(is_wanted.sum() * len(keys)))

        def score(some: slice, is_in: np.ndarray) -> Evaluation:
            own_keys = as_key(key_data[some])  # Slicing in JAX would compile for each length.
            return genomes.validate(own_keys, members, candidates.stats, is_in)

        key_data = np.asarray(jax.random.key_data(keys))
        least_fitness = float(setup.target) if is_check else -math.inf
        rules = race.Rules(setup.problem.flip, least_fitness)
        unscored = self._scorer.blank(len(keys), len(members))
        end, calls = race.on_host(score, unscored, is_wanted, rules)
        return Scored(end.fresh, end.is_in, np.int32(calls))


def _with_genomes(carry: Carry, of_incumbent: Any, of_shortlist: Any) -> Carry:
    incumbent = carry.validation.incumbent._replace(genome=of_incumbent)
    shortlist = carry.validation.shortlist
    if shortlist is not None:
        shortlist = shortlist._replace(genome=of_shortlist)
    return carry._replace(
        validation=carry.validation._replace(incumbent=incumbent, shortlist=shortlist)
    )


def _transposed(found: Evaluation) -> Evaluation:
    """Swap the axes of keys and of members."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), found)
