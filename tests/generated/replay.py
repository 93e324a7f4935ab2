"""Scores the first generation of a run again, by `init`, `ask` and an `Evaluator`.

Running `evolve` again would also compile `tell` and validation, which first scores do not need.
The start and the keys of a run are not public, so this derives them as the engine does.
"""

import jax
import numpy as np

import evojax_lab as el


def first_values(problem, results) -> list[np.ndarray]:
    """Return for each run of `results` the values of its first members, with NaN for a failure."""
    # A program chooses its settings of JAX first, so the library is not imported before it runs.
    from evojax_lab.core.random import Stream, as_key, stream_keys

    evaluator = el.Evaluator(problem)
    bound = evaluator._bound  # The public `evaluator.space` has only the start of seed 0.
    signs = np.where(np.asarray(problem.direction) == "maximize", 1, -1)

    @jax.jit
    def ask(strategy, bound, keys):
        space = bound.space(bound.draw(as_key(keys[Stream.PARAMS])))
        state = strategy.init(as_key(keys[Stream.STRATEGY]), space)
        population, state = strategy.ask(state)
        return population, state, jax.random.fold_in(as_key(keys[Stream.SEARCH]), 0)

    values = []
    for result in results:
        population, state, key = ask(result.strategy, bound, stream_keys(result.seed))
        fitness = np.asarray(evaluator(key, population, asked=(result.strategy, state)).fitness)
        values.append(np.where(np.isfinite(fitness), signs * fitness, np.nan))
    return values
