"""Shares a generation's episodes out among workers, and gathers their scores."""

import concurrent.futures as futures
import contextlib
import functools
import math
import operator
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from evojax_lab.core import devices, metrics
from evojax_lab.core.errors import EvolutionError
from evojax_lab.core.random import as_key
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats
from evojax_lab.problems.envs.env_params import merged
from evojax_lab.problems.envs.gymnasium import exporting, pool, trial, waves, worker
from evojax_lab.problems.envs.gymnasium.parcel import Parcel
from evojax_lab.problems.envs.gymnasium.worker import Episode, Job, Outcome

T = TypeVar("T")

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2
_LEAST_SECONDS = 0.02  # of a job; sending one takes about a millisecond
# A job takes this much of one worker's share of the episodes that are left. Smaller jobs would end
# more evenly, but each calls the policy as often as its longest episode has steps.
_JOB_FRACTION = 0.8
_MAX_WIDTH = 16  # More environments in a worker would spare little.
_WEIGHTS_IN_CACHE = 2**17


class GymnasiumScorer(Scorer):
    """Scores a `GymnasiumProblem`. An episode's result is the same whichever worker plays it."""

    def __init__(self, problem: Any) -> None:
        self._problem = problem
        self.behavior_size = problem._behavior_size
        self._executor, self._workers = _workers(problem.executor)
        where = f"{self._workers} worker process(es)" if self._executor is None else "the executor"
        self.summary = (
            f"Episodes run on {where}, each of which steps several environments together."
        )
        self._seconds = math.inf  # of the last episodes
        self._are_even = False  # whether those were of about one length
        self.restore({})

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        """The environment or the policy may have been edited, so both are sent anew."""
        self._simulator: Any = None
        self._exported: Any = None

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        stats = jax.tree.map(lambda x: np.broadcast_to(x, (len(members), *np.shape(x))), stats)
        return jax.tree.map(lambda x: x[0], self._score(key, members, stats))

    def repeat(self, keys: Array, members: Members, stats: Stats) -> np.ndarray:
        return self._score(keys, members, stats).value

    def job(self, keys: Array, members: Members, stats: Stats) -> Job:
        """Return every episode `[keys, members, episodes]`, for `_simulator` to be filled in."""
        problem = self._problem
        count = len(members)
        policy = problem.policy
        if not jax.tree.leaves(stats):
            stats = jax.tree.map(lambda x: np.stack([x] * count), policy.init_stats())
        weights = members.params(), stats
        if self._exported is None:
            width = problem._num_envs or int(
                np.clip(_WEIGHTS_IN_CACHE // members.rows.shape[1], 1, _MAX_WIDTH)
            )
            self._exported = exporting.exported(policy, weights, problem._observation, width)
        is_search = members.generation is not None
        problem = problem.in_search(int(members.generation)) if is_search else problem
        episodes = []
        for key in np.asarray(jax.random.key_data(keys)).reshape(-1, 2):
            starts = [start(problem, key, i) for i in range(problem.episodes)]
            episodes += [Episode(member, *x) for member in range(count) for x in starts]
        leaves = [np.asarray(x) for x in jax.tree.leaves(weights)]
        return Job(None, self._exported, leaves, episodes, is_search)

    def _score(self, keys: Array, members: Members, stats: Stats) -> Evaluation:
        job = self.job(keys, members, stats)
        began = time.perf_counter()
        outcomes = self._play(job)
        shape = len(members), self._problem.episodes

        def on_grid(x: Any) -> np.ndarray:
            """Return an entry for each episode as `[keys, members, episodes, ...]`."""
            return np.reshape(x, (len(x) // math.prod(shape), *shape, *np.shape(x[0])))

        *columns, measured = zip(*outcomes, strict=True)
        total, steps, behavior, observed = map(on_grid, columns)
        means = jax.tree.map(
            lambda x: metrics.mean(on_grid(x), np, axis=2), metrics.stacked(measured)
        )
        busy = min(self._workers, len(outcomes))
        self._seconds = (time.perf_counter() - began) * busy / len(outcomes)
        self._are_even = steps.min() == steps.max()
        return Evaluation(
            total.mean(axis=2),
            behavior.mean(axis=2) if self.behavior_size else None,
            exporting.moments(self._problem.policy, observed),
            steps=steps.sum(axis=2),
            metrics=means,
        )

    def _play(self, whole: Job) -> list[Outcome]:
        if self._simulator is None:
            self._simulator = self._tried_simulator(whole)
        whole = whole._replace(simulator=self._simulator)
        jobs = [_part(whole, share) for share in self._shares(len(whole.episodes))]
        return [outcome for outcomes in self._run(worker.play, jobs) for outcome in outcomes]

    def _tried_simulator(self, job: Job) -> worker.Simulator | Parcel:
        """Return the simulator as workers get it, once one of them has tried it out."""
        simulator, pack = self._problem._simulator()
        is_inline = self._executor is None and not pool.can_start_processes()
        is_here = is_inline or isinstance(self._executor, futures.ThreadPoolExecutor)
        sent = simulator if is_here else _packed(pack)
        first = _part(job._replace(simulator=sent), slice(1))
        (findings,) = self._run(trial.examine, [first])
        trial.require_sound(findings, first, original=None if is_here else simulator)
        return sent

    def _run(self, task: Callable[[Job], T], jobs: list[Job]) -> list[T]:
        """Return what `task` gives for each job. A signal's handler may raise during the wait."""
        executor = self._executor
        if executor is None and pool.can_start_processes():
            variables = dict(os.environ) | pool.VARIABLES
            surroundings = worker.Surroundings(os.getcwd(), list(sys.path), variables)
            task = functools.partial(surroundings.call, task)
            executor = pool.shared(self._workers)
        sent: list[futures.Future[T]] = []
        try:
            if executor is None:
                return [task(job) for job in jobs]
            sent.extend(executor.submit(task, job) for job in jobs)
            return _results(sent)
        except BaseException as error:
            self._abandon(sent, error)
            if isinstance(error, Exception):
                raise _explained(error) from error
            raise

    def _abandon(self, sent: list[futures.Future[T]], error: BaseException) -> None:
        """Stop the jobs that are left. One that hangs would keep the process from ever exiting."""
        if self._executor is not None:
            for future in sent:
                future.cancel()
            return
        is_fatal = isinstance(error, futures.BrokenExecutor) or not isinstance(error, Exception)
        # Workers take seconds to replace, so after an ordinary error they get a moment to finish.
        if is_fatal or futures.wait(sent, _GRACE_SECONDS).not_done:
            pool.discard(self._workers)

    def _shares(self, count: int) -> Iterator[slice]:
        """Yield jobs that shrink, so that workers end together (Polychronopoulos and Kuck 1987)."""
        least = math.ceil(_LEAST_SECONDS / self._seconds) or 1
        start = 0
        even = math.ceil(count / self._workers)
        while start < count:
            guided = math.ceil(_JOB_FRACTION * (count - start) / self._workers)
            size = even if self._are_even else min(max(guided, least), even)
            size = least if self._workers == math.inf else size
            yield slice(start, start + size)
            start += size


class VectorScorer(GymnasiumScorer):
    """Scores in this process, as a vector environment shares out its work in its own way."""

    def __init__(self, problem: Any) -> None:
        super().__init__(problem)
        self.summary = (
            f"Episodes run in this process, {problem._num_envs} at a time in a vector environment."
        )

    def _play(self, whole: Job) -> list[Outcome]:
        with waves.IN_USE:
            if self._simulator is None:
                self._simulator = self._tried_simulator(whole)
            try:
                return waves.play(whole._replace(simulator=self._simulator))
            except Exception as error:
                raise _explained(error) from error

    def _tried_simulator(self, job: Job) -> worker.Simulator:
        simulator, _ = self._problem._simulator()
        with simulator.environment() as batch:
            follows_seeds = batch.follows_seeds()
        # The trial would take the random stream of any other simulator for state that it keeps.
        if follows_seeds:
            first = job._replace(simulator=simulator)
            trial.require_sound(trial.examine(first), first, original=None)
        return simulator


def _packed(pack: Callable[[], Parcel]) -> Parcel:
    pool.discard_outdated()
    try:
        return pack()
    except Exception as error:
        raise TypeError(
            f"The environment cannot be sent to worker processes ({error}). Pass a factory "
            "that opens its files and connections itself; or keep it in this process, with "
            "executor=concurrent.futures.ThreadPoolExecutor(1)."
        ) from error


def _results(sent: list[futures.Future[T]]) -> list[T]:
    """Wait for jobs, and raise the first error, even while an earlier job still runs.

    The wait is in short spells: Python runs a signal's handler only when this thread wakes, and
    the system may have given the signal to another thread.
    """
    for future in sent:
        while not future.done():
            with contextlib.suppress(TimeoutError):
                future.result(_POLL_SECONDS)
            for finished in filter(operator.methodcaller("done"), sent):
                finished.result()
    return [future.result() for future in sent]


def _workers(executor: Any) -> tuple[Any, Any]:
    """Return the executor to use, None for the shared pool, and how many workers it has."""
    if executor is None:
        return None, devices.num_cores()
    size = getattr(executor, "_max_workers", math.inf)
    context = getattr(executor, "_mp_context", None)
    # A fork of a process that runs JAX cannot run JAX, so as many of ours stand in.
    return None if context and context.get_start_method() == "fork" else executor, size


def start(problem: Any, key: np.ndarray, episode: int) -> tuple[int, np.ndarray, dict[str, Any]]:
    """Return an episode's seed, the key of its policy, and its `env_params`."""
    words = np.random.SeedSequence(key.tolist(), spawn_key=(episode,)).generate_state(5)
    is_drawn = any(map(callable, problem._layers))
    changes = merged(problem._drawn(as_key(words[3:]) if is_drawn else None))

    def plain(x: Any) -> Any:
        return x if not isinstance(x, jax.Array) else np.array(x) if x.ndim else x.item()

    return int(words[0] >> 1), words[1:3], jax.tree.map(plain, changes)


def _part(job: Job, share: slice) -> Job:
    """Return some of the episodes, with only the members that play them."""
    episodes = job.episodes[share]
    members, places = np.unique([x.member for x in episodes], return_inverse=True)
    episodes = [x._replace(member=i) for x, i in zip(episodes, places.tolist(), strict=True)]
    return job._replace(weights=[x[members] for x in job.weights], episodes=episodes)


def _explained(error: Exception) -> EvolutionError:
    if isinstance(error, futures.BrokenExecutor) or "Killed" in type(error).__name__:
        return EvolutionError(
            "A worker process died while it played an episode: the simulator crashed, or was "
            "killed for want of memory. To find the cause, play in this process, with "
            f"executor=concurrent.futures.ThreadPoolExecutor(1). The executor says: {error}"
        )
    return EvolutionError(f"{type(error).__name__}: {error}\nThis came from playing an episode.")
