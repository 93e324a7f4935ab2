"""Time workloads for one library in this process, and print the figures as JSON."""

import json
import resource
import statistics
import sys
import time

import diversity_speed
import jax
import lasting
import networks
import strategies
import workloads

import evojax_lab as el

SECONDS = 3  # of repeated calls, after the first
WORKLOADS = {
    name: workload
    for module in (workloads, strategies, networks, diversity_speed, lasting)
    for name, workload in module.WORKLOADS.items()
}


def measure(name, library, seed):
    compiling = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: (
            event.endswith("backend_compile_duration") and compiling.append(seconds)
        )
    )
    times = []
    if name == "solve":
        check = float(workloads.solve(library, seed=seed)())
    elif name == "accuracy":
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
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "seconds": statistics.median(times) if times else None,
        "compile": sum(compiling),
        "peak": peak if sys.platform == "darwin" else 1024 * peak,
        "check": check,
    }


if __name__ == "__main__":
    library, seed, *names = sys.argv[1:]
    if library not in (
        "evosax",
        "qdax",
    ):  # These keep JAX's default: one device, with a thread pool.
        el.use_all_cores()
    print(json.dumps([measure(name, library, int(seed)) for name in names]))
