"""A strategy as one of Optuna's samplers."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from evojax_lab.core import checks
from evojax_lab.core.constraints import violation
from evojax_lab.core.errors import warn
from evojax_lab.core.problem import signs
from evojax_lab.core.strategy import Strategy
from evojax_lab.core.variables import Choice, Integer, Real, Variable
from evojax_lab.engine.optimizer.optimizer import Optimizer
from evojax_lab.engine.restarts import IPOP, check_restarts

try:
    import optuna
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'OptunaSampler needs Optuna. Run pip install "evojax-lab[optuna]".', name="optuna"
    ) from error

from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

Distributions = dict[str, BaseDistribution]

_MAX_INTEGER = 10**5  # A wider one is a float that is rounded, as genes may not resolve it.


@dataclasses.dataclass
class _Search:
    """The search of one study, over the parameters that all its complete trials have."""

    shared: Any = dataclasses.field(default_factory=optuna.search_space.IntersectionSearchSpace)
    space: Distributions = dataclasses.field(default_factory=dict)
    optimizer: Any = None
    asked: dict[int, Any] = dataclasses.field(default_factory=dict)  # by Optuna's trial numbers


class OptunaSampler(optuna.samplers.BaseSampler):
    """Samples with a strategy, for `optuna.create_study(sampler=)`.

    The first trial, which shows the parameters, is drawn at random, as is any parameter that some
    trials lack. A trial that fails or is pruned ranks last. The search lives in this process; on a
    study that has trials already, it starts from the best.

    Args:
        strategy: such as `CMAES()`, or `NSGA2()` for several directions.
        seed, restarts: as in `evolve`.
        constraints_func: `trial -> numbers`, satisfied where all are at most 0, as in Optuna's own.

    >>> import optuna
    >>> study = optuna.create_study(sampler=el.integrations.OptunaSampler(el.CMAES()))
    >>> study.optimize(lambda trial: abs(trial.suggest_int("n", 1, 9) - 3), n_trials=10)
    >>> study.best_params
    {'n': 3}
    """

    def __init__(
        self,
        strategy: Strategy,
        *,
        seed: int = 0,
        restarts: IPOP | None = None,
        constraints_func: Callable[[FrozenTrial], Sequence[float]] | None = None,
    ) -> None:
        checks.instance("strategy", strategy, Strategy, "CMAES()")
        check_restarts(restarts, strategy)
        self._strategy, self._restarts, self._constraints = strategy, restarts, constraints_func
        self._seed = checks.count("seed", seed, minimum=0)
        self._random = optuna.samplers.RandomSampler(self._seed % 2**32)
        self._searches: dict[Any, _Search] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        """Optuna's users pickle their studies. The copy starts anew, from the best trial."""
        return vars(self) | {"_searches": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def reseed_rng(self) -> None:
        self._random.reseed_rng()

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        with self._lock:
            shared = self._search(study).shared.calculate(study)
        return {name: x for name, x in shared.items() if not x.single()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: Distributions
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        with self._lock:
            search = self._search(study)
            if search.space != search_space:
                search.optimizer = self._optimizer(study, trial, search_space)
                search.space, search.asked = search_space, {}
            (own,) = search.optimizer.ask(1)
            params = {name: _for_optuna(own.params[name], x) for name, x in search_space.items()}
            search.asked[trial.number] = own.id, params
        return params

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        done = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        if done and done[-1].distributions.get(param_name) not in (None, param_distribution):
            warn(
                f"The range of {param_name!r} has changed within this study, so it is drawn at "
                "random from now on. Begin a new study, and enqueue the best trial."
            )
        return self._random.sample_independent(study, trial, param_name, param_distribution)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        value: Any = values if state == TrialState.COMPLETE else None
        limits = None
        if value is not None and self._constraints is not None:
            # By this attribute, `study.best_trial` knows which trials are feasible.
            limits = [float(x) for x in self._constraints(trial)]
            study._storage.set_trial_system_attr(trial._trial_id, "constraints", limits)
        with self._lock:
            search = self._search(study)
            number, params = search.asked.pop(trial.number, (None, {}))
            # An enqueued trial has params of its own, and says nothing about ours.
            given = {name: trial.params.get(name, x) for name, x in params.items()}
            if number is not None and given == params:
                value = value[0] if value is not None and len(value) == 1 else value
                search.optimizer.tell(number, value, constraints=limits)

    def _search(self, study: Study) -> _Search:
        """A notebook makes new studies under an old name, so their first trials tell them apart."""
        first = next(iter(study.get_trials(deepcopy=False)), None)
        return self._searches.setdefault(
            (study.study_name, first and first.datetime_start), _Search()
        )

    def _optimizer(self, study: Study, trial: FrozenTrial, space: Distributions) -> Optimizer:
        directions, init = tuple(x.name.lower() for x in study.directions), None
        done = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        # One random trial is a worse start than the middle of the ranges.
        if len(directions) == 1 and (len(done) > 1 or "fixed_params" in done[0].system_attrs):
            (sign,) = signs(directions)

            def standing(x: Any) -> tuple[float, float]:
                return violation(np.array(x.system_attrs.get("constraints", ()))), -sign * x.value

            best = min(done, key=standing).params
            init = {name: _from_optuna(best[name], x) for name, x in space.items()}
        return Optimizer(
            self._strategy,
            {name: _variable(x) for name, x in space.items()},
            direction=directions,
            seed=self._seed + trial.number,  # Workers that share a study must not all draw alike.
            init=init,
            restarts=self._restarts,
        )


def _variable(x: Any) -> Variable:
    if isinstance(x, CategoricalDistribution):
        return Choice(range(len(x.choices)))
    if x.step is None:
        return Real(x.low, x.high, log=x.log)
    lower, upper = (x.low, x.high) if x.log else (0, round((x.high - x.low) / x.step))
    return (Integer if upper <= _MAX_INTEGER else Real)(lower, upper, log=x.log)


def _for_optuna(value: Any, x: Any) -> Any:
    if isinstance(x, CategoricalDistribution):
        return x.choices[value]
    if x.step is None:
        return value
    return round(value) if x.log else min(x.low + round(value) * x.step, x.high)


def _from_optuna(value: Any, x: Any) -> Any:
    if isinstance(x, CategoricalDistribution):
        return int(x.to_internal_repr(value))
    value = min(max(value, x.low), x.high)  # An enqueued one may lie outside.
    return round((value - x.low) / x.step) if x.step and not x.log else value
