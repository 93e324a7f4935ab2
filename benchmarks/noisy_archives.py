"""How much of a noisy archive's QD score is left on fresh episodes. See `reproduce.py`.

The fresh score is the corrected one of Flageat and Cully (2023): each elite is scored on new keys
and moved to the cell of its mean behaviour, where only the best counts.
"""

import jax
import jax.numpy as jnp
import numpy as np
import tables

import evojax_lab as el

SEEDS = 5
REPEATS = 256


def pendulum(behavior="final_observation", limits=(1, 1, 8), shape=10):
    problem = el.GymnaxProblem("Pendulum-v1", el.MLP(), behavior=behavior)
    return problem, el.GridArchive(shape=shape, lower=np.negative(limits), upper=limits), -1700


def pendulum_gaits():
    """Behaviours that are means over an episode: the height of the tip, and its speed."""
    over_steps = el.OverSteps(lambda state, _: (jnp.cos(state.theta), state.theta_dot))
    return pendulum(over_steps, (1, 8), 16)


def arm(joints=8, noise=0.01):
    """The planar arm of Cully et al. (2015), with noise on its value and on where its tip is."""

    class Arm(el.Problem):
        direction, stochastic, bounds = "maximize", True, (-np.pi, np.pi)

        def init(self, key):
            return jnp.zeros(joints)

        def score(self, key, angles, stats):
            # Members share a key, so the genome is mixed in to give each noise of its own.
            own = jax.random.fold_in(key, angles.view(jnp.uint32).sum())
            errors, turned = noise * jax.random.normal(own, (3,)), jnp.cumsum(angles)
            tip = jnp.stack([jnp.cos(turned).mean(), jnp.sin(turned).mean()])
            return el.Evaluation(-jnp.var(angles / (2 * np.pi)) + errors[0], tip / 2 + errors[1:])

    return Arm(), el.GridArchive(shape=16, lower=-0.5, upper=0.5), -0.25


def fresh_score(problem, grid, floor, elites):
    again = el.reevaluate(problem, elites, repeats=REPEATS)
    unit = (again.behavior - grid.lower) / (np.asarray(grid.upper) - grid.lower)
    best = {}
    for cell, value in zip(
        np.clip(unit * grid.shape, 0, grid.shape - 1).astype(int), again.value, strict=True
    ):
        best[cell.tobytes()] = max(best.get(cell.tobytes(), 0), value - floor)
    return sum(best.values())


def scores(kind, task, seed, generations=1000):
    """Return the reported and the fresh score, with and without rescoring, for the same calls."""
    problem, grid, floor = task
    found = []
    budget = {"generations": generations}
    for fraction in 0.25, 0:
        strategy = kind(archive=grid, min_fitness=floor, rescore_fraction=fraction)
        result = el.evolve(strategy, problem, seed=seed, validate_every=100, **budget)
        found += [result.history["qd_score"][-1], fresh_score(problem, grid, floor, result.elites)]
        budget = {"max_calls": result.calls}
    return found


TASKS = {
    "Pendulum, by its last observation": pendulum,
    "Pendulum, by its mean height and speed": pendulum_gaits,
    "A planar arm with noise": arm,
}


def row_of(title, kind, seeds):
    task = TASKS[title]()
    found = [scores(kind, task, seed) for seed in seeds]
    reported, fresh, plain_reported, plain_fresh = np.transpose(found)
    return {
        "Task": title,
        "Strategy": f"`{kind.__name__}`",
        "Seeds": len(seeds),
        "Share kept": tables.spread(fresh / reported),
        "Without rescoring": tables.spread(plain_fresh / plain_reported),
        "Gain": tables.spread(fresh / plain_fresh),
    }


def compare(first):
    seeds = range(first, first + SEEDS)
    rows = [row_of(title, kind, seeds) for title in TASKS for kind in (el.MAPElites, el.CMAMAE)]
    return rows, all(row["Share kept"]["value"] >= 0.9 and row["Gain"]["value"] > 1 for row in rows)
