"""What each process of `test_hosts.py` runs. It prints its findings as JSON."""

import json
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
        return np.sum(x**2) if len(calls) < 40 or not me else 1 / 0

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
    own = error_of(lambda: saved(generations=25, devices=jax.local_devices())) if me else "Orbax"
    yield "own", "Orbax" in own
    plane = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize", behavior=abs)
    result = el.evolve(el.NoveltySearch(el.SimpleES(pop_size=20)), plane, generations=1)
    if me == 0:  # What one process does alone must not wait for the other.
        el.plot.novelty(plane, result, f"{folder}/novelty.png")
        el.plot.landscape(plane, result, f"{folder}/plane.png", resolution=4)
    yield "host", el.evolve(GA, host, generations=2).value
    yield "calls", len(calls)
    yield "crash", error_of(lambda: el.evolve(GA, host, generations=9))
    try:
        saved(
            generations=99, callback=lambda _: signal.raise_signal(signal.SIGTERM) if me else None
        )
    except SystemExit as error:
        yield "exit", error.code


if __name__ == "__main__":
    address, me, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    jax.distributed.initialize(
        address, 2, me, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    print(json.dumps(dict(findings(me, folder))))
