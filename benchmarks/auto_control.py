"""`Auto` on the tasks of the control recipes, with a budget of episodes and nothing else.

python benchmarks/auto_control.py [TASK...] [--first 1001] [--share 0.5]

Auto's rules were developed on `pendulum`, `mountain-car`, `swimmer` and `hopper`, on seeds from
1,001. A return is the winner's mean over fresh episodes.
"""

from typing import Annotated

import numpy as np
import typer

import evojax_lab as el

CONTROL = "acrobot", "pendulum", "mountain-car", "mountain-car-continuous"
MUJOCO = {"swimmer": 4000, "hopper": 6000, "half-cheetah": 6000}  # with their episodes


def control(first, names=CONTROL, share=1.0, seeds=10):
    """Each recipe's environment and network, with neither its `episodes` nor its normaliser."""
    is_met = True
    for name in names:
        recipe = el.experiments.get(name)
        own = recipe.problem
        budget = int(
            share * recipe.options["generations"] * recipe.strategy.pop_size * own.episodes
        )
        problem = el.GymnaxProblem(own.env, own.network)
        returns = []
        for seed in range(first, first + seeds):
            options = {"max_episodes": budget, "seed": seed, "show_progress": False}
            result = el.evolve(el.Auto(), problem, **options)
            returns.append(el.evaluate(problem, result, repeats=2000).mean())
        reached = report(name, budget, returns, recipe.reference[1])
        is_met &= reached >= 0.9 * seeds
    return is_met


def mujoco(first, names=tuple(MUJOCO), share=1.0, seeds=3):
    """Each recipe's problem as it is. A run has the recipe's validation and its target."""
    is_met = True
    for name in names:
        recipe = el.experiments.get(name)
        budget = int(share * MUJOCO[name])
        own = {x: recipe.options[x] for x in ("target", "validate_every", "repeats")}
        returns = []
        for seed in range(first, first + seeds):
            options = {"max_episodes": budget, "seed": seed, "show_progress": False}
            result = el.evolve(el.Auto(), recipe.problem, **options, **own)
            returns.append(el.evaluate(recipe.problem, result, repeats=50).mean())
            print(f"    seed {seed}: {returns[-1]:.0f} after {result.evaluations:,}", flush=True)
        report(name, budget, returns, recipe.reference[1])
        is_met &= np.median(returns) >= recipe.reference[1]
    return is_met


def report(name, budget, returns, goal):
    reached = sum(x >= goal for x in returns)
    print(
        f"  {name}, {budget:,} episodes: median {np.median(returns):.4g}, from {min(returns):.4g} "
        f"to {max(returns):.4g}; {reached} of {len(returns)} reach {goal:g}",
        flush=True,
    )
    return reached


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None, first: int = 0, share: float = 1.0
):
    el.use_all_cores()
    is_met = True
    for name in names or [*CONTROL, *MUJOCO]:
        check = mujoco if name in MUJOCO else control
        is_met &= check(first, [name], share)
    raise typer.Exit(not is_met)


if __name__ == "__main__":
    typer.run(main)
