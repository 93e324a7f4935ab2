"""The waits after a search: a `Solution`, files, tables and plots; and the command line.

`waits.py` times them, each in an empty folder. Where no library does the same work, the peer is the
bare call that the work comes down to.
"""

import os
import pathlib
import pickle
import subprocess
import sys
from functools import cache, partial

import flax.linen as nn
import jax
import numpy as np
import waits_searching as searching
from matplotlib.figure import Figure
from waits_searching import repeatedly

import evojax_lab as el

BATCH = 2500  # trials


class OwnNetwork(nn.Module):
    """A user's network, whose program a solution finds in another way than a built-in one's."""

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.tanh(nn.Dense(16)(x)))


@cache
def regressor(width):
    """Return a problem with a network of two hidden layers, and a solution of it."""
    x = np.random.default_rng(0).standard_normal((40, 30), np.float32)
    problem = el.SupervisedProblem(el.MLP((width, width)), x, x[:, :2], loss="mse")
    return problem, el.evolve(el.OpenES(pop_size=4), problem, generations=1).solution


@cache
def long_result(generations):
    return searching.function_run(6, 3, generations)()


@cache
def swept(seeds):
    return searching.sweep_run(seeds, generations=150)()


# A solution


def acting(kind):
    """The way from an observation in NumPy to an action in NumPy."""
    network = el.MLP() if kind == "MLP" else OwnNetwork()
    problem = el.GymnaxProblem("CartPole-v1", network)
    agent = el.evolve(el.OpenES(pop_size=16), problem, generations=1).solution
    observation = np.ones(4, np.float32)
    params = agent.params
    jitted = jax.jit(lambda params, x: agent.network.apply(params, x).argmax())
    return {
        "ours": partial(repeatedly, 500, agent, observation),
        "ours, by step": partial(repeatedly, 500, agent.step, None, observation),
        "bare jit": partial(repeatedly, 500, lambda x: np.asarray(jitted(params, x)), observation),
    }


def predicting(width, rows):
    _, solution = regressor(width)
    x = np.ones((rows, 30), np.float32)
    jitted = jax.jit(jax.vmap(solution.network.apply, (None, 0)))
    return {
        "ours": partial(repeatedly, 5, jax.vmap(solution), x),
        "bare jit": partial(repeatedly, 5, jitted, solution.params, x),
    }


def evaluating(width):
    problem, solution = regressor(width)
    return {"ours": partial(el.evaluate, problem, solution)}


# Files


def through_npz(arrays):
    """Write arrays so that they outlast a crash, as ours do, and read them again."""
    with open("bare.npz", "wb") as file:
        np.savez(file, *arrays)
        file.flush()
        os.fsync(file.fileno())
    with np.load("bare.npz") as file:
        return dict(file)


def solution_file(width):
    _, solution = regressor(width)

    def ours():
        solution.save("solution")
        el.load("solution")

    return {"ours": ours, "numpy": partial(through_npz, jax.tree.leaves(solution.params))}


def result_file(generations):
    result = long_result(generations)

    def ours():
        result.save("result")
        el.load_result("result")

    return {"ours": ours, "numpy": partial(through_npz, list(result.history.values()))}


def csv_file(generations):
    result = long_result(generations)
    table = np.column_stack(list(result.history.values()))
    return {
        "ours": partial(result.to_csv, "ours.csv"),
        "numpy": partial(np.savetxt, "bare.csv", table, fmt="%.9g", delimiter=","),
    }


