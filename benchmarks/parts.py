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
    others: list[str]  # the libraries that are timed beside ours
    # "higher" or "lower": which result is better. None where all run to one target, or do one job.
    better: str | None
    titles: dict[str, str]  # by the names of the workloads


def family(others, better, workloads):
    """Return a part whose workloads are named by their titles."""
    return Part(others, better, {name: name for name in workloads})


def apart(others, better, titles):
    """Return a part for each workload, so that each has a process and a peak memory of its own."""
    return {name: Part(others, better, {name: title}) for name, title in titles.items()}


def each_size(kind, title):
    sizes = {"": "1,024", "-10k": "10,240", "-100k": "102,400"}
    return {kind + suffix: f"{members} {title}" for suffix, members in sizes.items()}


ON_A_CPU = {
    "training": family(EVOSAX, None, training.WORKLOADS),
    "layers": family(EVOSAX, "higher", policies.LAYERS),
    "sizes": family(EVOSAX, "higher", policies.SIZES),
    "strategies": family(["evosax"], None, strategies.TO_A_TARGET),
    "host": family(["pycma", "cmaes"], None, interfaces.TO_A_TARGET),
    **apart(["evosax", *PYCMA], None, {"cmaes-100": "CMAES, 100 x 100, to 1e-6"}),
    **apart(PYCMA, None, {"cmaes-1000": "CMAES, 24 x 1,000, to 400"}),
    **apart(["optuna"], "lower", {"optuna": "An Optuna trial of 8 floats"}),
    **apart(
        ["pycma", "cmaes"],
        None,
        {
            "first-run": "A new process to 1e-6, 10-D",
            "first-run-again": "A second process to 1e-6, 10-D",
        },
    ),
    **apart(EVOSAX, None, {"solve": "CartPole, 16 units, by a GA"}),
    **apart(["evosax"], None, {"solve-again": "CartPole, 16 units, by a GA, a second process"}),
    **apart(["pyribs", "qdax"], "higher", {"map-elites": "MAP-Elites, 540 x 100"}),
    **apart(["pyribs"], "higher", {"cma-mae": "CMA-MAE, 540 x 100"}),
    **apart(
        ["pymoo"],
        "higher",
        {"nsga2": "NSGA-II, 100 members", "nsga2-1000": "NSGA-II, 1,000 members"},
    ),
    **apart(["neat", "neat-pool"], "higher", {"neat": "NEAT, for each step of CartPole"}),
    **apart(
        ["plain", "bare", *ENVPOOL],
        None,
        {"swimmer": "Swimmer", "hopper": "Hopper", "half-cheetah": "HalfCheetah"},
    ),
    **apart(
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
    "other-sizes": family(EVOSAX, "higher", policies.OTHER_SIZES),
    "networks": family(["scan"], "higher", policies.OTHER_NETWORKS),
    **apart(EVOSAX, "lower", {"openes": "OpenES, 256 x 100,000"}),
    **apart(["evosax"], "lower", {"low-rank": "LowRankES, 256 members of 784-256-10"}),
    **apart([], None, {"million": "LowRankES, 4,096 members of a million weights"}),
    **apart(["evosax"], None, {"accuracy": "MNIST to 88%, 784-256-10"}),
    **apart(["inference", "pytorch"], None, {"language": "SmolLM2-135M, 32 members"}),
    "meta": family(EVOSAX, "lower", meta.WORKLOADS),
    **apart(["singles"], "lower", {"sweep": "A sweep of 32 seeds"}),
    **apart(["one-device"], "higher", {"devices": "1,024 episodes, on both cores"}),
    **apart(["own-environment", "own-problem"], "higher", {"own": "1,024 episodes, by gymnax"}),
    "scaling": Part(
        [], None, each_size("random", "random members") | each_size("full", "members that balance")
    ),
}

# A GPU needs larger work and longer runs, or it would time little but their start.
ONLY_FOR_A_GPU = {
    **apart(
        [*EVOSAX, "no-kernel"],
        "higher",
        {
            "full-65k": "CartPole, 65,536 members that balance",
            "random-65k": "CartPole, 65,536 random members",
        },
    ),
    **apart(EVOSAX, "higher", {"queued-65k": "CartPole, 65,536 that balance, 8 calls queued"}),
    **apart(
        EVOSAX,
        "lower",
        {
            "openes-long": "OpenES, 256 x 100,000, in a run of 2,000",
            "openes-4096": "OpenES, 4,096 x 100,000",
            "cmaes-1024": "CMAES, 1,024 x 1,000",
        },
    ),
    "small-long": family(["evosax"], "lower", strategies.SMALL_LONG_RUNS),
    "large-long": family(["evosax"], "lower", strategies.LARGE_LONG_RUNS),
}
PARTS = ON_A_CPU | ONLY_FOR_A_GPU
