import pickle

import numpy as np
import optuna
import pytest
from optuna.testing import pytest_samplers as optunas

import evojax_lab as el

pytestmark = pytest.mark.slow


def study_of(strategy=None, directions=("minimize",), **options):
    sampler = el.integrations.OptunaSampler(strategy or el.CMAES(), **{"seed": 0} | options)
    return optuna.create_study(sampler=sampler, directions=directions)


def mixed(trial):
    kind = trial.suggest_categorical("kind", ["a", None, 3])
    if kind == "a":
        trial.suggest_float("only_sometimes", 0, 1)
    if trial.number % 11 == 5:
        raise optuna.TrialPruned if trial.number % 2 else RuntimeError
    terms = (
        trial.suggest_float("rate", 1e-4, 1, log=True) * 100 - 1,
        trial.suggest_float("share", 0, 1, step=0.1) * 10 - 3,
        trial.suggest_int("width", 4, 40, step=4) / 4 - 3,
        trial.suggest_int("depth", 1, 16, log=True) - trial.suggest_int("fixed", 2, 2),
    )
    return (kind is not None) + sum(min(abs(x), 9) for x in terms)


def bowl(trial):
    return (trial.suggest_float("x", -5, 5) - 1) ** 2 + trial.suggest_float("y", -5, 5) ** 2


def test_it_tunes_every_kind_of_parameter_past_failed_and_pruned_trials():
    study = study_of(seed=1)
    study.optimize(mixed, n_trials=500, catch=RuntimeError)
    best = {"rate": 0.01, "share": 0.3, "width": 12, "depth": 2, "fixed": 2}
    found = study.best_params
    assert found.pop("kind") is None and found == pytest.approx(best, rel=0.03)


def test_a_seed_repeats_and_threads_and_copies_go_on():
    first, again, threaded = study_of(), study_of(), study_of()
    for study, jobs in (first, 1), (again, 1), (threaded, 4):
        study.optimize(bowl, n_trials=150, n_jobs=jobs)
    assert first.best_params == again.best_params
    assert max(first.best_value, threaded.best_value) < 0.01
    copy = pickle.loads(pickle.dumps(first))
    copy.optimize(bowl, n_trials=300)
    assert copy.best_value < first.best_value


def test_an_enqueued_trials_value_is_not_taken_for_one_of_ours():
    study = study_of()
    study.optimize(bowl, n_trials=3)
    study.enqueue_trial({"x": 1.0})
    study.optimize(bowl, n_trials=1)
    (search,) = study.sampler._searches.values()
    study.optimize(bowl, n_trials=1)
    told = [x for x in search._optimizer.trials if x.state == "complete"]
    assert len(told) == 4 and told[-1].params["x"] == 1
    for trial in told:
        assert trial.value == pytest.approx(bowl(optuna.trial.FixedTrial(trial.params)))


def test_a_new_study_of_an_old_name_gets_a_new_search_and_integers_may_be_wide():
    def total(trial):
        wide = trial.suggest_int("a", 1000, 10**7, log=True), trial.suggest_int("b", 0, 2**31)
        return wide[0] / 1e7 + wide[1] / 2**31

    sampler = el.integrations.OptunaSampler(el.CMAES(), seed=0)
    for direction, best in ("minimize", 0), ("maximize", 2):
        study = optuna.create_study(sampler=sampler, study_name="same", direction=direction)
        study.optimize(total, n_trials=200)
        assert study.best_value == pytest.approx(best, abs=0.05)
    study.optimize(lambda trial: trial.suggest_int("a", 1, 9, log=True), n_trials=1)
    assert 1 <= study.trials[-1].value <= 9


def test_constraints_and_maximising():
    study = study_of(directions=["maximize"], constraints_func=lambda x: [2 - x.params["x"]])
    study.optimize(lambda trial: -bowl(trial), n_trials=400)
    assert -1.01 < study.best_value <= -1


