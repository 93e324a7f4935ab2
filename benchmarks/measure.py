"""Time workloads for one library in this process, and print the figures as JSON.

It warms up and prints "ready". Each line of input then says for how many seconds to repeat each.
"""

import json
import statistics
import sys
import time

import diversity_speed
import interfaces
import language
import lasting
import meta
import networks
import own_simulator
import policies
import simulators
import strategies
import workloads
from new_process import figures, prepare

from evojax_lab.accel.episodes.gpu import kernel

WORKLOADS = {
    name: workload
    for module in (
        workloads,
        strategies,
        networks,
        diversity_speed,
        interfaces,
        language,
        lasting,
        meta,
        own_simulator,
        policies,
        simulators,
    )
    for name, workload in module.WORKLOADS.items()
}


def warmed_up(name, library, seed, compiling):
    """Compile a workload, and return a function that times it for some seconds."""
    compiling.clear()
    if name == "accuracy":
        return lambda _: _to_accuracy(library, seed, compiling)
    workload, units = WORKLOADS[name]
    work = workload("ours" if library == "no-kernel" else library)
    is_python = library.startswith("neat")  # It has nothing to warm up, and takes long.
    warm = figures(None, compiling, 0 if is_python else float(work()))

    def timed(seconds):
        times = []
        while sum(times) < seconds:
            began = time.perf_counter()
            result = float(work())
            times.append(time.perf_counter() - began)
        # Some work can only count its units as it goes.
        each = statistics.median(times) / (units or result)
        return figures(each, [], result) if is_python else warm | {"seconds": each}

    return timed


def _to_accuracy(library, seed, compiling):
    seconds, generations = networks.to_accuracy(library, seed)
    return figures(seconds, compiling, generations)


if __name__ == "__main__":
    library, seed, *names = sys.argv[1:]
    compiling = prepare(library)
    if library == "no-kernel":
        kernel.device_obstacle = lambda _: "it is switched off"
    timers = [warmed_up(name, library, int(seed), compiling) for name in names]
    print("ready", flush=True)
    for seconds in sys.stdin:
        print("figures", json.dumps([timed(float(seconds)) for timed in timers]), flush=True)
