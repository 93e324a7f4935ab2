"""`Auto` on the tasks of the control recipes, with a budget of episodes and nothing else.

python benchmarks/auto_control.py [TASK...] [--first 1001] [--share 0.5]

Auto's rules were developed on `pendulum`, `mountain-car`, `swimmer` and `hopper`, on seeds from
1,001. A return is the winner's mean over fresh episodes: 2,000 of them, or on MuJoCo 50.
"""

from typing import Annotated

import numpy as np
import tables
import typer

import evojax_lab as el

CONTROL = "acrobot", "pendulum", "mountain-car", "mountain-car-continuous"
MUJOCO = {"swimmer": 4000, "hopper": 6000, "half-cheetah": 6000}  # with their episodes


def control(first, names=CONTROL, share=1.0, seeds=10):
    """Each recipe's environment and network, with neither its `episodes` nor its normaliser.

    The check is that nine seeds in ten reach the recipe's reference.
    """
    rows = []
    is_reached = True
    for name in names:
        recipe = el.experiments.get(name)
        own = recipe.problem
        evaluations = recipe.options["generations"] * recipe.strategy.pop_size
        budget = int(share * evaluations * own.episodes)
        problem = el.GymnaxProblem(own.env, own.network)
        returns = fresh_returns(problem, range(first, first + seeds), 2000, max_episodes=budget)
        rows.append(row(name, budget, returns))
        is_reached &= np.sum(returns >= recipe.reference[1]) >= 0.9 * seeds
    return rows, is_reached


def mujoco(first, names=tuple(MUJOCO), share=1.0, seeds=3):
    """Each recipe's problem as it is. A run has the recipe's validation and its target.

    The check is that the median reaches the threshold of Mania et al. (2018).
    """
    rows = []
    is_reached = True
    for name in names:
        recipe = el.experiments.get(name)
        threshold = recipe.reference[1]
        budget = int(share * MUJOCO[name])
        options = {x: recipe.options[x] for x in ("target", "validate_every", "repeats")}
        options["max_episodes"] = budget
        returns = fresh_returns(recipe.problem, range(first, first + seeds), 50, **options)
        rows.append(row(name, budget, returns) | {"published threshold": threshold})
        is_reached &= np.median(returns) >= threshold
    return rows, is_reached


def fresh_returns(problem, seeds, fresh_episodes, **options):
    """Return the mean return of each seed's winner."""
    returns = []
    for seed in seeds:
        result = el.evolve(el.Auto(), problem, seed=seed, show_progress=False, **options)
        returns.append(el.evaluate(problem, result, repeats=fresh_episodes).mean())
        print(f"  seed {seed}: {returns[-1]:.4g} after {result.evaluations:,}", flush=True)
    return np.array(returns)


def row(name, budget, returns):
    return {
        "task": f"`{name}`",
        "budget of episodes": budget,
        "seeds": len(returns),
        "return": tables.spread(returns),
    }


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None, first: int = 0, share: float = 1.0
):
    el.use_all_cores()
    are_all_reached = True
    for name in names or [*CONTROL, *MUJOCO]:
        check = mujoco if name in MUJOCO else control
        rows, is_reached = check(first, [name], share)
        print(tables.markdown(rows), flush=True)
        are_all_reached &= is_reached
    raise typer.Exit(not are_all_reached)


if __name__ == "__main__":
    typer.run(main)
