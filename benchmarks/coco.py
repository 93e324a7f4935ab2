"""Solvers side by side on a suite of COCO: the targets that each reaches within a budget of calls.

A solver is `solve(problem, seed)`. It minimises `problem(x)`, and may run for ever: the call that
spends the budget or reaches the last target raises `Finished`.
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import tempfile
from collections.abc import Sequence

import numpy as np
import tables

TARGETS = np.logspace(2, -8, 51)  # COCO's own, as distances to the optimal value
KEPT = pathlib.Path(os.environ.get("COCO_ROWS", "runs/coco"))
RATIO = (
    "our targets over the peer's"  # the heading of the column that `Experiment.compare` measures
)


class Finished(BaseException):
    """The run has nothing more to gain. No solver should take that for a failed call."""


class Problem:
    """One instance of a function, which counts every call, whatever it was for.

    Attributes:
        dim, x0, lower, upper: as COCO gives them.
        num_integers: how many of the first variables are integers.
        budget, calls: of the objective. Constraints are free, and only feasible points count.
        hits: the calls that it took to reach each target so far.
    """

    def __init__(self, suite, function, dim, instance, budget, targets=TARGETS):
        import cocoex

        options = f"dimensions: {dim} function_indices: {function}"
        self._suite = cocoex.Suite(suite, f"instances: {instance}", options)
        self._coco = coco = self._suite[0]
        self.dim, self.x0 = dim, coco.initial_solution
        self.lower, self.upper = coco.lower_bounds, coco.upper_bounds
        self.num_integers = coco.number_of_integer_variables
        self.num_constraints = coco.number_of_constraints
        self.budget, self.calls, self.hits = budget, 0, []
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            coco._best_parameter("print")  # COCO tells its optimum only through a file.
            self.optimum = coco(np.loadtxt("._bbob_problem_best_parameter.txt"))
        self._ahead = list(self.optimum + targets[::-1])

    def __call__(self, x):
        value = self._coco(x)
        self.calls += 1
        if value <= self._ahead[-1] and self._is_feasible(x):
            while self._ahead and value <= self._ahead[-1]:
                self._ahead.pop()
                self.hits.append(self.calls)
        if self.calls >= self.budget or not self._ahead:
            raise Finished
        return value

    def constraints(self, x):
        """Return `[num_constraints]`, satisfied where at most 0."""
        return self._coco.constraint(x)

    def _is_feasible(self, x):
        return not self.num_constraints or np.all(self.constraints(x) <= 0)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """Each of `functions` on each of `instances`. Tune on instances from 1,001; report from 1."""

    suite: str
    dim: int
    budget: int
    instances: Sequence[int]
    functions: Sequence[int] = range(1, 25)
    num_targets: int = len(TARGETS)

    def reached(self, solve, keep_as=None):
        """Return how many targets each run reached, `[functions, instances]`.

        With `keep_as`, each run is added to a file of that name as it ends, and never made again.
        """
        path = KEPT / f"{self.suite}-{self.dim}d-{self.budget}-{self.num_targets}-{keep_as}.jsonl"
        lines = path.read_text().splitlines() if keep_as and path.exists() else []
        hits = {(x["function"], x["instance"]): x["hits"] for x in map(json.loads, lines)}
        counts = np.zeros((len(self.functions), len(self.instances)), int)
        for j, instance in enumerate(self.instances):
            for i, function in enumerate(self.functions):
                if (found := hits.get((function, instance))) is None:
                    found = self._hits(solve, function, instance)
                    if keep_as:
                        _append(path, {"function": function, "instance": instance, "hits": found})
                counts[i, j] = len(found)
        return counts

    def compare(self, solvers):
        """Return a row that sets the solver "ours" beside the best of the others.

        The peers' runs are kept in `KEPT`, as they are slow and do not change with our code.
        """
        print(f"  {self.suite}, {self.dim}-D, {self.budget:,} calls; targets by function:")
        reached = {}
        for name, solve in solvers.items():
            reached[name] = self.reached(solve, keep_as=None if name == "ours" else name)
            print(f"    {name}:", *reached[name].sum(axis=1), flush=True)
        ours = reached.pop("ours")
        peer = max(reached, key=lambda name: reached[name].sum())
        return {
            "dimensions": self.dim,
            "calls": self.budget,
            "instances": len(self.instances),
            "best peer": peer,
            RATIO: ratio(ours, reached[peer]),
        }

    def _hits(self, solve, function, instance):
        targets = TARGETS[: self.num_targets]
        problem = Problem(self.suite, function, self.dim, instance, self.budget, targets)
        with contextlib.suppress(Finished):
            solve(problem, 100 * instance + function)
        return problem.hits


def ratio(ours, theirs):
    """Return the ratio of two totals of `Experiment.reached`, with its 95% interval.

    The functions are given, so the bootstrap draws each one's instances again, in pairs.
    """
    picks = np.random.default_rng(0).integers(ours.shape[1], size=(10_000, *ours.shape))

    def totals(counts):
        return np.take_along_axis(counts[None], picks, axis=2).sum(axis=(1, 2))

    low, high = np.percentile(totals(ours) / totals(theirs), [2.5, 97.5])
    return tables.interval(ours.sum() / theirs.sum(), low, high)


def ratios(rows):
    """Return the ratio of each row of `Experiment.compare`, without its interval."""
    return [row[RATIO]["value"] for row in rows]


def kept(name, seeds, solve):
    """Return `solve(seed)` for each seed, from a file of that name if it has been run before.

    It is for a peer's runs, which are slow and do not change with our code.
    """
    path = KEPT / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    found = json.loads(path.read_text()) if path.exists() else {}
    for seed in seeds:
        if str(seed) not in found:
            found[str(seed)] = solve(seed)
            path.write_text(json.dumps(found))
    return [found[str(seed)] for seed in seeds]


def _append(path, row):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")
