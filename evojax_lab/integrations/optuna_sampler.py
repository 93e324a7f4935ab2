"""A strategy as one of Optuna's samplers."""

import math
import secrets
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from evojax_lab.core import checks
from evojax_lab.core.errors import needs_extra
from evojax_lab.core.random import key_type
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.restarts import IPOP, check_restarts

with needs_extra("optuna", "OptunaSampler"):
    import optuna

from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

from evojax_lab.integrations import optuna_spaces as spaces
from evojax_lab.integrations.optuna_search import StudySearch
from evojax_lab.integrations.optuna_spaces import Distributions


class OptunaSampler(optuna.samplers.BaseSampler):
    """Samples with a strategy, for `optuna.create_study(sampler=)`.

    Every finished trial of the study informs the search, whoever proposed it, so a study that is
    loaded again goes on. A parameter is drawn at random until a finished trial has shown it. A
    trial that fails or is pruned ranks last, and those of `trial.set_constraint` steer the search.

    Args:
        strategy: such as `CMAES()`, or `NSGA2()` for several directions.
        seed: makes a study repeat. By default each sampler draws its own.
        restarts: as in `evolve`.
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
        seed: int | None = None,
        restarts: IPOP | None = None,
        constraints_func: Callable[[FrozenTrial], Sequence[float]] | None = None,
    ) -> None:
        checks.instance("strategy", strategy, Strategy, "CMAES()")
        check_restarts(restarts, strategy)
        checks.takes("constraints_func", constraints_func, "trial")
        if strategy.traits().needs_behavior:
            raise ValueError(
                f"{type(strategy).__name__} needs behaviours, which Optuna's trials do not have. "
                "Use an Optimizer, and pass behavior= to its tell."
            )
        self._strategy = strategy
        self._restarts = restarts
        self._constraints = constraints_func
        self._seed = secrets.randbits(64) if seed is None else checks.count("seed", seed, minimum=0)
        self._searches: dict[Any, StudySearch] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        """Optuna's users pickle their studies. The copy rebuilds its searches from the trials."""
        return vars(self) | {"_searches": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        with self._lock:
            ranges = self._search(study).ranges
            searched = {name: ranges[name].searched for name in sorted(ranges)}
        return {name: x for name, x in searched.items() if not x.single()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: Distributions
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        with self._lock:
            return self._search(study).propose(trial.number, search_space, self._seed_for(trial))

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """Optuna asks for a parameter that is new, or whose range does not hold our proposal."""
        with self._lock:
            proposal = self._search(study).proposals.get(trial.number)
        is_range = not isinstance(param_distribution, CategoricalDistribution)
        if is_range and proposal and param_name in proposal.params:
            # As at any bound, the search takes the mirror image's value for that of its own point.
            value = spaces.reflected(proposal.params[param_name], param_distribution)
            proposal.params[param_name] = value
            return value
        sampler = optuna.samplers.RandomSampler(self._seed_for(trial, param_name))
        return sampler.sample_independent(study, trial, param_name, param_distribution)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        if state != TrialState.COMPLETE or self._constraints is None:
            return
        limits = [float(x) for x in self._constraints(trial)]
        if any(map(math.isnan, limits)):
            raise ValueError(f"constraints_func gave {limits}. Give infinity in place of NaN.")
        # Optuna's own samplers keep them in this attribute, which `trial.constraints` reads.
        study._storage.set_trial_system_attr(trial._trial_id, "constraints", limits)

    def _seed_for(self, trial: FrozenTrial, name: str = "") -> int:
        """Workers that share a study, and even a seed, draw differently: their trials differ."""
        entropy = self._seed, trial.number, zlib.crc32(name.encode())
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def _search(self, study: Study) -> StudySearch:
        """Return the study's search, which has read all trials that have finished."""
        # Under `HyperbandPruner`, `study` is a view whose own method gives one bracket's trials.
        trials = Study.get_trials(study, deepcopy=False)
        # A notebook makes new studies under an old name, so their first trials tell them apart.
        key = study.study_name, trials[0].datetime_start if trials else None
        if key not in self._searches:
            self._require_directions(len(study.directions))
            self._searches[key] = StudySearch(self._strategy, self._restarts, study.directions)
        self._searches[key].read(trials)
        return self._searches[key]

    def _require_directions(self, count: int) -> None:
        """Have a strategy for one objective refuse several, before any trial is spent."""
        if count > 1:
            space = Space(np.zeros(2), num_objectives=count)
            jax.eval_shape(self._strategy.init, key_type(), space)
