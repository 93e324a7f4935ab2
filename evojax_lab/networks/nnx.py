"""A Flax NNX model as a linen module, so that it works wherever those do."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax import nnx
from jax import Array

from evojax_lab.core import promotion
from evojax_lab.networks.adapters import Adapter, Source, adapted
from evojax_lab.networks.weights import Aliases, Trainable, Weights, by_path

_Path = tuple[Any, ...]  # the attributes and indices that lead to a part of a model


@promotion.relaxed
def from_nnx(
    model: nnx.Module | Callable[[nnx.Rngs], nnx.Module], *, trainable: Trainable = None
) -> Adapter:
    """Return a network that runs a copy of `model` in evaluation mode, and evolves its `Param`s.

    Args:
        model: a model, whose weights are where the search starts; or a function that builds one
            from `nnx.Rngs`, so that each seed, and each member of a GA, gets its own.
        trainable: says from a `Param`'s path, such as `"layers/1/kernel"`, whether it is evolved.
            By default all are. A `Param` that layers share is frozen if any of its paths is.
            Given with a model, it also marks the weights as trained.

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
            f"rngs=rngs)`; got {model!r}. A linen module needs no adapter, or with trained "
            "weights from_linen."
        )
    example: Any = nnx.clone(model if is_built else model(nnx.Rngs(0)))
    example.eval()
    graph, params, rngs, others = nnx.split(example, nnx.Param, nnx.RngState, ...)  # type: ignore[misc]
    weights = Weights.of({"model": nnx.to_pure_dict(params)}, trainable, "model", _aliases(example))
    places = jax.tree.map(lambda _: 0.0, params)
    source = _NNX(weights, graph, places, rngs, others, None if is_built else model)
    return adapted(source, example, starts_trained=is_built and trainable is not None)


def _aliases(model: nnx.Module) -> Aliases:
    """NNX lists a shared `Param`, or those of a shared layer, only under the first path."""
    links = [
        (first, other)
        for first, *others in nnx.find_duplicates(model)
        for other in others
        if other[: len(first)] != first  # A layer's link to its parent would give endless paths.
    ]

    def further_paths(path: _Path) -> set[_Path]:
        linked = {
            other + path[len(first) :] for first, other in links if path[: len(first)] == first
        }
        return linked.union(*map(further_paths, linked))

    def as_text(path: _Path) -> str:
        return "/".join(map(str, path))

    params = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {as_text(path): sorted(map(as_text, further_paths(path))) for path, _ in params}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _NNX(Source):
    graph: Any
    places: Any  # the state of the `Param`s, without their arrays
    rngs: Any
    others: Any
    build: Any

    def model(self, params: Any, state: Any = None) -> Any:
        states = nnx.clone((self.places, self.others, self.rngs))
        nnx.replace_by_pure_dict(states[0], self.weights.whole(params)["model"])
        nnx.replace_by_pure_dict(states[1], state or {})
        return nnx.merge(self.graph, *states)

    def draw(self, key: Array) -> dict[str, Any]:
        if self.build is None:
            return self.weights.evolved()
        drawn = nnx.to_pure_dict(nnx.state(self.build(nnx.Rngs(key)), nnx.Param))
        return self.weights.evolved(by_path({"model": drawn}))

    def state(self) -> Any:
        return nnx.to_pure_dict(self.others)

    def initial_carry(self, key: Array, input_shape: tuple[int, ...]) -> Any:
        return self.model({}).initialize_carry(input_shape, nnx.Rngs(key))