@cache
def told_optimizer(trials):
    x0 = {f"x{i}": el.Real(0, 1) for i in range(8)}
    x0 |= {"depth": el.Integer(1, 12), "kind": el.Choice(["relu", "tanh", "gelu"])}
    optimizer = el.Optimizer(el.GA(pop_size=BATCH), x0, direction="minimize")
    for _ in range(trials // BATCH):
        for trial in optimizer.ask(BATCH):
            optimizer.tell(trial, trial.params["x0"] * trial.params["depth"])
    return optimizer


def saving_optimizer(trials):
    optimizer = told_optimizer(trials)
    listed = optimizer.trials
    return {
        "ours": partial(optimizer.save, "optimizer"),
        "pickle of the trials": lambda: pathlib.Path("bare").write_bytes(pickle.dumps(listed)),
    }


def loading_optimizer(trials):
    for save in saving_optimizer(trials).values():
        save()
    return {
        "ours": partial(el.Optimizer.load, "optimizer"),
        "pickle of the trials": lambda: len(pickle.loads(pathlib.Path("bare").read_bytes())),
    }


# Tables and plots


def summarizing(seeds):
    from scipy import stats

    values = [result.value for result in swept(seeds)]
    return {
        "ours": partial(el.summarize, swept(seeds)),
        "SciPy's bootstrap": partial(stats.bootstrap, [values], np.median, method="percentile"),
    }


def bare_figure(draw):
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    draw(figure.subplots())
    figure.savefig("bare.png", dpi=120)


def history_plot(generations):
    result = long_result(generations)

    def draw(axes):
        for name in ("best", "mean", "value"):
            axes.semilogy(result.history[name], label=name)
        axes.legend(loc="upper right")

    return {
        "ours": partial(el.plot.history, result, "ours.png"),
        "matplotlib": partial(bare_figure, draw),
    }


def sweep_plot(seeds):
    results = swept(seeds)

    def draw(axes):
        curves = [result.history["value"] for result in results]
        low, median, high = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
        axes.semilogy(median)
        axes.fill_between(np.arange(len(median)), low, high)

    return {
        "ours": partial(el.plot.sweep, results, "ours.png"),
        "matplotlib": partial(bare_figure, draw),
    }


def archive_plot(side, generations):
    elites = searching.archive_run(side, generations)().elites

    def draw(axes):
        image = np.full((side, side), np.nan)
        image[*elites.cell.T] = elites.value
        axes.figure.colorbar(axes.imshow(image))

    return {
        "ours": partial(el.plot.archive, elites, "ours.png"),
        "matplotlib": partial(bare_figure, draw),
    }


# The command line

BARE_IMPORTS = {"list": "typer", "run regression": "typer, jax, flax.linen, matplotlib.figure"}


def command(arguments):
    """A new process. The first keeps its compiled programs on disk for the later ones."""
    import matplotlib

    env = os.environ | {"EVOJAX_LAB_CACHE": "1", "XDG_CACHE_HOME": os.getcwd()}
    env["MPLCONFIGDIR"] = matplotlib.get_cachedir()  # It is not made to list the fonts again.

    def python(code, *words):
        subprocess.run(
            [sys.executable, "-c", code, *words], env=env, check=True, capture_output=True
        )

    return {
        "ours": partial(python, "from evojax_lab.cli import app; app()", *arguments.split()),
        "its imports alone": partial(python, f"import {BARE_IMPORTS[arguments]}"),
    }


# As in `waits_searching.py`.
WIDTH = "a 30-{0}-{0}-2 network"
GENERATIONS = "{:,} generations"
WAITS = {
    "solution-acting": (acting, "a step of CartPole, by {}", ("MLP",), ("your own network",)),
    "solution-predicting": (predicting, WIDTH + ", {1:,} rows", (20, 7), (1200, 900)),
    "solution-evaluating": (evaluating, WIDTH, (20,), (1200,)),
    "file-solution": (solution_file, WIDTH + ", saved and loaded", (20,), (1200,)),
    "file-result": (result_file, GENERATIONS + ", saved and loaded", (3000,), (120_000,)),
    "file-csv": (csv_file, GENERATIONS, (3000,), (120_000,)),
    "file-optimizer-save": (saving_optimizer, "{:,} trials", (2500,), (50_000,)),
    "file-optimizer-load": (loading_optimizer, "{:,} trials", (2500,), (50_000,)),
    "summarize": (summarizing, "{:,} seeds", (5,), (900,)),
    "plot-history": (history_plot, GENERATIONS, (3000,), (120_000,)),
    "plot-sweep": (sweep_plot, "{:,} seeds", (5,), (900,)),
    "plot-archive": (archive_plot, "{0} x {0} cells", (12, 100), (400, 300)),
    "command": (command, "evojax-lab {}", ("list",), ("run regression",)),
}
