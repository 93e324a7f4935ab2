"""Scoring in Gymnasium's MuJoCo, in Brax and in Playground. See `workloads.py`."""

from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import loky
import numpy as np
from workloads import scoring

import evojax_lab as el
from evojax_lab.core.devices import num_cores


def linear_weights(members, inputs, outputs, scale):
    rng = np.random.default_rng(0)
    shapes = {"bias": (members, outputs), "kernel": (members, inputs, outputs)}
    return {name: scale * rng.standard_normal(x, np.float32) for name, x in shapes.items()}


def play(env, kernel, bias):
    """Return an episode's actions. It has no normaliser, as ours has."""
    (observation, _), actions, is_over = env.reset(seed=0), [], False
    while not is_over:
        actions.append(np.clip(observation @ kernel + bias, -1, 1))
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        is_over = terminated or truncated
    return actions


def replay(name, episodes, made={}):  # noqa: B006
    env = made[name] = made.get(name) or gymnasium.make(name)
    for actions in episodes:
        env.reset(seed=0)
        for action in actions:
            env.step(action)
    return sum(map(len, episodes))


def mujoco(library, *, name, members=64):
    """Score linear policies on one episode each; the result is the steps that it took."""
    env = gymnasium.make(name)
    weights = linear_weights(members, *env.observation_space.shape, *env.action_space.shape, 0.03)
    policies = list(zip(weights["kernel"], weights["bias"], strict=True))
    if library == "plain":
        return lambda: sum(len(play(env, *x)) for x in policies)
    if library == "bare":  # It is given the actions, and episodes of about equal sums of steps.
        cores = num_cores()
        episodes = sorted((np.array(play(env, *x)) for x in policies), key=len)
        pool, shares = (
            loky.get_reusable_executor(cores, timeout=600),
            [episodes[i::cores] for i in range(cores)],
        )
        return lambda: sum(pool.map(partial(replay, name), shares))
    played = name
    if library == "envpool":
        import envpool

        played = envpool.make_gymnasium(name, num_envs=members, num_threads=num_cores(), seed=0)
    problem = el.GymnasiumProblem(played, el.MLP(()), normalize_obs=True, clip_actions=True)
    evaluator = el.Evaluator(problem)
    rows = np.concatenate([x.reshape(members, -1) for x in weights.values()], axis=1)
    return lambda: evaluator.score_and_update(jax.random.key(0), rows)[1]["observations"]["count"]


def on_device(library, *, name, inputs, steps, members=128, **settings):
    """Score N(0, 1) linear policies on one episode each; the result is the mean return."""
    problem = el.BraxProblem(name, el.MLP(()), env_kwargs=settings, max_steps=steps)

    def peer():
        from brax.envs.wrappers.training import EpisodeWrapper
        from evosax.problems import MLP, BraxProblem

        policy = MLP(layer_sizes=(1,), output_fn=lambda x, key: jnp.tanh(x))
        theirs = BraxProblem("inverted_pendulum", policy, steps, use_normalize_obs=False)
        if name != "inverted_pendulum":  # It knows only Brax's names. This spares it the resets.
            theirs.env = EpisodeWrapper(problem.env, steps, 1)
        state = theirs.init(jax.random.key(0))
        return lambda key, population: theirs.eval(key, population, state)[0]

    weights = {"params": {"Dense_0": linear_weights(members, inputs, 1, 1.0)}}
    return scoring(library, problem, peer, weights)


WORKLOADS = {
    "swimmer": (partial(mujoco, name="Swimmer-v5"), None),
    "hopper": (partial(mujoco, name="Hopper-v5"), None),
    "half-cheetah": (partial(mujoco, name="HalfCheetah-v5"), None),
    "brax": (
        partial(on_device, name="inverted_pendulum", inputs=4, steps=1000, backend="spring"),
        8,
    ),
    "playground": (partial(on_device, name="CartpoleBalance", inputs=5, steps=200), 8),
}
