"""Work that is timed from the start of its process, which imports only what the library needs."""

import json
import resource
import sys

import numpy as np

SIGMA = 0.5


def numpy_sphere(x):
    return np.sum((x - 1) ** 2)


def with_cmaes(generations, target):
    import cmaes

    es = cmaes.CMA(np.zeros(10), SIGMA, seed=1)
    for _ in range(generations):
        population = [es.ask() for _ in range(es.population_size)]
        losses = [numpy_sphere(x) for x in population]
        if min(losses) <= target:
            break
        es.tell(list(zip(population, losses, strict=True)))
    return min(losses)


def on_host(library, *, generations, target):
    """Run CMA-ES on a cheap Python function; the result is the best loss."""
    if library == "ours":
        import evojax_lab as el

        problem = el.HostProblem(numpy_sphere, np.zeros(10), direction="minimize")
        options = {"generations": generations, "target": target}
        return lambda: el.evolve(el.CMAES(sigma=SIGMA), problem, **options).value

    if library == "cmaes":
        return lambda: with_cmaes(generations, target)

    import cma

    options = {"maxiter": generations, "ftarget": target, "verbose": -9, "seed": 1}
    return lambda: cma.fmin2(numpy_sphere, np.zeros(10), SIGMA, options)[1].result.fbest


def prepare(library):
    """Set JAX up for a library, and return the list that its compile times will go to."""
    seconds = []
    if not library.startswith(("py", "neat", "cmaes", "optuna")):
        import jax

        import evojax_lab as el

        jax.monitoring.register_event_duration_secs_listener(
            lambda event, x, **_: event.endswith("backend_compile_duration") and seconds.append(x)
        )
        if library not in ("evosax", "qdax", "scan"):  # These keep one device and its thread pool.
            el.use_all_cores()
    return seconds


def figures(seconds, compiling, result):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    if compiling:  # A process without JAX is not made to start it.
        stats = sys.modules["jax"].local_devices()[0].memory_stats() or {}
        peak = stats.get("peak_bytes_in_use", peak)  # of an accelerator, where there is one
    return {"seconds": seconds, "compile": sum(compiling), "peak": peak, "result": float(result)}


if __name__ == "__main__":
    library, seed, name = sys.argv[1:]
    compiling = prepare(library)
    if name == "first-run":
        work = on_host(library, generations=1000, target=1e-6)
    else:
        import training
        import workloads

        workload = (training.WORKLOADS | {"solve": workloads.solve})[name]
        work = workload(library, seed=int(seed))
    print("figures", json.dumps([figures(None, compiling, work())]))
