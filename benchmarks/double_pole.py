"""Double pole balancing without velocities, by recurrent NEAT. See `reproduce.py`.

The task is that of Stanley and Miikkulainen (2002), sections 4.3.1 and 4.3.3. What the paper
leaves out is as in their C++ code: the masses, the friction, and the ranges of the 625 starts.
docs/results/recipes.md says where this differs from theirs.
"""

import itertools
import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tables

import evojax_lab as el

PUBLISHED_EVALUATIONS = 33_184  # the mean of 20 runs, in table 2
PUBLISHED_GENERALIZATION = 286
MAX_EVALUATIONS = 100_000
SEEDS = 20

GRAVITY = 9.8
CART_MASS = 1.0
POLE_MASSES = 0.1, 0.01
HALF_LENGTHS = 0.5, 0.05
HINGE_FRICTION = 2e-6
MAX_FORCE = 10.0
TIME_STEP = 0.01  # seconds; the network acts on every second one

# A state is the positions of the cart, the long pole and the short pole, and then their velocities.
LIMITS = np.float32([2.4, math.radians(36), math.radians(36)])
STEPS = 1000
LONG_STEPS = 100_000
WINDOW = 100  # the last steps, over which Gruau's fitness sums the wiggle
STARTS_TO_PASS = 200

# A tanh node saturates at the far starts, which the search never sees; the identity does not.
STRATEGY = el.NEAT(
    pop_size=150,
    activations=("identity", "tanh"),
    sigma=0.3,
    reset_probability=0,
    crossover_probability=1,
    target_species=6,
    patience=8,
)


def derivative(state, force):
    """Return the rate of change of a state (Wieland 1991). A pole falls towards its angle."""
    total_force = force
    total_mass = CART_MASS
    poles = []
    for i, (mass, length) in enumerate(zip(POLE_MASSES, HALF_LENGTHS, strict=True), start=1):
        sin = jnp.sin(state[i])
        cos = jnp.cos(state[i])
        spin = state[3 + i]
        pull = GRAVITY * sin - HINGE_FRICTION * spin / (mass * length)
        total_force += mass * (length * spin**2 * sin - 0.75 * cos * pull)
        total_mass += mass * (1 - 0.75 * cos**2)
        poles.append((pull, cos, length))
    acceleration = total_force / total_mass
    turns = [0.75 * (pull - acceleration * cos) / length for pull, cos, length in poles]
    return jnp.stack([*state[3:], acceleration, *turns])


def advance(state, force):
    """Take one step of the fourth-order Runge-Kutta method."""
    k1 = derivative(state, force)
    k2 = derivative(state + TIME_STEP / 2 * k1, force)
    k3 = derivative(state + TIME_STEP / 2 * k2, force)
    k4 = derivative(state + TIME_STEP * k3, force)
    return state + TIME_STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def generalization_starts():
    """Return the 625 starts: five values each of the cart's and the long pole's two variables."""
    shares = np.array(list(itertools.product([0.05, 0.25, 0.5, 0.75, 0.95], repeat=4)))
    reach = [2.16, math.radians(3.6), 1.35, math.radians(8.6)]
    starts = np.zeros((len(shares), 6), np.float32)
    starts[:, [0, 1, 3, 4]] = (2 * shares - 1) * reach
    return starts


class Episode(NamedTuple):
    state: jax.Array
    carry: Any
    is_up: jax.Array
    steps: jax.Array  # those after which the poles were still up
    wiggles: jax.Array  # [WINDOW], how far the cart and the long pole were from rest