def test_several_directions_get_a_front():
    study = study_of(el.NSGA2(pop_size=12), ["minimize", "maximize"])
    study.optimize(lambda trial: (bowl(trial), trial.params["x"]), n_trials=200)
    assert sum(abs(x.params["y"]) < 0.3 and x.params["x"] > 0.9 for x in study.best_trials) > 20


def test_constraints_that_only_some_trials_set_steer_it():
    def objective(trial):
        value = bowl(trial)
        trial.set_constraint("right", 2 - trial.params["x"])
        if trial.number > 20:
            trial.set_constraint("up", 1 - trial.params["y"])
        return value

    study = study_of()
    study.optimize(objective, n_trials=400)
    assert np.median([x.value for x in study.trials[-30:]]) == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("turn", [1, 60])
def test_workers_and_later_sessions_go_on_with_one_search(turn):
    """With turns of one trial, three samplers take turns; with long turns, each is a new one."""
    study = study_of()
    samplers = [study_of().sampler for _ in range(3 if turn == 1 else 5)]
    for i in range(300 // turn):
        study.sampler = samplers[i % len(samplers)]
        study.optimize(bowl, n_trials=turn)
    assert study.best_value < 1e-5
    assert len({x.params["x"] for x in study.trials[:100]}) == 100


def test_a_much_narrower_range_is_searched_and_one_that_varies_is_covered():
    def objective(trial, reach):
        x = trial.suggest_float("x", -reach, reach)
        return (x - 0.3) ** 2 + (trial.suggest_float("y", x - 1, x + 1) - 0.5) ** 2

    study = study_of()
    study.optimize(lambda trial: objective(trial, 5), n_trials=5)
    study.optimize(lambda trial: objective(trial, 0.5), n_trials=250)
    (search,) = study.sampler._searches.values()
    assert search.ranges["x"].searched.high == 0.5 and study.best_value < 1e-3


def test_a_strategy_that_takes_no_foreign_points_runs():
    study = study_of(el.LowRankES(pop_size=4))
    study.optimize(bowl, n_trials=6)
    assert len({x.value for x in study.trials}) == 6


def test_only_a_seed_makes_two_studies_draw_alike():
    def first_value(seed):
        study = study_of(seed=seed)
        study.optimize(bowl, n_trials=1)
        return study.best_value

    assert first_value(None) != first_value(None) and first_value(3) == first_value(3)


@pytest.mark.parametrize(
    ("low", "high", "best"), [(-5, 0, 1), (0.5, 9, 0), (7, 9, 36), (0.99, 1.2, 0)]
)
def test_it_goes_on_in_a_range_that_has_changed(low, high, best):
    def objective(trial):
        return (trial.suggest_float("x", low, high) - 1) ** 2 + trial.suggest_float("y", -5, 5) ** 2

    study = study_of()
    study.optimize(bowl, n_trials=10)
    study.optimize(objective, n_trials=300)
    assert np.median([x.value for x in study.trials[-30:]]) == pytest.approx(best, abs=0.05)


def test_a_parameter_of_one_branch_is_tuned_under_hyperband():
    def objective(trial):
        value = trial.suggest_float("x", -5, 5) ** 2
        value += trial.suggest_float("y", -5, 5) ** 2 if trial.params["x"] < 2 else 9
        for step in range(9):
            trial.report(value, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    sampler, pruner = study_of().sampler, optuna.pruners.HyperbandPruner(1, 9)
    study = optuna.create_study(study_name="branch", sampler=sampler, pruner=pruner)
    study.optimize(objective, n_trials=200)
    assert study.best_value < 1e-3


class TestOptunasOwnChecks(
    optunas.BasicSamplerTestCase, optunas.RelativeSamplerTestCase, optunas.SingleOnlySamplerTestCase
):
    @pytest.fixture
    def sampler(self):
        return lambda: el.integrations.OptunaSampler(el.CMAES(), seed=0)


class TestOptunasOwnChecksOfSeveralObjectives(optunas.MultiObjectiveSamplerTestCase):
    @pytest.fixture
    def sampler(self):
        return lambda: el.integrations.OptunaSampler(el.NSGA2(), seed=0)
