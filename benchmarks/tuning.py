"""Tuning scikit-learn models in 100 calls, beside Optuna's default sampler and random search.

python benchmarks/tuning.py
python benchmarks/tuning.py --task svr --first 1001 --seeds 40 --method CMAES --method GA

SurrogateCMAES's defaults were tuned on all three tasks, on seeds from 1,001 and below 10.
"""

import argparse
import functools
import json
import warnings
from pathlib import Path

import numpy as np
import optuna
from sklearn import datasets, metrics, preprocessing
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import SVR

import evojax_lab as el

CALLS = 100
FAILED = 1e3  # what every method gets for a fit that diverges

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
    "random": functools.partial(with_optuna, optuna.samplers.RandomSampler),
    "CMAES": functools.partial(with_ours, el.CMAES()),
    "SurrogateCMAES": functools.partial(with_ours, el.SurrogateCMAES()),
    "GA": functools.partial(with_ours, el.GA(pop_size=10)),
}


def losses(task, method, seed):
    """Return the loss of each call that a method made."""
    (fit, x0), found = TASKS[task], []

    def objective(settings):
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", UserWarning)  # of short fits, and of large batches
            try:
                loss = float(np.fmin(fit(**settings), FAILED))
            except ValueError as error:
                if "finite" not in str(error) and "NaN" not in str(error):
                    raise
                loss = FAILED
        found.append(loss)
        return loss

    METHODS[method](objective, x0, seed)
    assert len(found) <= CALLS
    return found


def ratio(own, other):
    """Return the ratio of two geometric means, and its 95% bootstrap interval."""
    rng = np.random.default_rng(0)
    a, b = (rng.choice(np.log(x), (10_000, len(x))).mean(axis=1) for x in (own, other))
    low, high = np.exp(np.quantile(a - b, [0.025, 0.975]))
    return f"{np.exp(np.log(own).mean() - np.log(other).mean()):.2f} ({low:.2f} to {high:.2f})"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=TASKS, default="digits")
    parser.add_argument("--method", choices=METHODS, action="append")
    parser.add_argument("--first", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--rows", type=Path, help="a file that keeps finished runs")
    args = parser.parse_args(arguments)
    optuna.logging.set_verbosity(optuna.logging.WARNING)

    lines = args.rows.read_text().splitlines() if args.rows and args.rows.exists() else []
    done = {tuple(key): found for *key, found in map(json.loads, lines)}
    best = {}
    for method in dict.fromkeys(["Optuna", "random", *(args.method or ["SurrogateCMAES"])]):
        keys = [(args.task, method, seed) for seed in range(args.first, args.first + args.seeds)]
        for key in (key for key in keys if key not in done):
            done[key] = losses(*key)
            if args.rows:
                with args.rows.open("a") as file:
                    print(json.dumps([*key, done[key]]), file=file)
        own = best[method] = [min(done[key]) for key in keys]
        print(
            f"{method}: median {np.median(own):.4f}, from {min(own):.4f} to {max(own):.4f}, "
            f"{np.mean([len(done[key]) for key in keys]):.0f} calls; "
            f"over Optuna's {ratio(own, best['Optuna'])}"
            + (f", over random {ratio(own, best['random'])}" if "random" in best else ""),
            flush=True,
        )
    means = {method: np.log(found).mean() for method, found in best.items()}
    return means["Optuna"] >= means[method] < means["random"]


def compare(first):
    return main(["--first", str(first + 10)])


if __name__ == "__main__":
    main()
