"""The parts of the scoreboard: which work is timed, and beside which libraries."""

import importlib.util
from typing import NamedTuple

import interfaces
import meta
import policies
import strategies
import training

LABELS = {
    "ours": "evojax_lab",
    "evosax": "evosax",
    "sharded": "evosax, sharded by hand",
    "pycma": "pycma",
    "pycma-serial": "pycma, one BLAS thread",
    "cmaes": "cmaes",
    "optuna": "Optuna's CmaEsSampler",
    "pyribs": "pyribs",
    "qdax": "QDax",
    "pymoo": "pymoo",
    "neat": "neat-python",
    "neat-pool": "neat-python, in parallel",
    "plain": "a plain loop",
    "scan": "a plain vmap of a scan",
    "bare": "the bare simulator",
    "envpool": "ours, on EnvPool",
    "inference": "ours, only answering",
    "pytorch": "transformers, only answering",
    "singles": "ours, one run after another",
    "own-environment": "ours, a user's Environment",
    "own-problem": "ours, a user's Problem",
    "one-device": "ours, on one device",
    "no-kernel": "ours, without the fused kernel",
}
EVOSAX = ["evosax", "sharded"]
PYCMA = ["pycma", "pycma-serial"]
ENVPOOL = ["envpool"] if importlib.util.find_spec("envpool") else []


class Part(NamedTuple):
    titles: dict[str, str]  # by the names of the workloads
    others: list[str]  # the libraries that are timed beside ours
    # "higher" or "lower": which result is better. None where all run to one target, or do one job.
    better: str | None = None


def family(workloads, others, better=None):
    """Return a part whose workloads are named by their titles."""
    return Part({name: name for name in workloads}, others, better)


def singles(others, better, titles):
    """Return a part for each workload, so that each has a process and a peak memory of its own."""
    return {name: Part({name: title}, others, better) for name, title in titles.items()}


def each_size(kind, title):
    sizes = {"": "1,024", "-10k": "10,240", "-100k": "102,400"}
    return {kind + suffix: f"{members} {title}" for suffix, members in sizes.items()}


ON_A_CPU = {
    "training": family(training.WORKLOADS, EVOSAX, "higher"),
    "layers": family(policies.LAYERS, EVOSAX, "higher"),
    "sizes": family(policies.SIZES, EVOSAX, "higher"),
    "strategies": family(strategies.TO_A_TARGET, ["evosax"]),
    "host": family(interfaces.TO_A_TARGET, ["pycma", "cmaes"]),
    **singles(["evosax", *PYCMA], None, {"cmaes-100": "CMAES, 100 x 100, to 1e-6"}),
    **singles(PYCMA, None, {"cmaes-1000": "CMAES, 24 x 1,000, to 400"}),
    **singles(["optuna"], "lower", {"optuna": "An Optuna trial of 8 floats"}),
    **singles(
        ["pycma"],
        None,
        {
            "first-run": "A new process to 1e-6, 10-D",
            "first-run-again": "A second process to 1e-6, 10-D",
        },
    ),
    **singles(EVOSAX, None, {"solve": "CartPole, 16 units, by a GA"}),
    **singles(["evosax"], None, {"solve-again": "CartPole, 16 units, by a GA, a second process"}),
    **singles(["pyribs", "qdax"], "higher", {"map-elites": "MAP-Elites, 540 x 100"}),
    **singles(["pyribs"], "higher", {"cma-mae": "CMA-MAE, 540 x 100"}),
    **singles(
        ["pymoo"],
        "higher",
        {"nsga2": "NSGA-II, 100 members", "nsga2-1000": "NSGA-II, 1,000 members"},
    ),
    **singles(["neat", "neat-pool"], "higher", {"neat": "NEAT, for each step of CartPole"}),
    **singles(
        ["plain", "bare", *ENVPOOL],
        None,
        {"swimmer": "Swimmer", "hopper": "Hopper", "half-cheetah": "HalfCheetah"},
    ),
    **singles(
        EVOSAX,
        "higher",
        {
            "full": "CartPole, 1,024 members that balance",
            "random": "CartPole, 1,024 random members",
            "acrobot": "Acrobot, 256 members",
            "breakout": "Breakout, 256 random CNNs",
            "brax": "Brax's inverted pendulum, 128 members",
            "playground": "Playground's cart-pole, 128 members",
        },
    ),
    "other-sizes": family(policies.OTHER_SIZES, EVOSAX, "higher"),
    "networks": family(policies.OTHER_NETWORKS, ["scan"], "higher"),
    **singles(EVOSAX, "lower", {"openes": "OpenES, 256 x 100,000"}),
    **singles(["evosax"], "lower", {"low-rank": "LowRankES, 256 members of 784-256-10"}),
    **singles([], None, {"million": "LowRankES, 4,096 members of a million weights"}),
    **singles(["evosax"], None, {"accuracy": "MNIST to 88%, 784-256-10"}),
    **singles(["inference", "pytorch"], None, {"language": "SmolLM2-135M, 32 members"}),
    "meta": family(meta.WORKLOADS, EVOSAX, "lower"),
    **singles(["singles"], "lower", {"sweep": "A sweep of 32 seeds"}),
    **singles(["one-device"], "higher", {"devices": "1,024 episodes, on both cores"}),
    **singles(["own-environment", "own-problem"], "higher", {"own": "1,024 episodes, by gymnax"}),
    "scaling": Part(
        each_size("random", "random members") | each_size("full", "members that balance"), []
    ),
}

# A GPU needs larger work and longer runs, or it would time little but their start.
ONLY_FOR_A_GPU = {
    **singles(
        [*EVOSAX, "no-kernel"],
        "higher",
        {
            "full-65k": "CartPole, 65,536 members that balance",
            "random-65k": "CartPole, 65,536 random members",
        },
    ),
    **singles(EVOSAX, "higher", {"queued-65k": "CartPole, 65,536 that balance, 8 calls queued"}),
    **singles(
        EVOSAX,
        "lower",
        {
            "openes-long": "OpenES, 256 x 100,000, in a run of 2,000",
            "openes-4096": "OpenES, 4,096 x 100,000",
            "cmaes-1024": "CMAES, 1,024 x 1,000",
            "low-rank-long": "LowRankES, 256 members of 784-256-10, in a run of 1,000",
        },
    ),
    **singles([], None, {"million-long": "LowRankES, 4,096 of a million weights, in a run of 50"}),
    "small-long": family(strategies.SMALL_LONG_RUNS, ["evosax"], "lower"),
    "large-long": family(strategies.LARGE_LONG_RUNS, ["evosax"], "lower"),
}
PARTS = ON_A_CPU | ONLY_FOR_A_GPU
