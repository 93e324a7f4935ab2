"""Evolving the width, activation and learning rate of a network that optax trains."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

import evojax_lab as el
from evojax_lab.experiments import datasets
from evojax_lab.experiments.recipe import Recipe

_ACTIVATIONS = "sigmoid", "tanh", "relu"
_STEPS, _BATCH = 200, 64
# Scales are searched by their logarithms, and a choice as a number that is rounded down.
_RANGES = {"log2_width": (2, 8), "activation": (0, len(_ACTIVATIONS)), "log10_rate": (-4, 0)}


class Settings(NamedTuple):
    width: int
    activation: str
    learning_rate: float

    @classmethod
    def of(cls, params: dict[str, Any]) -> "Settings":
        # Widths are powers of two, as each one compiles.
        return cls(
            width=2 ** round(float(params["log2_width"])),
            activation=_ACTIVATIONS[min(int(params["activation"]), len(_ACTIVATIONS) - 1)],
            learning_rate=float(f"{10 ** params['log10_rate']:.3g}"),
        )


def search() -> Recipe:
    """Search the width, activation and learning rate of a network that Adam trains on digits."""
    known, held_out = datasets.digits()
    train, validation = datasets.split(*known)

    def validation_loss(params: dict[str, Any], seed: int) -> Array:
        return _trial(Settings.of(params), seed, train, validation)[0]

    start = {"log2_width": 3.0, "activation": 0.5, "log10_rate": -3.0}
    lower, upper = ({name: sides[i] for name, sides in _RANGES.items()} for i in (0, 1))
    problem = el.HostProblem(
        validation_loss, start, direction="minimize", bounds=(lower, upper), stochastic=True
    )
    options = {"generations": 20, "repeats": 4}
    return _Search(el.CMAES(pop_size=10, sigma=1), problem, options, held_out=held_out)


class _Search(Recipe):
    def findings(self, solution: el.Solution) -> dict[str, Any]:
        """Train once more with the chosen settings, and test on what the search never saw."""
        settings = Settings.of(solution.params)
        accuracy = _trial(settings, 0, datasets.digits()[0], self.held_out)[1]
        return {"accuracy": float(accuracy)} | settings._asdict()


def _trial(settings: Settings, seed: int, train: Any, test: Any) -> tuple[Array, Array]:
    network = el.MLP((settings.width,), settings.activation, out_features=10)
    return _train(network, settings.learning_rate, np.uint32(seed), train, test)


@functools.partial(jax.jit, static_argnums=0)
def _train(network: Any, rate: float, seed: Array, train: Any, test: Any) -> tuple[Array, Array]:
    """Return the loss and the accuracy on `test`, after training from new weights."""

    def loss_and_accuracy(params: Any, x: Array, y: Array) -> tuple[Array, Array]:
        logits = jax.vmap(network.apply, (None, 0))(params, x)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        return loss, (logits.argmax(axis=1) == y).mean()

    def step(carry: Any, rows: Array) -> tuple[Any, None]:
        params, state = carry
        gradient, _ = jax.grad(loss_and_accuracy, has_aux=True)(params, x[rows], y[rows])
        updates, state = adam.update(gradient, state)
        return (optax.apply_updates(params, updates), state), None

    (x, y), adam = train, optax.adam(rate)
    weights_key, batches_key = jax.random.split(jax.random.key(seed))
    params = network.init(weights_key, x[0])
    batches = jax.random.randint(batches_key, (_STEPS, _BATCH), 0, len(x))
    (params, _), _ = jax.lax.scan(step, (params, adam.init(params)), batches)
    return loss_and_accuracy(params, *test)
