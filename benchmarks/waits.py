"""Every wait that a user has, on a small and a large input, beside the fastest peer.

    python benchmarks/waits.py [name ...]

A name is that of a wait, or its start, such as `plot`. All of them take about five minutes, and are
then written to figures/waits.json.

Each wait is a function in `waits_searching.py` or `waits_afterwards.py`. It takes a size, and
returns a work for each library, ours first. A work is a function without arguments, and is timed as
a whole. If it returns a `Count`, its time is divided by that. All run in this process, on one
device, as a program does that sets nothing up.
"""

import argparse
import contextlib
import gc
import os
import pathlib
import resource
import statistics
import tempfile
import time
import warnings

import jax
import machine
import waits_afterwards
import waits_searching
from waits_searching import Count

FIGURES = pathlib.Path(__file__).parent / "figures" / "waits.json"
WAITS = waits_searching.WAITS | waits_afterwards.WAITS
MAX_TURNS = 15
COLUMNS = "wait", "input", "library", "first call", "later calls", "over ours"


def cpu_time():
    """Return the CPU time of this process and of those that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(clock, work):
    """Return the seconds of one call of a work, and how many things it has done in them."""
    began = clock()
    done = jax.block_until_ready(work())
    seconds = clock() - began
    return seconds, done if isinstance(done, Count) else 1


def measure(clock, works, seconds):
    """Return the time of each work's first call, which compiles, and the median of its later ones.

    The works take turns for about so many seconds, so that all meet the same load on the machine.
    """
    # What earlier waits have left is not to be walked by the collector, at the cost of this one.
    gc.collect()
    gc.freeze()
    first = {library: timed(clock, work)[0] for library, work in works.items()}
    later = {library: [] for library in works}
    end = clock() + seconds
    for _ in range(MAX_TURNS):
        for library, work in works.items():
            whole, count = timed(clock, work)
            later[library].append(whole / count)
        if clock() > end:
            break
    return {x: {"first": first[x], "seconds": statistics.median(later[x])} for x in works}


def rows_of(name, clock, seconds):
    """Yield a row for each of a wait's sizes and libraries."""
    wait, label, *sizes = WAITS[name]
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            times = measure(clock, wait(*size), seconds)
        ours = next(iter(times.values()))["seconds"]
        for library, own in times.items():
            about = {"wait": name, "input": label.format(*size), "library": library}
            yield about | own | {"ratio": own["seconds"] / ours}


def as_text(seconds):
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    if seconds >= 0.0009995:
        return f"{1e3 * seconds:.3g} ms"
    return f"{1e6 * seconds:.3g} µs"


def line(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(WAITS)}")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--seconds", type=float, default=0.5, help="of later calls, for each input")
    args = parser.parse_args()
    for start in args.names:
        if not any(name.startswith(start) for name in WAITS):
            parser.error(f"no wait is named {start}; choose from {', '.join(WAITS)}")
    names = [name for name in WAITS if name.startswith(tuple(args.names or [""]))]
    clock = cpu_time if args.cpu_time else time.perf_counter
    os.environ["EVOJAX_LAB_CACHE"] = "0"  # A first call is to compile, whatever has run before.
    warnings.filterwarnings("ignore", "The scores are stuck")  # Runs this short solve nothing.

    line(*COLUMNS)
    line(*["---"] * len(COLUMNS))
    rows = []
    for name in names:
        for row in rows_of(name, clock, args.seconds):
            times = as_text(row["first"]), as_text(row["seconds"])
            line(name, row["input"], row["library"], *times, f"{row['ratio']:.3g}")
            rows.append(row)
    if not args.names:
        machine.write_figures(FIGURES, {"clock": clock.__name__, "rows": rows})


if __name__ == "__main__":
    main()
