"""Self-play: members learn a game from each other, and are judged against a fixed opponent."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import evojax_lab as el
from evojax_lab.experiments.recipe import Recipe

_STONES = 20
_TAKES = (1, 3, 4)


class Stones(el.Problem):
    """Two players take 1, 3 or 4 stones from a pile in turn, and who takes the last one wins.

    The piles 0 and 2 modulo 7 are lost for the player to move. A winner's value is the share of the
    others that it wins against a perfect player, whom the search never meets.
    """

    direction = "maximize"
    stochastic = False

    def __init__(self) -> None:
        seen = {"stones": el.Discrete(_STONES + 1), "action_mask": el.MultiBinary(len(_TAKES))}
        self.policy = el.Policy(el.MLP(()), seen, el.Discrete(len(_TAKES)))

    def init(self, key: Array) -> Any:
        return self.policy.init(key)

    def score(self, key: Array, params: Any, stats: Any) -> el.Evaluation:
        piles = jnp.array([x for x in range(_STONES + 1) if x % 7 not in (0, 2)])
        return el.Evaluation(_wins(self._moves(params), _perfect_moves(), piles).mean())

    def score_together(self, key: Array, params: Any, stats: Any) -> el.Evaluation:
        """A round robin, in which each pair plays from every pile, and each begins once."""
        moves = jax.vmap(self._moves)(params)
        piles = jnp.arange(1, _STONES + 1)
        against_all = jax.vmap(lambda first, second: _wins(first, second, piles).mean(), (None, 0))
        table = jax.vmap(against_all, (0, None))(moves, moves)
        return el.Evaluation((table + 1 - table.T).mean(axis=1) / 2)

    def _moves(self, params: Any) -> Array:
        """Return how many stones a member takes from each pile."""

        def move(stones: Array) -> Array:
            observation = {"stones": stones, "action_mask": jnp.array(_TAKES) <= stones}
            return jnp.array(_TAKES)[self.policy.step(params, None, None, observation)[1]]

        return jax.vmap(move)(jnp.arange(_STONES + 1))


def stones() -> Recipe:
    """Learn a game of taking stones by self-play, and be judged by a perfect player."""
    return Recipe(
        el.OpenES(pop_size=64, sigma=0.5), Stones(), {"generations": 200}, ("perfect", 1.0)
    )


def _perfect_moves() -> Array:
    """From a lost pile it takes one, which leaves the most to go wrong."""
    piles = range(_STONES + 1)
    return jnp.array(
        [next((x for x in _TAKES if x <= n and (n - x) % 7 in (0, 2)), 1) for n in piles]
    )


def _wins(first: Array, second: Array, piles: Array) -> Array:
    """Return whether the player who begins wins, from each of the piles."""

    def both_move(_: Array, game: tuple[Array, Array]) -> tuple[Array, Array]:
        stones, has_won = game
        left = jnp.maximum(stones - first[stones], 0)
        return jnp.maximum(left - second[left], 0), has_won | ((stones > 0) & (left == 0))

    return jax.lax.fori_loop(0, _STONES // 2, both_move, (piles, piles < 0))[1]
