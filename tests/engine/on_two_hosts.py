"""What each process of `test_hosts.py` runs. It prints its findings as JSON."""

import json
import os
import signal
import sys

import jax
import numpy as np

import evojax_lab as el

GA = el.GA(pop_size=21)


def findings(me, folder):
    from tests.helpers import Landscape  # That module starts JAX.

    def error_of(fn):
        try:
            fn()
        except (ValueError, el.EvolutionError) as error:
            return str(error)

    def saved(**options):
        return el.evolve(GA, Landscape(), checkpoint_dir=folder, **options)

    def on_host(x):
        calls.append(x)
        return np.sum(x**2) if len(calls) < limit or not me else 1 / 0

    def terminate(result):
        if me:
            os.kill(os.getpid(), signal.SIGTERM)

    def exit_code(**options):
        try:
            el.evolve(GA, Landscape(), generations=99, callback=terminate, **options)
        except SystemExit as error:
            return error.code

    # First, while JAX's own handler of SIGTERM is still in place.
    unsaved_exit, limit = exit_code(), 35
    calls, stopped = [], saved(generations=99, callback=lambda _: me == 1, show_progress=True)
    resumed, host = saved(generations=25), el.HostProblem(on_host, [1, 2], direction="minimize")
    yield "stopped", stopped.generations
    yield "devices", resumed.hardware
    yield "resumed", resumed.history["mean"].tolist()
    yield "evaluated", float(el.evaluate(Landscape(), resumed)[0])
    yield "timed", el.evolve(GA, Landscape(), max_seconds=0.05 + me).generations
    yield "sweep", [x.value for x in el.sweep(GA, Landscape(), seeds=3, generations=5)]
    yield "seeds", error_of(lambda: el.evolve(GA, Landscape(), generations=1, seed=me))
    yield "count", error_of(lambda: el.evolve(GA, Landscape(), generations=1, devices=1))
    own = {"checkpoint_dir": f"{folder}/own_{me}", "devices": jax.local_devices()}
    yield "own", el.evolve(GA, Landscape(), generations=2, **own).generations
    plane = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize", behavior=abs)
    result = el.evolve(el.NoveltySearch(el.SimpleES(pop_size=20)), plane, generations=1)
    if me == 0:  # What one process does alone must not wait for the other.
        el.plot.novelty(plane, result, f"{folder}/novelty.png")
        el.plot.landscape(plane, result, f"{folder}/plane.png", resolution=4)
    yield "host", el.evolve(GA, host, generations=2).value
    yield "calls", len(calls)
    options = {"generations": 9, "checkpoint_dir": f"{folder}/host"}
    calls.clear()
    yield "crash", error_of(lambda: el.evolve(GA, host, **options))
    finished, limit = {tuple(x) for x in calls[: limit - 1 if me else None]}, np.inf
    calls.clear()
    el.evolve(GA, host, **options)
    yield "repeated", len(finished & {tuple(x) for x in calls}) <= 1  # The incumbent.
    yield "exit", exit_code(checkpoint_dir=folder)
    yield "unsaved exit", unsaved_exit


if __name__ == "__main__":
    address, me, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    jax.distributed.initialize(
        address, 2, me, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    print(json.dumps(dict(findings(me, folder))))
