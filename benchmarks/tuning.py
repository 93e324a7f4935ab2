"""Tuning scikit-learn models in 100 calls, beside Optuna's default sampler and random search.

python benchmarks/tuning.py
python benchmarks/tuning.py --task svr --first 1001 --seeds 40 --method CMAES --method GA

SurrogateCMAES's defaults were tuned on all three tasks, on seeds from 1,001 and below 10.
At so few calls, expect Optuna to be some percent better than SurrogateCMAES alone.
"""

import functools
import warnings
from typing import Annotated

import numpy as np
import optuna
import tables
import typer
from sklearn import datasets, metrics, preprocessing
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import SVR

import evojax_lab as el

CALLS = 100
FAILED = 1e3  # what every method gets for a fit that diverges
RATIO = "over Optuna's"  # the heading of the column that `ratio` fills

SCALERS = {
    "none": preprocessing.FunctionTransformer,
    "standard": preprocessing.StandardScaler,
    "minmax": preprocessing.MinMaxScaler,
}
# No variable has a start, so no method is told more than the ranges.
NETWORK = {
    "scaler": el.Choice(list(SCALERS)),
    "layers": el.Integer(1, 4),
    "width": el.Integer(4, 128, log=True),
    "activation": el.Choice(["relu", "tanh", "logistic"]),
    "solver": el.Choice(["adam", "sgd"]),
    "batch_size": el.Integer(32, 256, log=True),
    "learning_rate_init": el.Real(1e-5, 1, log=True),
    "alpha": el.Real(1e-6, 10, log=True),
}
MACHINE = {
    "scaler": el.Choice(list(SCALERS)),
    "kernel": el.Choice(["rbf", "poly", "sigmoid"]),
    "degree": el.Integer(1, 5),
    "C": el.Real(1e-3, 1e4, log=True),
    "gamma": el.Real(1e-5, 10, log=True),
    "epsilon": el.Real(1e-3, 3, log=True),
    "coef0": el.Real(0, 2),
}


@functools.cache
def examples(name, scaler):
    """Return training and validation inputs, and then their targets."""
    if name == "digits":
        x, y = datasets.load_digits(return_X_y=True)
    else:
        x, y = datasets.make_friedman1(450, n_features=6, noise=0.3, random_state=0)
        x, y = x * [1, 2, 4, 1, 2, 4], (y - y.mean()) / y.std()
    size = 900 if name == "digits" else 150
    x, x_test, y, y_test = train_test_split(x, y, train_size=size, random_state=0)
    fitted = SCALERS[scaler]().fit(x)
    return fitted.transform(x), fitted.transform(x_test), y, y_test


def network(kind, layers, width, **settings):
    return kind(hidden_layer_sizes=(width,) * layers, max_iter=10, random_state=0, **settings)


def digits(scaler, **settings):
    x, x_test, y, y_test = examples("digits", scaler)
    model = network(MLPClassifier, **settings).fit(x, y)
    return metrics.log_loss(y_test, model.predict_proba(x_test))


def regression(make, scaler, **settings):
    x, x_test, y, y_test = examples("friedman", scaler)
    return np.mean((make(**settings).fit(x, y).predict(x_test) - y_test) ** 2)


TASKS = {
    "digits": (digits, NETWORK),
    "regressor": (functools.partial(regression, functools.partial(network, MLPRegressor)), NETWORK),
    "svr": (functools.partial(regression, functools.partial(SVR, max_iter=5000)), MACHINE),
}


def with_optuna(sampler, objective, x0, seed):
    def suggested(trial, name, x):
        if isinstance(x, el.Choice):
            return trial.suggest_categorical(name, x.options)
        suggest = trial.suggest_int if isinstance(x, el.Integer) else trial.suggest_float
        return suggest(name, x.lower, x.upper, log=x.log)

    study = optuna.create_study(sampler=sampler(seed=seed))
    study.optimize(
        lambda trial: objective({k: suggested(trial, k, x) for k, x in x0.items()}), CALLS
    )


def with_ours(strategy, objective, x0, seed):
    problem = el.HostProblem(objective, x0, direction="minimize")
    el.evolve(strategy, problem, max_calls=CALLS, seed=seed, show_progress=False)


METHODS = {
    "Optuna": functools.partial(with_optuna, optuna.samplers.TPESampler),
    "Random search": functools.partial(with_optuna, optuna.samplers.RandomSampler),
    "CMAES": functools.partial(with_ours, el.CMAES()),
    "SurrogateCMAES": functools.partial(with_ours, el.SurrogateCMAES()),
    "GA": functools.partial(with_ours, el.GA(pop_size=10)),
}


def best_loss(task, method, seed):
    """Return the lowest loss among the calls that a method made."""
    fit, x0 = TASKS[task]
    losses = []

    def objective(settings):
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", UserWarning)  # of short fits, and of large batches
            try:
                loss = float(np.fmin(fit(**settings), FAILED))
            except ValueError as error:
                if "finite" not in str(error) and "NaN" not in str(error):
                    raise
                loss = FAILED
        losses.append(loss)
        return loss

    METHODS[method](objective, x0, seed)
    assert len(losses) <= CALLS
    return min(losses)


def ratio(own, other):
    """Return the ratio of two geometric means, with its 95% bootstrap interval."""
    rng = np.random.default_rng(0)

    def resampled_means(logs):
        return rng.choice(logs, (10_000, len(logs))).mean(axis=1)

    own = np.log(own)
    other = np.log(other)
    low, high = np.quantile(resampled_means(own) - resampled_means(other), [0.025, 0.975])
    return tables.interval(*np.exp([own.mean() - other.mean(), low, high]))


def beside_peers(task, methods, seeds):
    """The check is that the last method is no worse than Optuna, and better than random search."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    losses = {
        method: [best_loss(task, method, seed) for seed in seeds]
        for method in ["Optuna", "Random search", *methods]
    }
    rows = [
        {
            "method": method,
            "seeds": len(seeds),
            "best loss": tables.spread(found),
            RATIO: None if method == "Optuna" else ratio(found, losses["Optuna"]),
        }
        for method, found in losses.items()
    ]
    means = {method: np.log(found).mean() for method, found in losses.items()}
    own = means[methods[-1]]
    return rows, own <= means["Optuna"] and own < means["Random search"]


def compare(first):
    return beside_peers("digits", ["SurrogateCMAES"], range(first + 10, first + 20))


def main(
    task: Annotated[str, typer.Option(help=f"One of {list(TASKS)}.")] = "digits",
    method: Annotated[list[str] | None, typer.Option(help=f"Any of {list(METHODS)}.")] = None,
    first: int = 10,
    seeds: int = 10,
):
    rows, _ = beside_peers(task, method or ["SurrogateCMAES"], range(first, first + seeds))
    print(tables.markdown(rows))


if __name__ == "__main__":
    typer.run(main)
