"""`minimize` beside Optuna's default, on scikit-learn models whose settings depend on each other.

python benchmarks/auto_tuning.py [--develop] [--seeds 20]

Each gets 100 calls. Auto's rules were developed on the tasks of `--develop`, on seeds from 1,001.
"""

import functools
import statistics
import warnings

import coco
import numpy as np
import optuna
import tables
import threadpoolctl
import typer
from sklearn import datasets, ensemble, linear_model, metrics, neighbors, svm, tree
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from tuning import CALLS, FAILED, RATIO, SCALERS, ratio

import evojax_lab as el


def log(lower, upper):
    return el.Real(lower, upper, log=True)


SCALER = el.Choice(list(SCALERS))
KERNEL = el.Choice(
    [
        {"kernel": "linear"},
        {"kernel": "rbf", "gamma": log(1e-5, 10)},
        {"kernel": "sigmoid", "gamma": log(1e-5, 10), "coef0": el.Real(-1, 1)},
        {
            "kernel": "poly",
            "gamma": log(1e-5, 10),
            "degree": el.Integer(2, 5),
            "coef0": el.Real(0, 2),
        },
    ]
)
SOLVER = el.Choice(
    [
        {"solver": "adam", "learning_rate_init": log(1e-5, 1), "beta_1": el.Real(0, 0.99)},
        {"solver": "sgd", "learning_rate_init": log(1e-5, 1), "momentum": el.Real(0, 0.99)},
    ]
)
NETWORK = {
    "scaler": SCALER,
    "solver": SOLVER,
    "hidden_layer_sizes": el.Integer(4, 64, log=True),
    "activation": el.Choice(["relu", "tanh", "logistic"]),
    "alpha": log(1e-6, 10),
}
MACHINE = {"scaler": SCALER, "kernel": KERNEL, "C": log(1e-3, 1e4), "epsilon": log(1e-3, 3)}
LINEAR = {
    "scaler": SCALER,
    "alpha": log(1e-7, 1),
    "penalty": el.Choice(
        [{"penalty": "l2"}, {"penalty": "l1"}, {"penalty": "elasticnet", "l1_ratio": el.Real(0, 1)}]
    ),
    "schedule": el.Choice(
        [
            {"learning_rate": "optimal"},
            {"learning_rate": "constant", "eta0": log(1e-5, 1)},
            {"learning_rate": "invscaling", "eta0": log(1e-5, 1), "power_t": el.Real(0.05, 1)},
        ]
    ),
}
FAMILY = {
    "scaler": SCALER,
    "model": el.Choice(
        [
            {"kind": "svm", "C": log(1e-3, 1e4), "gamma": log(1e-5, 10), "epsilon": log(1e-3, 3)},
            {"kind": "neighbors", "n_neighbors": el.Integer(1, 50, log=True), "p": el.Real(1, 2)},
            {"kind": "tree", "max_depth": el.Integer(1, 12), "ccp_alpha": log(1e-5, 1)},
            {"kind": "boosting", "learning_rate": log(0.01, 1), "max_depth": el.Integer(1, 6)},
        ]
    ),
}
KINDS = {
    "svm": functools.partial(svm.SVR, max_iter=3000),
    "neighbors": neighbors.KNeighborsRegressor,
    "tree": functools.partial(tree.DecisionTreeRegressor, random_state=0),
    "boosting": functools.partial(
        ensemble.GradientBoostingRegressor, n_estimators=15, random_state=0
    ),
}
DATA = {
    "friedman1": lambda: datasets.make_friedman1(450, n_features=6, noise=0.3, random_state=0),
    "friedman2": lambda: datasets.make_friedman2(450, noise=10, random_state=0),
    "friedman3": lambda: datasets.make_friedman3(450, noise=0.02, random_state=0),
    "diabetes": lambda: datasets.load_diabetes(return_X_y=True, scaled=False),
    "digits": lambda: datasets.load_digits(return_X_y=True),
    "cancer": lambda: datasets.load_breast_cancer(return_X_y=True),
}


def of_kind(kind, **settings):
    return KINDS[kind](**settings)


