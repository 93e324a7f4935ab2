"""Every wait that a user has, on a small and a large input, beside the fastest peer.

    python benchmarks/waits.py [name ...]

A name is that of a wait, or its start, such as `plot`. All of them take about five minutes.

Each wait is a function in `waits_searching.py` or `waits_afterwards.py`. It takes a size, and
returns a work for each library, ours first. A work is a function without arguments, and is timed as
a whole. It may return a `Done`, with its loss and a count. All run in this process, on one
device, as a program does that sets nothing up.
"""

import argparse
import contextlib
import gc
import os
import pathlib
import tempfile
import time
import warnings

import comparisons
import jax
import machine
import waits_afterwards
import waits_searching
from waits_searching import Done

WAITS = waits_searching.WAITS | waits_afterwards.WAITS
MIN_TURNS = 2
MAX_TURNS = 15


def timed(work):
    """Return the figures of one call of a work."""
    began = time.perf_counter()
    done = jax.block_until_ready(work())
    seconds = time.perf_counter() - began
    if not isinstance(done, Done):
        done = Done()
    figures = {"whole": seconds, "seconds": seconds / done.count}
    if done.loss is not None:
        figures["result"] = float(done.loss() if callable(done.loss) else done.loss)
    return figures


def measure(works, seconds):
    """Return the turns of each work, after a first call that compiles.

    The works take turns for about so many seconds, so that all meet the same load on the machine.
    """
    # What earlier waits have left is not to be walked by the collector, at the cost of this one.
    gc.collect()
    gc.freeze()
    first_calls = {library: timed(work)["whole"] for library, work in works.items()}
    turns = {library: [] for library in works}
    end = time.perf_counter() + seconds
    for turn in range(1, MAX_TURNS + 1):
        for library, work in works.items():
            turns[library].append(timed(work) | {"first_call": first_calls[library]})
        if turn >= MIN_TURNS and time.perf_counter() > end:
            break
    return turns


def comparisons_of(name, seconds):
    """Yield a comparison for each of a wait's sizes."""
    wait, label, *sizes = WAITS[name]
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            turns = measure(wait(*size), seconds)
        better = "lower" if "result" in turns["ours"][0] else None
        yield comparisons.comparison(f"`{name}`: {label.format(*size)}", turns, better)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(WAITS)}")
    parser.add_argument("--seconds", type=float, default=0.5, help="of later calls, for each input")
    parser.add_argument("--data", type=pathlib.Path, help="a JSON file for the figures")
    args = parser.parse_args()
    for start in args.names:
        if not any(name.startswith(start) for name in WAITS):
            parser.error(f"no wait is named {start}; choose from {', '.join(WAITS)}")
    names = [name for name in WAITS if name.startswith(tuple(args.names or [""]))]
    os.environ["EVOJAX_LAB_CACHE"] = "0"  # A first call is to compile, whatever has run before.
    warnings.filterwarnings("ignore", "The scores are stuck")  # Runs this short solve nothing.

    found = []
    for name in names:
        new = list(comparisons_of(name, args.seconds))
        comparisons.show(new)
        found += new
    if args.data:
        machine.write_figures(args.data, {"comparisons": found})


if __name__ == "__main__":
    main()
