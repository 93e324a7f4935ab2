"""EvoJAX's harder cart-pole swing-up: `python benchmarks/swing_up.py [--auto]`.

The task is that of Tang, Tian and Ha (2022), in `evojax/task/cartpole.py`. Its best published
return is 667, by ARS with 100 members, 16 episodes each and 1,000 generations, on a network of two
layers of 64 units. That is one run's mean over 100 test episodes. Ours is over 10,000.

Our network is smaller, with one layer of 16 units, and its observations are normalised.
"""

import pathlib
from typing import Annotated

import jax
import jax.numpy as jnp
import machine
import tables
import typer

import evojax_lab as el

PUBLISHED = 667
BUDGET = 100 * 16 * 1000  # episodes
TEST_EPISODES = 10_000

GRAVITY = 9.82
CART = 0.5  # kg
POLE = 0.5  # kg
LENGTH = 0.6
FRICTION = 0.1
FORCE = 10.0
DT = 0.01
WALL = 2.4


class SwingUp(el.Environment):
    """The pole starts in the lower half, anywhere on the track, and both may be moving fast."""

    action_space = el.Box(-1, 1, (1,))
    max_steps = 1000

    def reset(self, key):
        spread = jnp.array([WALL, 10, jnp.pi / 2, 10])
        hanging = jnp.array([0, 0, jnp.pi, 0])
        state = tuple(hanging + spread * jax.random.uniform(key, (4,), minval=-1))
        return observed(*state), state

    def step(self, key, state, action):
        x, speed, angle, spin = state
        sin = jnp.sin(angle)
        cos = jnp.cos(angle)
        push = FORCE * action[0] - FRICTION * speed
        swing = POLE * LENGTH * spin**2 * sin
        inertia = 4 * (CART + POLE) - 3 * POLE * cos**2
        acceleration = (4 * push - 2 * swing + 3 * POLE * GRAVITY * sin * cos) / inertia
        torque = 6 * (CART + POLE) * GRAVITY * sin + (6 * push - 3 * swing) * cos

        x += DT * speed
        angle += DT * spin
        speed += DT * acceleration
        spin += DT * torque / (LENGTH * inertia)
        reward = (1 + jnp.cos(angle)) / 2 * jnp.cos(jnp.pi / 2 * x / WALL)
        state = x, speed, angle, spin
        return observed(*state), state, reward, jnp.abs(x) > WALL


def observed(x, speed, angle, spin):
    return jnp.stack([x, speed, jnp.cos(angle), jnp.sin(angle), spin])


def share_of_lost_starts():
    """Return how often the cart leaves the track though it brakes with full force throughout."""
    env = SwingUp()

    def is_lost(key):
        def brake(state, _):
            _, state, _, is_outside = env.step(key, state, -jnp.sign(state[1])[None])
            return state, is_outside

        return jax.lax.scan(brake, env.reset(key)[1], length=200)[1].any()

    return float(jax.vmap(is_lost)(jax.random.split(jax.random.key(0), 100_000)).mean())


def tuned(seed):
    problem = el.EnvironmentProblem(SwingUp(), el.MLP((16,)), episodes=16, normalize_obs=True)
    strategy = el.CMAES(pop_size=100, sigma=0.5)
    return el.evolve(strategy, problem, max_episodes=BUDGET, seed=seed, validate_every=100)


def automatic(seed):
    problem = el.EnvironmentProblem(SwingUp(), el.MLP((16,)))
    return el.evolve(el.Auto(), problem, max_episodes=BUDGET // 2, seed=seed)


def main(
    auto: Annotated[bool, typer.Option(help="Use Auto, with half the episodes.")] = False,
    first_seed: int = 0,
    seeds: int = 5,
    data: Annotated[pathlib.Path | None, typer.Option(help="A JSON file for the figures.")] = None,
):
    el.use_all_cores()
    print(machine.describe())
    print(f"Full braking loses {share_of_lost_starts():.1%} of the starts.")
    returns = []
    for seed in range(first_seed, first_seed + seeds):
        result = automatic(seed) if auto else tuned(seed)
        test = el.EnvironmentProblem(SwingUp(), result.solution.network, episodes=1)
        returns.append(float(el.evaluate(test, result, repeats=TEST_EPISODES).mean()))
        print(f"seed {seed}: {returns[-1]:.1f}", flush=True)
    row = {
        "search": "`Auto`" if auto else "`CMAES`",
        "episodes": BUDGET // 2 if auto else BUDGET,
        "seeds": seeds,
        "return": tables.spread(returns),
    }
    print(f"{tables.markdown([row])}\nPublished: {PUBLISHED}")
    if data is not None:
        machine.write_figures(data, {"first_seed": first_seed, "rows": [row]})


if __name__ == "__main__":
    typer.run(main)
