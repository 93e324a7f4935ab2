"""ARS V2-t on Hopper, in NumPy on all cores: `python benchmarks/hopper_ars.py SEED CAP FILE`.

This is algorithm 2 of Mania et al. (2018, arXiv 1803.07055), with their settings for Hopper. As
there, the search does not count the point for each step alive. `hopper.py` times it.
"""

import multiprocessing
import sys
from functools import cache, partial

import gymnasium
import numpy as np

STEP_SIZE = 0.01
NOISE = 0.025
DIRECTIONS = 8
TOP_DIRECTIONS = 4
TARGET = 3200  # Our recipe has the same margin above the threshold.
CHECK_EPISODES = 16
SHAPE = 11, 3
CORES = multiprocessing.cpu_count()


@cache
def environment():
    return gymnasium.make("Hopper-v5")


def play(kernel, bias, seed):
    """Return an episode's return under a linear policy, and the observations that it acted on."""
    env = environment()
    observation, _ = env.reset(seed=seed)
    total = 0.0
    seen = []
    while True:
        seen.append(observation)
        action = (observation @ kernel + bias).clip(-1, 1)
        observation, reward, terminated, truncated, _ = env.step(action)
        total += reward
        if terminated or truncated:
            return total, np.array(seen)


def unnormalized(weights, mean, std, bias=0):
    """Return the kernel and bias that do to an observation what `weights` do to its z-score."""
    kernel = weights / std[:, None]
    return kernel, bias - mean @ kernel


def play_all(pool, rng, policies):
    """Return the policies' returns, and each one's observations."""
    jobs = [(*policy, int(rng.integers(2**31))) for policy in policies]
    returns, seen = zip(*pool.starmap(play, jobs, chunksize=1), strict=True)
    return np.array(returns), seen


def check(play_many, policy):
    """Return the returns of fresh episodes, which end as soon as their mean is under the target."""
    returns = []
    while len(returns) < CHECK_EPISODES:
        returns.extend(play_many([policy] * CORES)[0])
        if np.mean(returns) < TARGET:
            break
    return returns


def update(directions, rewards):
    """Return the step of the weights, from `rewards` `[directions, 2]`."""
    top = np.argsort(-rewards.max(axis=1))[:TOP_DIRECTIONS]
    differences = rewards[top, 0] - rewards[top, 1]
    scale = STEP_SIZE / (TOP_DIRECTIONS * rewards[top].std())
    return scale * np.tensordot(differences, directions[top], axes=1)


def search(pool, seed, cap):
    rng = np.random.default_rng(seed)
    play_many = partial(play_all, pool, rng)
    weights = np.zeros(SHAPE)
    mean = np.zeros(SHAPE[0])
    std = np.ones(SHAPE[0])
    sums = np.zeros(SHAPE[0])
    squares = np.zeros(SHAPE[0])
    steps = episodes = check_episodes = 0
    is_at_target = False
    while steps < cap and not is_at_target:
        directions = rng.standard_normal((DIRECTIONS, *SHAPE))
        members = [weights + sign * NOISE * x for x in directions for sign in (1, -1)]
        returns, seen = play_many([unnormalized(x, mean, std) for x in members])
        lengths = np.array([len(x) for x in seen])
        steps += lengths.sum()
        episodes += len(members)
        weights = weights + update(directions, (returns - lengths).reshape(DIRECTIONS, 2))

        observations = np.concatenate(seen)
        sums += observations.sum(axis=0)
        squares += np.square(observations).sum(axis=0)
        mean = sums / steps
        std = np.sqrt(squares / steps - mean**2)

        if returns.max() >= TARGET:  # Until then, a check would hardly ever pass.
            checked = check(play_many, unnormalized(weights, mean, std))
            check_episodes += len(checked)
            is_at_target = np.mean(checked) >= TARGET

    kernel, bias = unnormalized(weights, mean, std)
    return {
        "kernel": kernel,
        "bias": bias,
        "steps": steps,
        "episodes": episodes,
        "check_episodes": check_episodes,
        "is_capped": not is_at_target,
    }


if __name__ == "__main__":
    seed, cap, path = sys.argv[1:]
    with multiprocessing.Pool(CORES) as pool:
        np.savez(path, **search(pool, int(seed), int(cap)))
