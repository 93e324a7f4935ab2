"""A problem as the engine sees it: flat genomes go in, and fitness comes out."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial

from evojax_lab.accel import placement, plain, programs
from evojax_lab.accel.analysis import Facts, TracedProblem
from evojax_lab.accel.distributed import Processes
from evojax_lab.accel.host_scoring import DividedScorer
from evojax_lab.accel.scorers import ShardedScorer
from evojax_lab.core import bounds, devices, promotion, random
from evojax_lab.core.bounds import Bounds
from evojax_lab.core.factors import Center
from evojax_lab.core.genome import Layout, Params, as_params
from evojax_lab.core.node import is_traced, with_fixed_dtype
from evojax_lab.core.problem import Problem
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats, blank
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, State, Strategy, with_failures
from evojax_lab.core.types import Numbers
from evojax_lab.io.solution import Solution, on_device
from evojax_lab.policy.policy import Policy

T = TypeVar("T")

_HOST_COPIES = 3  # of a population that Python scores: on the device, on the host, and in the calls


@dataclasses.dataclass(kw_only=True, eq=False)
class PythonSide:
    """The Python objects behind a bound problem, which no compiled program sees.

    Attributes:
        problem, scorer, policy: the user's own.
        divided_scorer: calls a `scorer` that is not compiled, and counts its calls.
        chosen_mesh: the devices that the user chose, of which the problem may use only one.
        why_one_device: the reason for that, if so.
        may_fuse: whether the GPU kernel has passed its check; None until it is checked.
    """

    problem: Problem
    scorer: Scorer
    policy: Policy | None
    divided_scorer: DividedScorer
    processes: Processes
    fallback: plain.Fallback
    programs: programs.Programs
    chosen_mesh: Mesh
    why_one_device: str
    may_fuse: bool | None = None

    def revalidate_cache(self) -> None:
        """Have a scorer that remembers values test them, as the objective may have changed.

        By the contract of `Scorer.restore`, that call is what starts both remembering and testing.
        """
        self.scorer.restore(self.scorer.save())


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["traced", "box"],
    meta_fields=[
        "signs",
        "stochastic",
        "mesh",
        "behavior_size",
        "num_constraints",
        "starts_large",
        "starts_small",
    ],
    drop_fields=["python"],
)
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class BoundProblem:
    """A problem with its flattening, bounds, direction and devices. `binding.bind` makes one.

    It is a pytree, so compiled programs take it as an argument.

    Attributes:
        traced: the problem's arrays, and what tracing it has told.
        box: the bounds on a genome, if there are any.
        signs: for each objective, the factor that turns a value into a fitness.
        stochastic: whether a winner's value must be measured again, on fresh keys.
        mesh: the devices that its programs run on.
        behavior_size, num_constraints: the lengths of what scoring gives. For a scorer on the host
            they may be known only after its first success.
        starts_large, starts_small: whether the default sigma follows such numbers in the start.
        python: left out when the pytree is flattened, so that no cached program keeps a user's
            objects alive. Inside a program it is None.
    """

    traced: TracedProblem
    box: Bounds | None
    signs: tuple[int, ...]
    stochastic: bool
    mesh: Mesh
    behavior_size: int | None
    num_constraints: int
    starts_large: bool = False
    starts_small: bool = False
    python: PythonSide = None  # type: ignore[assignment]

    def replace(self, **changes: Any) -> "BoundProblem":
        return dataclasses.replace(self, **changes)

    @property
    def facts(self) -> Facts:
        return self.traced.static.facts

    @property
    def layout(self) -> Layout:
        return self.facts.layout

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape of one member's value."""
        return (len(self.signs),) if len(self.signs) > 1 else ()

    @property
    def has_large_genomes(self) -> bool:
        return programs.has_large_genomes(self.layout)

    # Pure functions, which compiled programs call.

    def inside(self, genomes: Any) -> Array:
        """Map genomes into the bounds."""
        return genomes if self.box is None else bounds.mirror(genomes, *self.box)

    def flip(self, x: Numbers) -> Any:
        """Turn values into fitness, or back."""
        return x * np.reshape(self.signs, self.value_shape).astype(x.dtype)

    def stats(self, given: Stats = None) -> Stats:
        """Return the stats that a solution brought, or else the problem's first ones."""
        own = self.traced.get().init_stats()
        leaves = jax.tree.leaves(given)
        if len(leaves) == len(jax.tree.leaves(own)):
            # A file keeps the leaves of a user's own container, but not its class.
            given = jax.tree.unflatten(jax.tree.structure(own), leaves)
        return jax.tree.map(with_fixed_dtype, given if leaves else own)

    def update_stats(self, stats: Stats, observed: Any) -> Stats:
        updated = promotion.call_users(self.traced.get().update_stats, stats, observed)
        if self.facts.is_compiled:
            return updated
        # What was observed on the host is float64, and must not widen the stats.
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), updated, stats)

    def draw(self, key: Array) -> Array:
        """Return a starting genome."""
        params = promotion.call_users(self.traced.get().init, key)
        return self.inside(self.layout.flatten(as_params(params)))

    def sample(self, key: Array) -> Array:
        """Return an independent starting genome. A variable has one start, so it is drawn here."""
        genome = self.draw(key)
        if self.layout.variables is None:
            return genome
        anywhere = 2 * random.uniform(jax.random.fold_in(key, 1), genome.shape) - 1
        return jnp.where(self.layout.variables.mask(), anywhere.astype(genome.dtype), genome)

    def space(self, x0: Array, members: Array | None = None) -> Space:
        """Return what a strategy may know of the problem."""
        lower, upper = self.box or (None, None)
        return Space(
            x0,
            lower=lower,
            upper=upper,
            shapes=self.layout.shapes,
            sample=Partial(BoundProblem.sample, self) if self.facts.init_is_random else None,
            members=members,
            behavior_size=self.behavior_size,
            num_objectives=len(self.signs),
            num_constraints=self.num_constraints,
            variables=self.layout.variables,
            stochastic=self.stochastic,
            treedef=self.layout.treedef,
            starts_trained=self.facts.starts_trained,
            starts_large=self.starts_large,
            starts_small=self.starts_small,
        )

    def members(self, rows: Numbers, center: Center | None = None) -> Members:
        """Return genomes `[n, dim]`, or else offsets from `center`, as a scorer takes them."""
        return Members(rows=rows, center=center, _box=self.box, _layout=self.layout)

    def members_inside(self, genomes: Numbers) -> Members:
        """As `members`, for genomes that are inside the bounds already."""
        return Members(rows=genomes, center=None, _box=None, _layout=self.layout)

    def members_asked(self, strategy: Strategy, state: State, population: Array) -> Members:
        """Return the members that the rows from a strategy's `ask` stand for."""
        center = strategy.low_rank_center(state)
        if center is not None:
            center.require_fit(population, self.layout.shapes)
            return self.members(population, center)
        genomes = jax.vmap(strategy.genome, (None, 0))(state, population)
        if genomes.shape[1:] != (self.layout.dim,):
            raise ValueError(
                f"{type(strategy).__name__}.ask must give a population of shape "
                f"(pop_size, {self.layout.dim}), got {genomes.shape}."
            )
        return self.members(genomes)

    def for_scorer(self, members: Members) -> Members:
        """Return members as the scorer takes them. One on the host gets whole genomes."""
        if self.facts.is_compiled or self.facts.maps_members:
            return members
        genomes = members.genomes().astype(self.layout.dtype)
        devices.require_memory(
            f"Handing {len(genomes)} whole members to a scorer on the host",
            _HOST_COPIES * devices.size_in_bytes(genomes),
            "Lower pop_size, or write the objective in JAX.",
        )
        return members.replace(rows=genomes, center=None, _box=None)

    def scorer(self, in_turn: bool = False, are_whole: bool = False) -> ShardedScorer:
        """Return the problem's scorer, if it is compiled, for use inside a program."""
        return ShardedScorer(self.traced, self.mesh, in_turn, are_whole)

    def unscored(self, count: int, xp: ModuleType) -> Evaluation:
        """Return the evaluation of so many members before any is scored, which is all NaN."""
        evaluation = blank((count,), self.value_shape, self.num_constraints, xp)
        if not self.behavior_size:
            return evaluation
        return evaluation._replace(behavior=xp.full((count, self.behavior_size), np.nan))

    def scores(self, evaluation: Evaluation) -> Scores:
        """Turn what a scorer gave into what a strategy takes."""
        fitness = with_failures(self.flip(evaluation.value), evaluation.constraints)
        if not isinstance(fitness, np.ndarray):
            # Left free, XLA splits it like the population, and gathers it again for each reduction.
            fitness = placement.keep_whole(fitness, self.mesh)
        return Scores(fitness, evaluation.behavior, constraints=evaluation.constraints)

    # Functions for Python to call. They need the `host`, and compile what they must.

    def call(self, fn: Callable[..., T], *args: Any) -> T:
        """Return `fn(self, *args)`, compiled."""
        if is_traced((self, args)):
            return self.python.programs(fn, self, *args)
        with programs.outside_trace(()):
            return self.python.programs(fn, self, *placement.as_arguments(args, self.mesh))

    def starting_space(self, seed: int) -> Space:
        """Return the space around the genome that a run with this seed starts from."""
        return self.space(self.call(_draw, random.stream_key(seed, random.Stream.PARAMS)))

    def score(
        self, key: Array, rows: Any, center: Center | None, stats: Stats, generation: Any = None
    ) -> tuple[Scores, Stats]:
        """Score genomes, or offsets from `center`, and update the stats with what they observed.

        With a `generation` they are scored as in the search, and without as in validation.
        """
        given = key, rows, center, stats, generation
        if self.facts.is_compiled and is_traced((self, given)):
            return self.call(score_rows, *given)
        if self.facts.is_compiled:
            problem = self.with_gpu_kernel(lambda: self.call(_scorer_arguments, *given))
            return problem.call(_score_inputs, *given)
        members, stats = self.call(_for_host, rows, center, stats)
        if is_traced((key, members)):
            raise TypeError(
                f"A {type(self.python.problem).__name__} runs plain Python, so it cannot be scored "
                "under jit, scan or vmap. Call the evaluator from an ordinary loop."
            )
        evaluation = self.python.divided_scorer(key, members.replace(generation=generation), stats)
        return self.scores(evaluation), self.python.problem.update_stats(stats, evaluation.observed)

    def repeat(self, keys: Array, genomes: Any, stats: Stats) -> Evaluation:
        """Return the values and constraints `[keys, n, ...]` of genomes that share their stats."""
        if self.facts.is_compiled:
            return jax.tree.map(np.asarray, self.call(_repeat, keys, genomes, stats))
        members, stats = jax.device_get(self.call(_for_host, genomes, None, stats))
        return self.python.divided_scorer.repeat(keys, members, one_for_each(stats, len(members)))

    def mean_scores(self, keys: np.ndarray, genomes: Numbers, stats: Stats) -> Scores:
        """Return the means over the keys `[n, 2]` on which each member succeeds, or else NaN."""
        totals: dict[str, Any] = collections.defaultdict(float)
        counts: dict[str, Any] = collections.defaultdict(int)
        for key in keys:
            scores, _ = self.score(random.as_key(key), genomes, None, stats)
            for name, x in vars(jax.device_get(scores)).items():
                if x is not None:
                    totals[name] += np.where(np.isfinite(x), x.astype(float), 0)
                    counts[name] += np.isfinite(x)
        with np.errstate(invalid="ignore"):
            return Scores(**{name: totals[name] / counts[name] for name in totals})

    def with_gpu_kernel(self, first: Callable[[], tuple[Array, Members, Stats]]) -> "BoundProblem":
        """Let rollouts use the GPU kernel, if it matches XLA on the members that `first` gives."""
        if not (self.facts.has_rollout and placement.is_gpu(self.mesh)):
            return self

        def passes() -> bool:
            if plain.is_on():
                return False
            from evojax_lab.accel import kernel_trial

            return kernel_trial.passes(self.traced, first, self.mesh.local_devices)

        if self.python.may_fuse is None:
            self.python.may_fuse = self.python.fallback.attempt(passes)
        return self._with_kernel if self.python.may_fuse else self

    @functools.cached_property
    def _with_kernel(self) -> "BoundProblem":
        return self.replace(traced=self.traced.replace(may_fuse=True))

    def genomes(self, params: Params, name: str) -> np.ndarray:
        """Return a user's candidate, or a stack of them, as `[n, dim]`."""
        genomes = self.layout.read(params, name)
        if self.box is not None:
            bounds.check_inside(name, genomes, *self.box, self.layout)
        return genomes

    def solution(self, genomes: Any, stats: Stats, may_share: bool = False) -> Solution:
        """Return a genome `[dim]` inside the bounds, or a stack of them, as it is scored.

        With `may_share`, the caller promises that the genome's memory never changes.
        """
        rows = np.asarray(genomes)
        is_stack = rows.ndim == 2
        if self.layout.variables is not None:
            stacked = self._typed_params(np.atleast_2d(rows))
            params = stacked if is_stack else self.layout.member(stacked, 0)
            return Solution(params, on_device(stats), self.python.policy, self.layout)
        is_on_device = self.facts.is_compiled or self.facts.maps_members
        is_shareable = may_share and not rows.flags.writeable and rows.dtype == np.float32
        if is_on_device and self.has_large_genomes and is_shareable:
            # On a CPU, this copies none of the rows.
            params = self.layout.from_leaves(jax.device_put(self.layout.split(rows)))
        elif is_on_device:
            params = on_device(self.layout.unflatten(rows))
        else:
            stacked = self._host_params(np.atleast_2d(rows))
            params = stacked if is_stack else jax.tree.map(lambda x: x[0], stacked)
        return Solution(params, on_device(stats), self.python.policy)

    def _host_params(self, genomes: np.ndarray) -> Params:
        return self.python.scorer.params(self.members_inside(genomes.copy()))

    def _typed_params(self, genomes: np.ndarray) -> Params:
        """Return stacked params with variables, in NumPy."""
        if not self.facts.is_compiled:
            return self._host_params(genomes)
        # The device decodes the genes, so that they round as they did when they were scored. The
        # stack is padded to a power of four, so that a few programs serve all sizes.
        count, dim = genomes.shape
        padded_count = 4 ** math.ceil(math.log(count or 1, 4))
        decoded = self.call(_decoded, np.resize(genomes, (padded_count, dim)))
        decoded = jax.tree.map(lambda x: np.asarray(x)[:count], decoded)
        return self.layout.with_options(decoded, genomes)


