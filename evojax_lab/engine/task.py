"""A problem as the compiled programs see it: flat genomes in, fitness out."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial

from evojax_lab.accel import placement
from evojax_lab.accel.analysis import Facts, TracedProblem
from evojax_lab.accel.scorers import ShardedScorer
from evojax_lab.core import bounds, promotion, random
from evojax_lab.core.factors import Center
from evojax_lab.core.genome import Layout, Params, as_params
from evojax_lab.core.node import Node, static, with_fixed_dtype
from evojax_lab.core.problem import Problem
from evojax_lab.core.scorer import Evaluation, Members, Stats
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, State, Strategy, with_failures


class Task(Node):
    """Applies flattening, bounds, direction and placement around a problem."""

    traced: TracedProblem
    box: tuple[Array, Array] | None
    signs: tuple[int, ...] = static()
    stochastic: bool
    mesh: Mesh = static()
    num_constraints: int = 0
    starts_large: bool = False

    @property
    def problem(self) -> Problem:
        return self.traced.get()

    @property
    def facts(self) -> Facts:
        return self.traced.static.facts

    @property
    def layout(self) -> Layout:
        return self.facts.layout

    @property
    def value_shape(self) -> tuple[int, ...]:
        return (len(self.signs),) if len(self.signs) > 1 else ()

    def inside(self, genomes: Any) -> Array:
        """Map genomes into the bounds."""
        return genomes if self.box is None else bounds.mirror(genomes, *self.box)

    def flip(self, x: Any) -> Any:
        """Turn values into fitness, or back."""
        return x * np.reshape(self.signs, self.value_shape).astype(x.dtype)

    def genomes(self, params: Params, name: str) -> np.ndarray:
        """Return a user's candidate, or a stack of them, as `[n, dim]`."""
        genomes = self.layout.read(params, name)
        if self.box is not None:
            bounds.check_inside(name, genomes, *self.box, self.layout)
        return genomes

    def stats(self, given: Stats = None) -> Stats:
        """Return the stats that a solution brought, or else the problem's first ones."""
        own, leaves = self.problem.init_stats(), jax.tree.leaves(given)
        if len(leaves) == len(jax.tree.leaves(own)):
            # A file keeps the leaves of a user's own container, but not its class.
            given = jax.tree.unflatten(jax.tree.structure(own), leaves)
        return jax.tree.map(with_fixed_dtype, given if leaves else own)

    def draw(self, key: Array) -> Array:
        """Return a starting genome."""
        params = promotion.call_users(self.problem.init, key)
        return self.inside(self.layout.flatten(as_params(params)))

    def sample(self, key: Array) -> Array:
        """Return an independent starting genome. A variable has one start, so it is drawn here."""
        genome = self.draw(key)
        if self.layout.variables is None:
            return genome
        anywhere = 2 * random.uniform(jax.random.fold_in(key, 1), genome.shape) - 1
        return jnp.where(self.layout.variables.mask(), anywhere.astype(genome.dtype), genome)

    def space(self, x0: Array, members: Array | None = None) -> Space:
        lower, upper = self.box or (None, None)
        return Space(
            x0,
            lower=lower,
            upper=upper,
            shapes=self.layout.shapes,
            sample=Partial(Task.sample, self) if self.facts.init_is_random else None,
            members=members,
            behavior_size=self.facts.behavior_size,
            num_objectives=len(self.signs),
            num_constraints=self.num_constraints,
            variables=self.layout.variables,
            stochastic=self.stochastic,
            treedef=self.layout.treedef,
            starts_trained=self.facts.starts_trained,
            starts_large=self.starts_large,
        )

    def members(self, rows: Any, center: Center | None = None) -> Members:
        """Return genomes `[n, dim]`, or else offsets from `center`, as a scorer takes them."""
        return Members(rows=rows, center=center, _box=self.box, _layout=self.layout)

    def asked(self, strategy: Strategy, state: State, population: Array) -> Members:
        """Return the members that the rows from a strategy's `ask` stand for."""
        if (center := strategy.low_rank_center(state)) is not None:
            center.require_fit(population, self.layout.shapes)
            return self.members(population, center)
        genomes = jax.vmap(strategy.genome, (None, 0))(state, population)
        if genomes.shape[1:] != (self.layout.dim,):
            raise ValueError(
                f"{type(strategy).__name__}.ask must give a population of shape "
                f"(pop_size, {self.layout.dim}), got {genomes.shape}."
            )
        return self.members(genomes)

    def scorer(self, in_turn: bool = False, are_whole: bool = False) -> ShardedScorer:
        """Return the problem's scorer, if it is compiled, for use inside a program."""
        return ShardedScorer(self.traced, self.mesh, in_turn, are_whole)

    def scores(self, evaluation: Evaluation) -> Scores:
        fitness = with_failures(self.flip(evaluation.value), evaluation.constraints)
        if not isinstance(fitness, np.ndarray):
            # Left free, XLA splits it like the population, and gathers it again for each reduction.
            fitness = placement.keep_whole(fitness, self.mesh)
        return Scores(fitness, evaluation.behavior, constraints=evaluation.constraints)


def one_for_each(stats: Stats, count: int) -> Stats:
    """Return `stats` with a leading axis, as `Scorer.repeat` takes them."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), stats)
