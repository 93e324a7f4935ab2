"""Evolving the depth, width, activation and learning rate of a network that optax trains."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

import evojax_lab as el
from evojax_lab.core import promotion
from evojax_lab.experiments import datasets
from evojax_lab.experiments.recipe import Recipe

_STEPS = 200
_BATCH = 64


def search() -> Recipe:
    """Search the depth, width, activation and learning rate of a network that Adam trains."""
    known, held_out = datasets.digits()
    train, validation = datasets.split(*known)

    def validation_loss(settings: dict[str, Any], seed: int) -> Array:
        return _trial(settings, seed, train, validation)[0]

    x0 = {
        "layers": el.Integer(1, 3, start=1),
        "log2_width": el.Integer(3, 8, start=3),  # Few widths, as each one compiles.
        "activation": el.Choice(["sigmoid", "tanh", "relu"], start="sigmoid"),
        "learning_rate": el.Real(1e-4, 1, log=True, start=1e-3),
    }
    problem = el.HostProblem(validation_loss, x0, direction="minimize", stochastic=True)
    options = {"generations": 20, "repeats": 4}
    return _Search(el.CMAES(pop_size=10), problem, options, held_out=held_out)


class _Search(Recipe):
    def findings(self, solution: el.Solution) -> dict[str, Any]:
        """Train once more with the chosen settings, and test on what the search never saw."""
        settings = dict(solution.params)
        accuracy = _trial(settings, 0, datasets.digits()[0], self.held_out)[1]
        return {"accuracy": float(accuracy), "width": 2 ** settings.pop("log2_width")} | settings


@promotion.relaxed
def _trial(settings: dict[str, Any], seed: int, train: Any, test: Any) -> tuple[Array, Array]:
    sizes = (2 ** settings["log2_width"],) * settings["layers"]
    network = el.MLP(sizes, settings["activation"], out_features=10)
    return _train(network, settings["learning_rate"], np.uint32(seed), train, test)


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

    x, y = train
    adam = optax.adam(rate)
    weights_key, batches_key = jax.random.split(jax.random.key(seed))
    params = network.init(weights_key, x[0])
    batches = jax.random.randint(batches_key, (_STEPS, _BATCH), 0, len(x))
    (params, _), _ = jax.lax.scan(step, (params, adam.init(params)), batches)
    return loss_and_accuracy(params, *test)
