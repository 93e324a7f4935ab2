"""Runs generated programs from consecutive seeds, and prints those that fail."""

import argparse
import concurrent.futures
import random
import sys

from tests.generated import programs, watchdog
from tests.generated.check import check


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.generated", description=__doc__)
    parser.add_argument("--count", type=int, default=300, help="how many programs to run")
    parser.add_argument("--seed", type=int, help="the first seed; by default a fresh one")
    parser.add_argument("--jobs", type=int, default=2, help="how many programs run at once")
    parser.add_argument("--show", type=int, metavar="SEED", help="only print this seed's program")
    arguments = parser.parse_args()

    if arguments.show is not None:
        print(programs.generate(arguments.show).source, end="")
        return 0

    first_seed = arguments.seed
    if first_seed is None:
        first_seed = random.randrange(10**9)
    print(f"{arguments.count} programs from seed {first_seed}", flush=True)
    failed = run_all(range(first_seed, first_seed + arguments.count), arguments.jobs)
    if failed:
        print("Failed seeds:", *sorted(failed))
    print(f"{arguments.count - len(failed)} passed, {len(failed)} failed")
    return int(bool(failed))


def run_all(seeds, jobs):
    """Report each program as it ends, and return the seeds that failed."""
    watchdog.start_server()
    failed = []
    pool = concurrent.futures.ThreadPoolExecutor(jobs)
    try:
        running = {
            pool.submit(watchdog.watch, check, programs.generate(seed)): seed for seed in seeds
        }
        for future in concurrent.futures.as_completed(running):
            seed = running[future]
            outcome = future.result()
            report(seed, outcome)
            if outcome.failure:
                failed.append(seed)
    finally:
        # Without this, Ctrl-C would wait for all the programs that have not started.
        pool.shutdown(cancel_futures=True)
    return failed


def report(seed, outcome):
    program = programs.generate(seed)
    times = f"{outcome.seconds:5.1f} s, {outcome.cpu_seconds:5.1f} s of CPU"
    line = f"{seed:>10}  {times}  {' '.join(program.labels)}"
    if outcome.failure:
        print(f"FAILED {line}\n\n{program.source}\n{outcome.failure}", flush=True)
    else:
        print(f"passed {line}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