def short(model):
    return functools.partial(model, max_iter=10, random_state=0)


def sgd_classifier(**settings):
    return short(linear_model.SGDClassifier)(loss="log_loss", tol=None, **settings)


# name: (the data, what makes the model, its settings)
REPORTED = {
    "MLPClassifier": ("digits", short(MLPClassifier), NETWORK),
    "SGDClassifier": ("cancer", sgd_classifier, LINEAR),
    "four regressors": ("diabetes", of_kind, FAMILY),
}
DEVELOPED = {
    "SVR": ("friedman1", KINDS["svm"], MACHINE),
    "MLPRegressor": ("friedman2", short(MLPRegressor), NETWORK),
    "four regressors, friedman3": ("friedman3", of_kind, FAMILY),
}


@functools.cache
def examples(name, scaler):
    """Return training and validation inputs, and then their targets."""
    x, y = DATA[name]()
    if y.dtype.kind == "f":
        y = (y - y.mean()) / y.std()
    x, x_test, y, y_test = train_test_split(x, y, train_size=1 / 3, random_state=0)
    fitted = SCALERS[scaler]().fit(x)
    return fitted.transform(x), fitted.transform(x_test), y, y_test


def loss(data, make, chosen):
    settings = {}
    for name, value in chosen.items():
        settings |= value if isinstance(value, dict) else {name: value}
    x, x_test, y, y_test = examples(data, settings.pop("scaler"))
    try:
        model = make(**settings).fit(x, y)
        if y.dtype.kind == "f":
            return float(np.fmin(np.mean((model.predict(x_test) - y_test) ** 2), FAILED))
        return metrics.log_loss(y_test, model.predict_proba(x_test))
    except ValueError as error:
        if not any(word in str(error) for word in ("finite", "NaN", "overflow")):
            raise
        return FAILED


def suggested(trial, name, x):
    """Return a value for `x`, with a name of its own in Optuna for each variable of each option."""
    if isinstance(x, dict):
        return {key: suggested(trial, f"{name}.{key}", part) for key, part in x.items()}
    if isinstance(x, el.Choice):
        index = trial.suggest_categorical(name, range(len(x.options)))
        return suggested(trial, f"{name}.{index}", x.options[index])
    if isinstance(x, el.Integer):
        return trial.suggest_int(name, x.lower, x.upper, log=x.log)
    if isinstance(x, el.Real):
        return trial.suggest_float(name, x.lower, x.upper, log=x.log)
    return x


def with_optuna(objective, x0, seed):
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(lambda trial: objective(suggested(trial, "x", x0)), CALLS)
    return study.best_value


def with_ours(objective, x0, seed):
    options = {"max_calls": CALLS, "seed": seed, "show_progress": False}
    return el.minimize(objective, x0, **options).value


def compare(first, tasks=REPORTED, count=20):
    """The check is that our geometric mean over the tasks is within 1% of Optuna's, or better."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    seeds = range(first, first + count)
    rows = []
    for name, (data, make, x0) in tasks.items():
        objective = functools.partial(loss, data, make)
        peer = functools.partial(with_optuna, objective, x0)
        # The warnings are of fits that end before they converge.
        with threadpoolctl.threadpool_limits(1), warnings.catch_warnings(action="ignore"):
            theirs = coco.kept(f"optuna-{name}", seeds, peer)
            own = [with_ours(objective, x0, seed) for seed in seeds]
        rows.append(
            {
                "model": name,
                "data": data,
                "seeds": count,
                "our loss": tables.spread(own),
                "Optuna's": tables.spread(theirs),
                RATIO: ratio(own, theirs),
            }
        )
    return rows, statistics.geometric_mean(row[RATIO]["value"] for row in rows) <= 1.01


def main(develop: bool = False, seeds: int = 20):
    if develop:
        rows, is_reached = compare(1001, DEVELOPED, seeds)
    else:
        rows, is_reached = compare(0, REPORTED, seeds)
    print(tables.markdown(rows))
    raise typer.Exit(not is_reached)


if __name__ == "__main__":
    typer.run(main)