def one_for_each(stats: Stats, count: int) -> Stats:
    """Return `stats` with a leading axis, as `Scorer.repeat` takes them."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), stats)


# The programs behind the functions for Python.


def score_rows(problem: BoundProblem, *given: Any, are_whole: bool = False) -> tuple[Scores, Stats]:
    key, members, stats = _scorer_arguments(problem, *given)
    evaluation = problem.scorer(are_whole=are_whole)(key, members, stats)
    return problem.scores(evaluation), problem.update_stats(stats, evaluation.observed)


def _score_inputs(problem: BoundProblem, *given: Any) -> tuple[Scores, Stats]:
    """As `score_rows`, for a program of its own, whose inputs are whole on every device."""
    return score_rows(problem, *given, are_whole=True)


def _scorer_arguments(
    problem: BoundProblem,
    key: Array,
    rows: Array,
    center: Center | None,
    stats: Stats,
    generation: Array | None = None,
) -> tuple[Array, Members, Stats]:
    members = problem.members(rows, center).replace(generation=generation)
    return key, members, problem.stats(stats)


def _repeat(problem: BoundProblem, keys: Array, genomes: Array, stats: Stats) -> Evaluation:
    stats = one_for_each(problem.stats(stats), len(genomes))
    return problem.scorer().repeat(keys, problem.members(genomes), stats)


def _for_host(
    problem: BoundProblem, rows: Array, center: Center | None, stats: Stats
) -> tuple[Members, Stats]:
    return problem.for_scorer(problem.members(rows, center)), problem.stats(stats)


def _draw(problem: BoundProblem, root: Array) -> Array:
    return problem.draw(random.as_key(root))


def _decoded(problem: BoundProblem, genomes: Array) -> Params:
    return problem.layout.unflatten(genomes)
