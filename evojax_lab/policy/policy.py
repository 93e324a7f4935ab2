"""A network with what surrounds it: observing, normalising, and decoding outputs into actions.

Problems score through a policy, and solutions act through the same one, so the two cannot differ.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.genome import Params
from evojax_lab.policy import normalizer


@dataclasses.dataclass(frozen=True)
class Head:
    """Turns raw outputs of the given `shape` into what the user wants.

    `kind` is `"raw"` (predictions or logits), `"argmax"` (a discrete action, or -1 for NaN
    outputs) or `"box"` (a continuous action between `low` and `high`, which are flat).
    """

    kind: str
    shape: tuple[int, ...]
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    def __call__(self, outputs: Array) -> Array:
        outputs = outputs.reshape(self.shape)
        if self.kind == "argmax":
            return jnp.where(jnp.isnan(outputs).any(), -1, jnp.argmax(outputs)).astype(jnp.int32)
        if self.kind == "raw":
            return outputs
        low, high = (np.reshape(side, self.shape) for side in (self.low, self.high))
        # Environments write the largest float, or thereabouts, for "no limit".
        is_closed = high - low < 1e30
        start, stop = np.where(is_closed, low, 0), np.where(is_closed, high, 0)
        squashed = (start + stop) / 2 + (stop - start) / 2 * jnp.tanh(outputs)
        return jnp.clip(jnp.where(is_closed, squashed, outputs), low, high).astype(jnp.float32)

    def failed(self, y: Array) -> Array:
        """Whether `y` came from NaN outputs, which an environment might swallow."""
        return y < 0 if self.kind == "argmax" else jnp.isnan(y).any()


@dataclasses.dataclass(frozen=True)
class Policy:
    """A Flax module for inputs of `input_shape`, between `observe` and `head`.

    Its stats are a dict that may hold `"observations"`, the moments of its inputs, and
    `"constants"`, the module's collections other than `params`, which are not evolved.
    """

    network: nn.Module
    input_shape: tuple[int, ...]
    input_dtype: str
    head: Head
    observe: Callable[[Any], Array] | None = None

    def __post_init__(self) -> None:
        example = "MLP(hidden_sizes=(16,)), or from_nnx(model) for an NNX model"
        checks.instance("network", self.network, nn.Module, example)

    def __eq__(self, other: object) -> bool:
        try:
            return type(other) is type(self) and vars(self) == vars(other)
        except (TypeError, ValueError):  # The modules hold different arrays.
            return False

    def __hash__(self) -> int:
        # The module is left to `==`: one with a list among its fields has no hash.
        return hash((type(self.network), self.input_shape, self.head))

    def sized(self, purpose: str | None) -> Self:
        """Fill in an open `out_features`, and check that the outputs suit `purpose`, if any."""
        policy, size = self, self._out_features
        if getattr(self.network, "out_features", 0) is None:
            policy = dataclasses.replace(self, network=self.network.clone(out_features=size))
        outputs, variables = jax.eval_shape(lambda: policy._init(jax.random.key(0)))
        if not jax.tree.leaves(variables.get("params")):
            raise ValueError("The network has no params, so there is nothing to evolve.")
        outputs = outputs[1] if policy.is_recurrent else outputs
        if hasattr(outputs, "shape"):
            flat = (math.prod(self.head.shape),)
            if squeezed(outputs.shape) in (squeezed(self.head.shape), squeezed(flat)):
                return policy
            if purpose is None:
                return dataclasses.replace(policy, head=Head("raw", squeezed(outputs.shape)))
        raise ValueError(
            f"The network's output has shape {jax.tree.map(jnp.shape, outputs)}, but "
            f"{purpose or 'the loss'} needs {self.head.shape or (1,)}. Give its last layer {size} "
            "output(s), or leave out_features=None."
        )

    @property
    def is_recurrent(self) -> bool:
        return hasattr(self.network, "initialize_carry")

    @property
    def _out_features(self) -> int:
        return math.prod(self.head.shape)

    def init(self, key: Array) -> Params:
        return {"params": self._init(key)[1]["params"]}

    def init_stats(self, normalize: bool = False) -> dict[str, Any]:
        stats = {"observations": normalizer.empty(self.input_shape)} if normalize else {}

        def constants() -> dict[str, Any]:
            variables = self._init(jax.random.key(0))[1]
            return {name: tree for name, tree in variables.items() if name != "params"}

        # Few networks have any, and outside `jit` an initialiser compiles for each operation.
        return stats | {"constants": constants()} if jax.eval_shape(constants) else stats

    def initial_carry(self) -> Any:
        if not self.is_recurrent:
            return None
        return self.network.initialize_carry(jax.random.key(0), self.input_shape)

    def see(self, observation: Any) -> Array:
        """Return the network's input, before normalisation."""
        x = jnp.asarray(observation if self.observe is None else self.observe(observation))
        if squeezed(x.shape) != squeezed(self.input_shape):
            raise ValueError(
                f"Expected one input of shape {self.input_shape}, got {x.shape}. "
                "For a batch, use jax.vmap(solution)(inputs)."
            )
        return x.reshape(self.input_shape)

    def act(self, params: Params, stats: Any, carry: Any, x: Array) -> tuple[Any, Array]:
        """Return `(carry, y)` for an `x` from `see`."""
        if "observations" in (stats or {}):
            shift, scale = normalizer.affine(stats["observations"])
            x = (x - shift) * scale
        if self.is_recurrent:
            carry, outputs = self._apply(params, stats, carry, x)
        else:
            outputs = self._apply(params, stats, x)
        return carry, self.head(outputs)

    def check(self, example: np.ndarray) -> None:
        """Refuse an example whose values, which a compiled program cannot test, are wrong."""

    def predict(self, params: Params, stats: Any, example: Any) -> Array:
        """Return what a solution answers to one whole example."""
        if self.is_recurrent:
            raise TypeError(
                "This policy has memory, which a plain call would lose. Start each episode with "
                "carry = solution.initial_carry(), then call carry, y = solution.step(carry, x)."
            )
        return self.act(params, stats, None, self.see(example))[1]

    def outputs(self, params: Params, stats: Any, example: Array, target: Array) -> Array:
        """Return what a loss compares with the example's `target`."""
        return self.predict(params, stats, example)

    def _apply(self, params: Params, stats: Any, *inputs: Any, **options: Any) -> Any:
        variables = {**params, **(stats or {}).get("constants", {})}
        try:
            return self.network.apply(variables, *inputs, **options)
        except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
            raise ValueError(
                "A network must be a pure function of its weights, but this one draws random "
                "numbers or updates its own variables. Give Dropout deterministic=True, and "
                "BatchNorm use_running_average=True."
            ) from error

    def _init(self, key: Array) -> tuple[Any, Any]:
        x = jnp.zeros(self.input_shape, jax.dtypes.canonicalize_dtype(self.input_dtype))
        return self.network.init_with_output(key, *self._arguments(x))

    def _arguments(self, x: Array) -> tuple[Any, ...]:
        return (self.initial_carry(), x) if self.is_recurrent else (x,)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def policy_of(problem: Any) -> Policy | None:
    """Return a problem's policy. Users' problems may keep something else under that name."""
    policy = getattr(problem, "policy", None)
    return policy if isinstance(policy, Policy) else None
