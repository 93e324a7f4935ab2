"""Time workloads for one library in this process, and print the figures as JSON."""

import json
import statistics
import sys
import time

import diversity_speed
import lasting
import networks
import own_simulator
import strategies
import workloads
from new_process import figures, prepare

SECONDS = 3  # of repeated calls, after the first
WORKLOADS = {
    name: workload
    for module in (workloads, strategies, networks, diversity_speed, lasting, own_simulator)
    for name, workload in module.WORKLOADS.items()
}


def measure(name, library, seed, compiling):
    compiling.clear()
    times = []
    if name == "accuracy":
        *times, check = networks.to_accuracy(library, seed)
    else:
        workload, units = WORKLOADS[name]
        work = workload(library)
        began = time.perf_counter()
        check = float(work())
        units = units or check  # Some work can only count its units as it goes.
        if library.startswith("neat"):  # Plain Python has nothing to warm up, and takes long.
            times.append((time.perf_counter() - began) / units)
        while sum(times) * units < SECONDS:
            began = time.perf_counter()
            float(work())
            times.append((time.perf_counter() - began) / units)
    return figures(statistics.median(times), compiling, check)


if __name__ == "__main__":
    library, seed, *names = sys.argv[1:]
    compiling = prepare(library)
    print(json.dumps([measure(name, library, int(seed), compiling) for name in names]))