class DoublePole(el.Problem):
    """Gruau's fitness of one episode, in which the network sees no velocity."""

    direction = "maximize"
    stochastic = False

    def __init__(self, tilt, use_bias):
        network = el.NEATNetwork(max_hidden=4, recurrent=True, use_bias=use_bias)
        self.policy = el.Policy(network, el.Box(-1, 1, (3,)), el.Box(-MAX_FORCE, MAX_FORCE, ()))
        self.start = jnp.float32([0, math.radians(tilt), 0, 0, 0, 0])

    def init(self, key):
        return self.policy.init(key)

    def score(self, key, params, stats):
        episode = self.play(params, self.start, STEPS)
        calm = jnp.where(episode.steps < WINDOW, 0, 0.75 / episode.wiggles.sum())
        return el.Evaluation(0.1 * episode.steps / STEPS + 0.9 * calm)

    def play(self, params, start, max_steps):
        def step(episode):
            seen = episode.state[:3] / LIMITS
            carry, force = self.policy.step(params, None, episode.carry, seen)
            state = advance(advance(episode.state, force), force)
            is_up = jnp.all(jnp.abs(state[:3]) <= LIMITS)
            wiggle = sum(jnp.abs(state[i]) for i in (0, 1, 3, 4))
            wiggles = jnp.where(is_up, jnp.append(episode.wiggles[1:], wiggle), episode.wiggles)
            return Episode(state, carry, is_up, episode.steps + is_up, wiggles)

        carry = self.policy.initial_carry()
        first = Episode(start, carry, jnp.bool_(True), jnp.int32(0), jnp.zeros(WINDOW))
        return el.rollout(lambda episode: episode.is_up & (episode.steps < max_steps), step, first)


class Examiner:
    """Gives a champion the two tests that make it a solution."""

    def __init__(self, problem):
        def lasts(params, start, steps):
            return problem.play(params, start, steps).is_up

        self.lasts = jax.jit(lambda params: lasts(params, problem.start, LONG_STEPS))
        self.lasts_from = jax.jit(jax.vmap(lasts, (None, 0, None)))
        self.starts = generalization_starts()
        self.params_of = jax.jit(el.Evaluator(problem).space.unflatten)

    def generalization(self, genome):
        """Return from how many starts it lasts 1,000 steps; 0 unless it lasts 100,000 from one."""
        params = self.params_of(genome)
        if not self.lasts(params):
            return 0
        return int(self.lasts_from(params, self.starts, STEPS).sum())


def solve(strategy, problem, examiner, seed):
    """Evolve until a champion passes. Return the evaluations, and its generalization."""
    generalizations = []

    def is_solved(result):
        """As in the paper, test the champion of the best species that has just improved."""
        improved = [x for x in strategy.champions(result.state) if x.stalled == 0]
        if not improved:
            return False
        champion = max(improved, key=lambda x: x.record)
        generalizations.append(examiner.generalization(champion.genome))
        return generalizations[-1] >= STARTS_TO_PASS

    result = el.evolve(
        strategy,
        problem,
        max_evaluations=MAX_EVALUATIONS,
        seed=seed,
        validate_every=1,
        callback=is_solved,
        show_progress=False,
        devices=1,
    )
    return result.evaluations, generalizations[-1]


def row_of(title, problem, seeds):
    examiner = Examiner(problem)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some networks could not grow")
        found = [solve(STRATEGY, problem, examiner, seed) for seed in seeds]
    evaluations, generalizations = np.transpose(found)
    return {
        "Run": title,
        "Seeds solved": tables.count(generalizations >= STARTS_TO_PASS),
        "Evaluations": tables.mean_and_range(evaluations),
        "Published": PUBLISHED_EVALUATIONS,
        "Starts passed": tables.mean_and_range(generalizations),
        "Published starts": PUBLISHED_GENERALIZATION,
    }


def compare(first):
    """The first row decides the check. The others show what its result depends on."""
    seeds = range(first, first + SEEDS)
    plain = row_of("No bias", DoublePole(tilt=1, use_bias=False), seeds)
    tilted = row_of("No bias, from a tilt of 4°", DoublePole(tilt=4, use_bias=False), seeds)
    biased = row_of("With a bias", DoublePole(tilt=1, use_bias=True), seeds)
    is_always_solved = plain["Seeds solved"]["count"] == SEEDS
    is_cheaper = plain["Evaluations"]["value"] <= PUBLISHED_EVALUATIONS
    return [plain, tilted, biased], is_always_solved and is_cheaper
