"""A trained model of any library as a linen module, so that it works wherever those do."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from evojax_lab.accel.replay import reads
from evojax_lab.core import checks, promotion
from evojax_lab.core.genome import Params
from evojax_lab.networks.weights import Aliases, Trainable, Weights, by_path
from evojax_lab.policy.sequences import generates


@promotion.relaxed
def from_linen(
    module: nn.Module, variables: Mapping[str, Any], *, trainable: Trainable = None
) -> "Adapter":
    """Return a network that starts from the trained `variables` of a linen `module`.

    Args:
        module: it must be in evaluation mode, and take one example.
        variables: what `module.init` gives, or its `"params"`. Other collections are frozen.
        trainable: says from a weight's path, such as `"Dense_1/kernel"`, whether it is evolved.
            By default all are.

    >>> weights = {"Dense_0": {"kernel": np.ones((2, 1)), "bias": np.zeros(1)}}
    >>> module = el.MLP((), out_features=1)
    >>> network = el.from_linen(module, weights, trainable=lambda x: "bias" in x)
    >>> el.Evaluator(el.SupervisedProblem(network, [[0, 1]], [2], loss="mse")).space.dim
    1
    """
    checks.instance("module", module, nn.Module, "MLP(out_features=2); or use from_nnx")
    checks.instance("variables", variables, Mapping, "what module.init gives")
    variables = variables if "params" in variables else {"params": variables}
    return adapted(_Linen(Weights.of(dict(variables), trainable, "params"), module), module)


@promotion.relaxed
def from_equinox(model: Any, *, trainable: Trainable = None) -> "Adapter":
    """Return a network that runs an Equinox `model` in inference mode, from its own weights.

    Args:
        model: it is called as `model(x)`, on one example.
        trainable: says from a weight's path, such as `"layers/1/weight"`, whether it is evolved.
            By default all arrays of floats are. A weight that `eqx.nn.Shared` ties is frozen if
            any of its paths is.

    >>> import equinox as eqx
    >>> model = eqx.nn.MLP(2, 1, 8, 1, key=jax.random.key(0))
    >>> network = el.from_equinox(model, trainable=lambda path: path.startswith("layers/1"))
    >>> el.Evaluator(el.SupervisedProblem(network, [[0, 1]], [2], loss="mse")).space.dim
    9
    """
    if not any(kind.__module__.startswith("equinox.") for kind in type(model).__mro__):
        raise TypeError(
            f"from_equinox takes an Equinox model, such as eqx.nn.MLP(...); got {model!r}. For "
            "Flax, use from_linen or from_nnx."
        )
    import equinox

    model = equinox.nn.inference_mode(model)
    weights = Weights.of({"model": model}, trainable, "model", _equinox_aliases(model))
    return adapted(_Equinox(weights), model)


def _equinox_aliases(model: Any) -> Aliases:
    """`eqx.nn.Shared` keeps a weight in one place, and fills in the others when it is called."""
    import equinox

    def is_shared(part: Any) -> bool:
        return isinstance(part, equinox.nn.Shared)

    def filled(part: Any) -> Any:
        if is_shared(part):
            return {"pytree": filled(part())}
        return jax.tree.map(lambda x: filled(x) if is_shared(x) else x, part, is_leaf=is_shared)

    weights, rest = equinox.partition(model, equinox.is_inexact_array)

    def filled_weights(weights: Any) -> dict[str, Array]:
        whole = filled(equinox.combine(weights, rest))
        return by_path(equinox.filter(whole, equinox.is_inexact_array))

    aliases: dict[str, list[str]] = {path: [] for path in by_path(weights)}
    for alias in sorted(filled_weights(weights).keys() - aliases.keys()):
        # The copy may be transposed or scaled, so only a trace tells which weight it comes from.
        traced = jax.make_jaxpr(lambda x, alias=alias: filled_weights(x)[alias])(weights)
        for i, others in enumerate(aliases.values()):
            if reads(traced.jaxpr, i):
                others.append(alias)
    return aliases


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Source(abc.ABC):
    """What an adapter knows of a library."""

    weights: Weights

    @abc.abstractmethod
    def model(self, params: Any, state: Any = None) -> Any:
        """Return the user's kind of object, for the collection `params`."""

    def names(self) -> list[str]:
        return ["model"]

    def draw(self, key: Array) -> dict[str, Any]:
        """Return the collection `params` to start from."""
        return self.weights.evolved()

    def state(self) -> Any:
        """Return variables that travel in the stats, if there are any."""
        return None

    def initial_carry(self, key: Array, input_shape: tuple[int, ...]) -> Any:
        return self.model({}).initialize_carry(key, input_shape)


class _Equinox(Source):
    def model(self, params: Any, state: Any = None) -> Any:
        return self.weights.whole(params)["model"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Linen(Source):
    module: nn.Module

    def model(self, params: Any, state: Any = None) -> Any:
        return self.module.bind(self.weights.whole({"params": params}))

    def names(self) -> list[str]:
        return self.weights.names("params")

    def draw(self, key: Array) -> dict[str, Any]:
        return self.weights.evolved()["params"]


def adapted(source: Source, model: Any, starts_trained: bool = True) -> "Adapter":
    """Return the adapter that has the methods of `model`."""
    if hasattr(model, "initialize_carry"):
        return _Recurrent(source, starts_trained)
    if generates(model):
        return _Generative(source, starts_trained, getattr(model, "pad_token", None))
    return (_Causal if getattr(model, "is_causal", False) else Adapter)(source, starts_trained)


class Adapter(nn.Module):
    """What `from_linen`, `from_nnx` and `from_equinox` return."""

    source: Source
    starts_trained: bool

    def setup(self) -> None:
        def draw(key: Array, name: str) -> Any:
            return self.source.draw(key)[name]

        self.evolved = {name: self.param(name, draw, name) for name in self.source.names()}
        has_state = self.source.state() is not None
        self.others = self.variable("state", "model", self.source.state) if has_state else None

    def __call__(self, *inputs: Any) -> Any:
        return self._model()(*inputs)

    @nn.nowrap
    def to_model(self, variables: Params) -> Any:
        """Return a new model of the user's kind, for `variables` such as `solution.params`."""
        variables = jax.tree.map(jax.numpy.asarray, variables)
        return self.source.model(variables["params"], variables.get("state", {}).get("model"))

    @nn.nowrap
    def to_nnx(self, params: Params) -> Any:
        """As `to_model`."""
        return self.to_model(params)

    @nn.nowrap
    def _model(self) -> Any:
        return self.source.model(self.evolved, self.others and self.others.value)


class _Recurrent(Adapter):
    @nn.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Any:
        return self.source.initial_carry(rng, input_shape)


class _Causal(Adapter):
    is_causal = True


class _Generative(Adapter):
    pad_token: int | None = None

    def __call__(self, source: Array, target: Array) -> Array:
        return super().__call__(source, target)

    def generate(self, source: Array, length: int) -> Array:
        return self._model().generate(source, length)
