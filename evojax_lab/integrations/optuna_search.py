"""The search of one Optuna study, which follows from the study's own trials.

Nothing but the study is stored. A process that meets trials that it did not propose, from an
earlier session, another worker or the user, adds them to its search in their order.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.optimizer.optimizer import Optimizer
from evojax_lab.engine.optimizer.search import TakesNoForeignPoints
from evojax_lab.engine.restarts import IPOP
from evojax_lab.integrations import optuna_spaces as spaces
from evojax_lab.integrations.optuna_spaces import Distributions


class Proposal(NamedTuple):
    id: int  # of the `Optimizer`'s trial
    params: dict[str, Any]  # as Optuna takes them


class StudySearch:
    """Keeps an `Optimizer` up to date with a study.

    Attributes:
        ranges: one for each parameter of any finished trial.
        proposals: those that are out, by Optuna's trial numbers.
    """

    def __init__(
        self, strategy: Strategy, restarts: IPOP | None, directions: Sequence[StudyDirection]
    ) -> None:
        self._strategy = strategy
        self._restarts = restarts
        self._directions = tuple(x.name.lower() for x in directions)
        self.ranges: dict[str, spaces.Range] = {}
        self.proposals: dict[int, Proposal] = {}
        self._constraints: set[str] = set()
        self._finished: list[FrozenTrial] = []  # in the order in which they were met
        self._unfinished: list[int] = []
        self._num_met = 0
        # The optimizer, what it was made for, and how many of the finished trials it knows.
        self._optimizer: Optimizer | None = None
        self._space: Distributions = {}
        self._constraint_names: list[str] = []
        self._num_learnt = 0

    def read(self, trials: Sequence[FrozenTrial]) -> None:
        """Note those of all the study's `trials` that have finished since the last time."""
        numbers = [*self._unfinished, *range(self._num_met, len(trials))]
        self._num_met = len(trials)
        self._unfinished = [i for i in numbers if not trials[i].state.is_finished()]
        for trial in (trials[i] for i in numbers if trials[i].state.is_finished()):
            self._finished.append(trial)
            self._constraints.update(trial.constraints)
            for name, distribution in trial.distributions.items():
                self.ranges.setdefault(name, spaces.Range(distribution)).follow(distribution)

    def propose(self, number: int, space: Distributions, seed: int) -> dict[str, Any]:
        """Return the params for the trial of that number. A new search would draw from `seed`."""
        names = sorted(self._constraints)
        if self._optimizer is None or (space, names) != (self._space, self._constraint_names):
            self._space = space
            self._constraint_names = names
            self._optimizer = self._new_optimizer(seed)
            self._num_learnt = 0
            self.proposals = {}
        while self._num_learnt < len(self._finished):
            self._num_learnt += 1
            self._learn(self._optimizer, self._finished[self._num_learnt - 1])
        (trial,) = self._optimizer.ask(1)
        params = {name: spaces.to_optuna(trial.params[name], space[name]) for name in space}
        self.proposals[number] = Proposal(trial.id, dict(params))
        return params

    def _new_optimizer(self, seed: int) -> Optimizer:
        x0 = {name: spaces.as_variable(x) for name, x in self._space.items()}
        start = self._best_point()
        return Optimizer(
            self._strategy,
            x0,
            direction=self._directions,
            seed=seed,
            init=None if start is None else x0 | start,
            restarts=self._restarts,
        )

    def _best_point(self) -> dict[str, Any] | None:
        """Return where to start, unless the middle of the ranges is the better guess."""
        complete = [x for x in self._finished if x.state == TrialState.COMPLETE]
        is_one_draw = len(complete) == 1 and "fixed_params" not in complete[0].system_attrs
        if len(self._directions) > 1 or not complete or is_one_draw:
            return None
        sign = 1 if self._directions == ("minimize",) else -1

        def standing(trial: FrozenTrial) -> tuple[float, float]:
            violation = sum(max(x, 0) for x in trial.constraints.values())
            return violation, sign * trial.values[0]

        points = map(self._point, sorted(complete, key=standing))
        return next(filter(None, points), None)

    def _point(self, trial: FrozenTrial) -> dict[str, Any]:
        """Return our values for those of the params that it has; none if any is out of range."""
        own = trial.params.keys() & self._space.keys()
        with contextlib.suppress(ValueError):
            return {name: spaces.from_optuna(trial.params[name], self._space[name]) for name in own}
        return {}

    def _learn(self, optimizer: Optimizer, trial: FrozenTrial) -> None:
        value: Any = None  # A trial that has failed or was pruned ranks last.
        if trial.state == TrialState.COMPLETE:
            value = trial.values if len(self._directions) > 1 else trial.values[0]
        # To Optuna, a constraint that a trial has not set holds.
        set_constraints = trial.constraints
        constraints = [set_constraints.get(name, 0.0) for name in self._constraint_names]
        proposal = self.proposals.pop(trial.number, None)
        if proposal and all(trial.params.get(k, x) == x for k, x in proposal.params.items()):
            optimizer.tell(proposal.id, value, constraints=constraints)
        elif point := self._point(trial):
            if len(point) < len(self._space):
                # What the trial never asked for had no effect. Any draw of the search's own will do
                # there, whereas one fixed value would teach it that the parameter must not vary.
                (draw,) = optimizer.ask(1)
                point = draw.params | point
            with contextlib.suppress(TakesNoForeignPoints):
                optimizer.add(point, value, constraints=constraints)
