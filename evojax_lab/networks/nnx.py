"""A Flax NNX model as a linen module, so that it works wherever those do."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from flax import nnx
from jax import Array

from evojax_lab.core.genome import Params
from evojax_lab.policy.sequences import generates


def from_nnx(model: nnx.Module | Callable[[nnx.Rngs], nnx.Module]) -> "Adapter":
    """Return a network that runs a copy of `model` in evaluation mode, and evolves its `Param`s.

    Args:
        model: a model, whose weights are where the search starts; or a function that builds one
            from `nnx.Rngs`, so that each seed, and each member of a GA, gets its own.

    >>> from flax import nnx
    >>> network = el.from_nnx(lambda rngs: nnx.Linear(1, 1, rngs=rngs))
    >>> weights = {"kernel": np.array([[2.0]]), "bias": np.zeros(1)}
    >>> network.to_nnx({"params": {"model": weights}}).kernel.shape
    (1, 1)
    """
    is_built = isinstance(model, nnx.Module)
    if not is_built and (isinstance(model, type | nn.Module) or not callable(model)):
        raise TypeError(
            "from_nnx takes an NNX model, or a function such as `lambda rngs: nnx.Linear(4, 2, "
            f"rngs=rngs)`; got {model!r}. A linen module needs no adapter."
        )
    example: Any = nnx.clone(model if is_built else model(nnx.Rngs(0)))
    example.eval()
    parts = _Parts(*nnx.split(example, nnx.Param, nnx.RngState, ...), None if is_built else model)  # type: ignore[call-arg]
    if hasattr(example, "initialize_carry"):
        return _Recurrent(parts)
    if generates(example):
        return _Generative(parts, getattr(example, "pad_token", None))
    return Adapter(parts)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Parts:
    """A split model, in a box that linen does not look into."""

    graph: Any
    params: Any
    rngs: Any
    others: Any
    build: Any

    def draw(self, key: Array) -> dict[str, Any]:
        params = (
            self.params if self.build is None else nnx.state(self.build(nnx.Rngs(key)), nnx.Param)
        )
        return nnx.to_pure_dict(params)

    def merge(self, params: Any, others: Any = None) -> Any:
        states = nnx.clone((self.params, self.others, self.rngs))
        nnx.replace_by_pure_dict(states[0], params)
        nnx.replace_by_pure_dict(states[1], others or {})
        return nnx.merge(self.graph, *states)


class Adapter(nn.Module):
    """What `from_nnx` returns."""

    parts: _Parts

    def setup(self) -> None:
        self.weights = self.param("model", self.parts.draw)
        self.others = self.variable("state", "model", nnx.to_pure_dict, self.parts.others)

    def __call__(self, *inputs: Any) -> Any:
        return self.parts.merge(self.weights, self.others.value)(*inputs)

    @nn.nowrap
    def to_nnx(self, params: Params) -> Any:
        """Return a new NNX model that holds `params`, such as `result.solution.params`."""
        return self.parts.merge(params["params"]["model"])


class _Recurrent(Adapter):
    @nn.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Any:
        return self.parts.merge({}).initialize_carry(input_shape, nnx.Rngs(rng))


class _Generative(Adapter):
    pad_token: int | None = None

    def __call__(self, source: Array, target: Array) -> Array:
        return super().__call__(source, target)

    def generate(self, source: Array, length: int) -> Array:
        return self.parts.merge(self.weights, self.others.value).generate(source, length)
