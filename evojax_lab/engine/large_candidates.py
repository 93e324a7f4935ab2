"""Validation among genomes that are too large to copy, such as those of a language model.

A stack of the candidates would be a copy of each, and so would a winner that is taken from it. So
the programs of the `StepDriver` get a number in place of each genome, and Python keeps the genomes.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.accel.host_scoring import DividedScorer
from evojax_lab.core.scorer import Evaluation, Members, Stats, joined
from evojax_lab.engine.generation import Carry

# The numbers of the genomes. Those of the shortlist follow.
_INCUMBENT = 0
_RECOMMENDED = 1
_SHORTLIST = 2


class LargeCandidates:
    """The genomes of one validation.

    Args:
        carry: as it is before the validation.
        recommended: the strategy's genome `[dim]`.
        scorer: what scores them.
    """

    def __init__(self, carry: Carry, recommended: Array, scorer: DividedScorer) -> None:
        self._validation = carry.validation
        self._recommended = recommended
        self._scorer = scorer

    @property
    def recommended_number(self) -> np.ndarray:
        """What stands for the recommended genome."""
        return np.array([_RECOMMENDED], self._recommended.dtype)

    def numbered(self, carry: Carry) -> Carry:
        """Return the carry with a number in place of each candidate's genome."""
        shortlist = self._validation.shortlist
        count = 0 if shortlist is None else len(shortlist.genome)
        numbers = np.arange(_SHORTLIST + count, dtype=self._recommended.dtype)[:, None]
        return _with_genomes(carry, numbers[[_INCUMBENT]], numbers[_SHORTLIST:])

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

    def restored(self, carry: Carry) -> Carry:
        """Return a numbered carry that has been judged, with the genomes back in their places."""
        winner = carry.validation.incumbent.genome[0]
        genome: Array | np.ndarray = self._validation.incumbent.genome
        if winner[0] == _RECOMMENDED:
            # On a CPU this copies nothing, so the winner shares its memory with a strategy's mean.
            genome = jax.device_put(self._genome(winner), self._recommended.sharding)
        elif winner[0] != _INCUMBENT:
            genome = self._genome(winner).copy()  # A view would keep the whole shortlist alive.
        shortlist = self._validation.shortlist
        return _with_genomes(carry, genome, None if shortlist is None else shortlist.genome)

    def _genome(self, row: Array | np.ndarray) -> np.ndarray:
        """Return the genome `[1, dim]` that a numbered row stands for. On a CPU it is a view."""
        number = int(row[0])
        if number == _INCUMBENT:
            return np.asarray(self._validation.incumbent.genome)
        if number == _RECOMMENDED:
            return np.asarray(self._recommended)[None]
        assert self._validation.shortlist is not None
        return np.asarray(self._validation.shortlist.genome)[number - _SHORTLIST, None]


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
