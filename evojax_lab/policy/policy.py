"""A network with what surrounds it: observing, normalising, and decoding outputs into actions.

Problems score through a policy, and solutions act through the same one, so the two cannot differ.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import checks, promotion, random
from evojax_lab.core.genome import Params
from evojax_lab.core.problem import Problem
from evojax_lab.policy import actions, normalizer, spaces, tracing
from evojax_lab.policy.columns import Columns
from evojax_lab.policy.observations import Encoder
from evojax_lab.policy.spaces import Head

if TYPE_CHECKING:  # A search without a network loads no Flax.
    import flax.linen as nn


@promotion.relaxed
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Policy:
    """A network that acts: it turns observations into actions from a space.

    A problem that keeps one in its attribute `policy`, and whose params are those of `init`, gets
    a `Solution` that acts, saves and loads. To normalise, the problem also returns `init_stats()`
    as its stats, gathers what each episode sees with `init_observed` and `add_observed`, returns
    that as `Evaluation.observed`, and hands `update_stats` on. It may add keys to the stats.

    Args:
        network: a Flax module from one observation to raw outputs. An open `out_features` is
            filled in, and `policy.network` is the result.
        observation_space: anything with the `shape` and `dtype` of an observation, such as a `Box`;
            or a dict or tuple of such, whose parts are joined. An entry `"action_mask"` is no
            input: only actions where it is not zero are taken.
        action_space: a `Discrete`, `Box`, `MultiDiscrete` or `MultiBinary`; or a dict or tuple of
            such, to any depth, whose actions are dicts and tuples too. The spaces of gymnax and
            Gymnasium also work, with their `Dict` and `Tuple`.
        normalize_obs: whether inputs are standardised by the mean and variance in the stats.
        observe: maps an observation to the array that the network sees, or to parts as above.
        one_hot: whether discrete observations are one-hot. By default, those within a dict or a
            tuple are, and a lone one stays an integer, as `nn.Embed` takes it.
        clip_actions: whether outputs are clipped to a `Box`, in place of squashed by tanh.
        sample_actions: whether actions are drawn, on the key of `initial_carry`. Outputs are then
            logits, or for a `Box` the means and then the logs of the standard deviations.

    >>> policy = el.Policy(el.MLP(), el.Box(-1, 1, (4,)), el.Box(0, 1, (2,)))
    >>> params = jax.eval_shape(policy.init, jax.random.key(0))
    >>> carry, action = jax.eval_shape(policy.step, params, None, None, np.zeros(4))
    >>> action.shape
    (2,)
    """

    _answers_text = False  # through `_answer`, in place of `step`

    network: "nn.Module"
    input_shape: tuple[int, ...]
    input_dtype: str
    head: Head
    observe: Callable[[Any], Array] | None = None
    normalize_obs: bool = False
    _columns: tuple[Columns, Columns] = None, None  # of the examples and of the targets
    _has_constants: bool = False  # collections other than `params`, which are not evolved
    _encoder: Encoder | None = None
    _link: str | None = None  # what turns a classifier's outputs into probabilities
    _start_token: int | None = None
    _end_token: int | None = None
    _action_dtype: Any = None  # that of the space, if the head gives another; or those of its parts

    def __init__(
        self,
        network: "nn.Module",
        observation_space: Any,
        action_space: Any,
        *,
        normalize_obs: bool = False,
        observe: Callable[[Any], Array] | None = None,
        one_hot: bool | None = None,
        clip_actions: bool = False,
        sample_actions: bool = False,
    ) -> None:
        seen = observation_space
        x = spaces.example_of(observation_space)
        if observe is not None:
            seen = x = jax.eval_shape(lambda x: _joined(observe(x)), x)
        if one_hot is None:
            one_hot = not hasattr(x, "shape")
        head, purpose = actions.action_head(action_space, bool(clip_actions), bool(sample_actions))
        if (encoder := Encoder.of(seen, one_hot)) is not None:
            x = jax.ShapeDtypeStruct(encoder.shape, np.float32)
            actions.require_fit_mask(encoder.mask, head, purpose)
        options: dict[str, Any] = {"observe": observe, "normalize_obs": bool(normalize_obs)}
        options["_encoder"] = encoder
        options["_action_dtype"] = actions.other_dtypes(action_space, head)
        policy = self._of(network, x.shape, x.dtype.name, head, **options)
        vars(self).update(vars(policy._sized(purpose)))

    def init(self, key: Array) -> Params:
        """Return new params for the network."""
        return {"params": self._init(key)[1]["params"]}

    def initial_carry(self, key: Array | None = None) -> Any:
        """Return the memory at the start of an episode; None for a policy that has none."""
        if not self.head.is_sampled:
            return self._memory(key)
        key, draws = jax.random.split(jax.random.key(0) if key is None else key)
        return self._memory(key), jax.random.key_data(draws)[-2:]

    def step(self, params: Params, stats: Any, carry: Any, observation: Any) -> tuple[Any, Any]:
        """Return `(carry, action)` for one observation."""
        if not self.head.is_sampled:
            return self._act(params, stats, carry, observation)
        if carry is None:
            raise ValueError("This policy draws its actions: start from initial_carry(key).")
        later, now = jax.random.split(random.as_key(carry[1]))
        uniform = random.uniform(now, self.head.shape)
        memory, action = self._act(params, stats, carry[0], observation, uniform)
        return (memory, jax.random.key_data(later)), action

    def _memory(self, key: Array | None = None) -> Any:
        if not self._is_recurrent:
            return None
        key = jax.random.key(0) if key is None else key
        return self.network.initialize_carry(key, self.input_shape)

    def _act(
        self, params: Params, stats: Any, memory: Any, observation: Any, uniform: Any = None
    ) -> tuple[Any, Any]:
        x = self._see(observation)
        moments = normalizer.moments_in(stats)
        encoder = self._encoder
        if moments is not None:
            shift, scale = normalizer.affine(moments)
            if encoder is not None:
                is_kept = encoder.is_one_hot
                shift = jnp.where(is_kept, 0, shift)
                scale = jnp.where(is_kept, 1, scale)
            x = (x - shift) * scale
        elif self.normalize_obs:
            raise ValueError(
                "This policy has normalize_obs=True, but the stats lack its 'observations'. Let "
                "the problem's init_stats return policy.init_stats(), with any keys of your own."
            )
        if self._is_recurrent:
            memory, outputs = self._apply(params, stats, memory, x)
        else:
            outputs = self._apply(params, stats, x)
        return memory, self.head(outputs, self._allowed(observation), uniform)

    def _for_environment(self, action: Any) -> Any:
        """Return an action in the dtype of its space, as Gymnasium's `contains` demands."""
        return actions.with_dtypes(action, self._action_dtype)

    def _allowed(self, observation: Any) -> Array | None:
        return None if self._encoder is None else self._encoder.allowed(self._observed(observation))

    def failed(self, action: Any) -> Array:
        """Whether `action` came from NaN outputs, which a simulator might swallow."""
        return self.head.failed(action)

    def init_stats(self) -> dict[str, Any]:
        """Return a dict of the normaliser's moments, and of variables that are not evolved."""
        stats = {"observations": self.init_observed()} if self.normalize_obs else {}
        return stats | {"constants": self._constants()} if self._has_constants else stats

    def init_observed(self) -> Any:
        """Return the moments of no observations; None without `normalize_obs`."""
        return normalizer.empty(self.input_shape) if self.normalize_obs else None

    def add_observed(self, observed: Any, observation: Any) -> Any:
        """Return `observed` with one more observation in it."""
        return observed and normalizer.add(observed, self._see(observation))

    def update_stats(self, stats: Any, observed: Any) -> Any:
        """Fold in `observed`, which may have leading axes, such as of members and episodes."""
        if observed is None or not self.normalize_obs:
            return stats
        groups = jax.tree.map(
            lambda old, new: jnp.concatenate([old[None], new.reshape(-1, *old.shape)]),
            stats["observations"],
            observed,
        )
        return stats | {"observations": normalizer.pool(groups)}

    def __eq__(self, other: object) -> bool:
        try:
            return type(other) is type(self) and self._fields() == other._fields()
        except (TypeError, ValueError):  # The modules hold different arrays.
            return False

    def __hash__(self) -> int:
        # The module is left to `==`: one with a list among its fields has no hash.
        return hash((type(self.network), self.input_shape, self.head))

    def __repr__(self) -> str:
        return f"Policy({type(self.network).__name__}, {self.input_shape} -> {self.head.shape})"

    def _answer(self, params: Params, x: Any, **given: Any) -> Any:
        raise TypeError("This solution writes no sequences. Call solution(x).")

    @classmethod
    def _of(
        cls, network: "nn.Module", shape: tuple[int, ...], dtype: str, head: Head, **others: Any
    ) -> Self:
        """Build one from its parts, as data sets and files give them."""
        import flax.linen as nn

        example = "MLP(hidden_sizes=(16,)), or from_nnx(model) or from_equinox(model)"
        checks.instance("network", network, nn.Module, example)
        parts = {"network": network, "input_shape": shape, "input_dtype": dtype, "head": head}
        return object.__new__(cls)._replace(**parts, **others)

    def _fields(self) -> list[Any]:
        return [getattr(self, field.name) for field in dataclasses.fields(self)]

    def _replace(self, **changes: Any) -> Self:
        policy = object.__new__(type(self))
        vars(policy).update(vars(self), **changes)
        return policy

    def _sized(self, purpose: str | None) -> Self:
        """Fill in an open `out_features`, and check that the outputs suit `purpose`, if any."""
        policy = self
        size = self._out_features
        if getattr(self.network, "out_features", 0) is None:
            policy = self._replace(network=self.network.clone(out_features=size))
        outputs, variables = jax.eval_shape(lambda: policy._init(jax.random.key(0)))
        if not jax.tree.leaves(variables.get("params")):
            raise ValueError("The network has no params, so there is nothing to evolve.")
        policy = policy._replace(_has_constants=len(variables) > 1)
        outputs = outputs[1] if policy._is_recurrent else outputs
        if hasattr(outputs, "shape"):
            flat = (math.prod(self.head.shape),)
            if squeezed(outputs.shape) in (squeezed(self.head.shape), squeezed(flat)):
                return policy
            if purpose is None:
                return policy._replace(head=Head("raw", squeezed(outputs.shape)))
        raise ValueError(
            f"The network's output has shape {jax.tree.map(jnp.shape, outputs)}, but "
            f"{purpose or 'the loss'} needs {self.head.shape or (1,)}. Give its last layer {size} "
            "output(s), or leave out_features=None."
        )

    @property
    def _is_recurrent(self) -> bool:
        return hasattr(self.network, "initialize_carry")

    @property
    def _out_features(self) -> int:
        return math.prod(self.head.shape)

    def _example(self) -> Any:
        """Return the types of an observation, for a policy without `observe`."""
        if self._encoder is not None:
            return self._encoder.example()
        return jax.ShapeDtypeStruct(
            self.input_shape, jax.dtypes.canonicalize_dtype(self.input_dtype)
        )

    def _observed(self, observation: Any) -> Any:
        return observation if self.observe is None else self.observe(observation)

    def _see(self, observation: Any) -> Array:
        """Return the network's input, before normalisation."""
        if self._encoder is not None:
            return self._encoder.features(self._observed(observation))
        x = jnp.asarray(self._observed(observation))
        if squeezed(x.shape) != squeezed(self.input_shape):
            raise ValueError(
                f"Expected one input of shape {self.input_shape}, got {x.shape}. "
                "For a batch, use jax.vmap(solution)(inputs)."
            )
        return x.reshape(self.input_shape)

    def _check(self, example: np.ndarray) -> None:
        """Refuse an example whose values, which a compiled program cannot test, are wrong."""

    def _predict(self, params: Params, stats: Any, example: Any) -> Array:
        """Return what a solution answers to one whole example."""
        if self._is_recurrent or self.head.is_sampled:
            kept = "memory" if self._is_recurrent else "a key for its draws"
            raise TypeError(
                f"This policy has {kept}, which a plain call would lose. Start each episode with "
                "carry = solution.initial_carry(), then call carry, y = solution.step(carry, x)."
            )
        return self.step(params, stats, None, example)[1]

    def _outputs(
        self, params: Params, stats: Any, example: Array, target: Array, mask: Array | None = None
    ) -> Array:
        """Return what a loss compares with the example's `target`; `mask` marks its real steps."""
        return self._predict(params, stats, example)

    def _apply(self, params: Params, stats: Any, *inputs: Any, **options: Any) -> Any:
        if not isinstance(params, Mapping) or "params" not in params:
            raise ValueError(
                "A policy's params are a dict with the key 'params', as policy.init(key) gives "
                f"them; got {jax.tree.map(jnp.shape, params)}."
            )
        import flax.errors

        variables = self._variables(params, stats)
        try:
            if options:
                return self.network.apply(variables, *inputs, **options)
            return tracing.call(self.network, "apply", variables, *inputs)
        except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
            raise ValueError(
                "A network must be a pure function of its weights, but this one draws random "
                "numbers or updates its own variables. Give Dropout deterministic=True, and "
                "BatchNorm use_running_average=True."
            ) from error

    def _variables(self, params: Params, stats: Any) -> Any:
        if not self._has_constants:
            return params
        given = stats.get("constants") if isinstance(stats, Mapping) else None
        return {**params, **(given or self._constants())}

    def _model(self, params: Params, stats: Any) -> Any:
        """Return the network with these weights in it. An adapter gives its model."""
        return getattr(self.network, "to_model", self.network.bind)(self._variables(params, stats))

    def _constants(self) -> dict[str, Any]:
        variables = self._init(jax.random.key(0))[1]
        return {name: tree for name, tree in variables.items() if name != "params"}

    def _init(self, key: Array) -> tuple[Any, Any]:
        x = jnp.zeros(self.input_shape, jax.dtypes.canonicalize_dtype(self.input_dtype))
        return tracing.call(self.network, "init_with_output", key, *self._arguments(x))

    def _arguments(self, x: Array) -> tuple[Any, ...]:
        return (self._memory(), x) if self._is_recurrent else (x,)


def _joined(seen: Any) -> Any:
    """Return what `observe` gave as one array, if it is a list or tuple of like numbers."""
    shapes = {jnp.shape(x) for x in jax.tree.leaves(seen)}
    return jnp.asarray(seen) if type(seen) in (list, tuple) and len(shapes) == 1 else seen


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def policy_of(problem: Problem) -> Policy | None:
    """Return the `Policy` through which a problem's solutions act, if it has one."""
    policy = problem.policy
    return policy if isinstance(policy, Policy) else None
