"""A winner that can act, and be saved and loaded without its problem."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core.genome import Layout, Params
from evojax_lab.core.problem import Stats
from evojax_lab.io import storage
from evojax_lab.io.storage import Path
from evojax_lab.neat.network import NEATNetwork
from evojax_lab.networks.cnn import CNN
from evojax_lab.networks.mlp import MLP
from evojax_lab.networks.polynomial import Polynomial
from evojax_lab.networks.recurrent import GRU, LSTM, RNN
from evojax_lab.networks.transformer import Transformer
from evojax_lab.policy import sequences
from evojax_lab.policy.policy import Head, Policy

# The networks that a saved solution can rebuild, under the names that files hold.
BUILT_IN = {
    kind.__name__: kind for kind in (MLP, Polynomial, RNN, LSTM, GRU, CNN, Transformer, NEATNetwork)
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """Params, with all that is needed to use them.

    Attributes:
        params: the candidate as the problem's pytree; for a network, what `network.apply` takes.
        stats: the running statistics that it was scored under.
    """

    params: Params
    stats: Stats = None
    _policy: Policy | None = None

    @property
    def network(self) -> nn.Module | None:
        return None if self._policy is None else self._policy.network

    def __call__(self, x: Any) -> Any:
        """Return the action, prediction, logits or tokens for one input, in NumPy."""
        return _on_host(_predict(self._acting(), self.params, self.stats, self._input(x)))

    def initial_carry(self) -> Any:
        """Return the memory at the start of an episode; None for a policy that has none."""
        return self._acting().initial_carry()

    def step(self, carry: Any, x: Any) -> tuple[Any, Any]:
        """Return `(carry, y)` for one observation, for any policy."""
        carry, y = _step(self._acting(), self.params, self.stats, carry, self._input(x))
        return carry, _on_host(y)

    def save(self, path: Path) -> None:
        """Write one file at `path`. If that fails, a file that was there stays whole."""
        self._save(path, {})

    def __repr__(self) -> str:
        network = "" if self.network is None else f" of {type(self.network).__name__}"
        return f"Solution({Layout.of(self.params).dim} parameters{network})"

    def _require_fit(self, policy: Policy | None) -> None:
        """Refuse a problem that would run these weights through another network than their own."""
        if self._policy is None or policy is None:
            return
        own, other = (
            [_describe(p)[x] for x in ("network", "fields")] for p in (self._policy, policy)
        )
        if own != other:
            raise ValueError(
                f"The solution's network is {own}, but the problem's is {other}. Build the problem "
                "with solution.network."
            )

    def _input(self, x: Any) -> Any:
        policy = self._acting()
        is_table = isinstance(x, list) or (isinstance(x, tuple) and policy.observe is None)
        if (is_table or hasattr(x, "__array__")) and not isinstance(x, jax.core.Tracer):
            x = np.asarray(x)
            policy.check(x)
        return x

    def _acting(self) -> Policy:
        if self._policy is None:
            raise TypeError("This solution has no network to call. Its numbers are in .params.")
        return self._policy

    def _save(self, path: Path, history: dict[str, np.ndarray], elites: Any = None) -> None:
        trees = {"params": self.params, "stats": self.stats, "history": history}
        trees |= {} if elites is None else {"elites": elites}
        storage.write(path, trees, {"policy": self._policy and _describe(self._policy)})


def load(
    path: Path,
    *,
    network: nn.Module | None = None,
    like: Params = None,
    observe: Callable[[Any], Array] | None = None,
) -> Solution:
    """Read what `Solution.save` or `Result.save` wrote. Files hold no code, so some need help.

    Args:
        network: the module, if it is your own or has an activation of your own.
        like: params of the same structure, if they hold containers other than dict, list and tuple.
        observe: the problem's `observe` function, if it had one.
    """
    return from_file(path, *storage.read(path), network, like, observe)


def from_file(
    path: Path, trees: dict[str, Any], info: Any, network: Any, like: Params, observe: Any
) -> Solution:
    """Return the solution in what `storage.read` gave."""
    params = trees["params"]
    policy = info["policy"] and _rebuild(info["policy"], network, observe)
    if policy is None and (network is not None or observe is not None):
        raise ValueError(
            f"{path} holds plain params, with no policy. Leave out network and observe."
        )
    if like is None and policy is not None:
        like = jax.eval_shape(lambda: policy.init(jax.random.key(0)))
    if like is not None:
        params = _shaped_like(params, like, path)
    elif classes := storage.unknown_classes(params):
        raise ValueError(
            f"The params in {path} were held in {classes[0]}. Pass like=, params of the same "
            "structure, such as the problem's x0."
        )
    return Solution(on_device(params), on_device(trees["stats"]), policy)


def load_history(path: Path) -> dict[str, np.ndarray]:
    """Read the history that `Result.save` wrote."""
    history = storage.read(path)[0]["history"]
    if not history:
        raise ValueError(f"{path} holds a solution but no history. Result.save writes both.")
    return history


def on_device(tree: Any) -> Any:
    """Return arrays that any device may take. Float64 stays in NumPy if JAX would round it."""

    def convert(leaf: Any) -> Any:
        leaf = np.asarray(leaf)
        is_exact = jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
        return jax.device_put(leaf) if is_exact else leaf

    return jax.tree.map(convert, tree)


def _on_host(y: Array) -> Any:
    """Gymnasium refuses a JAX array as a discrete action."""
    return y if isinstance(y, jax.core.Tracer) else np.array(y)[()]


@functools.partial(jax.jit, static_argnums=0)
def _predict(policy: Policy, params: Params, stats: Stats, example: Any) -> Array:
    return policy.predict(params, stats, example)


@functools.partial(jax.jit, static_argnums=0)
def _step(policy: Policy, params: Params, stats: Stats, carry: Any, x: Any) -> tuple[Any, Array]:
    return policy.act(params, stats, carry, policy.see(x))


def _shaped_like(params: Params, like: Params, path: Path) -> Params:
    """Match leaves by name: a dict and a class of the same fields need not order them alike."""
    found, wanted = storage.by_name(params), storage.by_name(like)
    has, needs = ({name: jnp.shape(x) for name, x in tree.items()} for tree in (found, wanted))
    if has != needs:
        raise ValueError(
            f"The params in {path} have shapes {has}, but the network or like= has {needs}. "
            "Pass the one that the solution was evolved with."
        )
    return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])


def _describe(policy: Policy) -> dict[str, Any]:
    network = policy.network
    names = [f.name for f in dataclasses.fields(network) if f.name not in ("parent", "name")]
    fields = {name: getattr(network, name) for name in names}
    name = type(network).__name__
    can_rebuild = BUILT_IN.get(name) is type(network) and not any(map(callable, fields.values()))
    return {
        "kind": next(name for name, kind in sequences.KINDS.items() if kind is type(policy)),
        "network": name,
        "fields": fields if can_rebuild else None,
        "input_shape": policy.input_shape,
        "input_dtype": policy.input_dtype,
        "head": dataclasses.asdict(policy.head),
        "needs_observe": policy.observe is not None,
    }


def _rebuild(saved: dict[str, Any], network: nn.Module | None, observe: Any) -> Policy:
    if network is None:
        if saved["fields"] is None or saved["network"] not in BUILT_IN:
            raise ValueError(
                f"This solution's network, {saved['network']}, has code of its own, which a file "
                "does not hold. Pass it: load(path, network=...)."
            )
        network = BUILT_IN[saved["network"]](**saved["fields"])
    if saved["needs_observe"] and observe is None:
        raise ValueError(
            "This solution was evolved with an observe function, which a file does not hold. "
            "Pass it: load(path, observe=...)."
        )
    head = Head(saved["head"]["kind"], *(tuple(saved["head"][x]) for x in ("shape", "low", "high")))
    kind = sequences.KINDS[saved.get("kind", "one_input")]
    policy = kind(network, tuple(saved["input_shape"]), saved["input_dtype"], head, observe)
    return policy.sized("the saved solution")
