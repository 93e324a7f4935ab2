"""A policy as a file holds it: JSON, and the frozen weights of its network."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from evojax_lab.accel import held
from evojax_lab.core.genome import Params
from evojax_lab.core.scorer import Stats
from evojax_lab.io import storage
from evojax_lab.neat.network import NEATNetwork
from evojax_lab.networks.cnn import CNN
from evojax_lab.networks.language.model import LanguageModel
from evojax_lab.networks.language.policy import TextToText
from evojax_lab.networks.mlp import MLP
from evojax_lab.networks.polynomial import Polynomial
from evojax_lab.networks.recurrent import GRU, LSTM, RNN
from evojax_lab.networks.transformer import CausalTransformer, Transformer
from evojax_lab.policy import sequences
from evojax_lab.policy.actions import JoinedHead
from evojax_lab.policy.observations import Encoder, Part
from evojax_lab.policy.policy import Policy
from evojax_lab.policy.spaces import Head

# The networks that a saved solution can rebuild, under the names that files hold.
BUILT_IN = {
    kind.__name__: kind
    for kind in (MLP, Polynomial, RNN, LSTM, GRU, CNN, Transformer, CausalTransformer, NEATNetwork)
}
Frozen = list[dict[str, Any]]


def frozen_weights(policy: Policy | None) -> Frozen:
    boxes = held.boxes(policy)
    return [box.arrays for box in boxes if isinstance(box, held.Frozen) and box.arrays]


def have_same_frozen(a: Policy, b: Policy) -> bool:
    own, other = (storage.by_name(frozen_weights(x)) for x in (a, b))
    return own.keys() == other.keys() and all(_is_same(own[x], other[x]) for x in own)


def _is_same(a: Any, b: Any) -> bool:
    """By value, so that an exported model in float32 equals the one that it came from."""
    return a is b or bool(jnp.array_equal(a, b, equal_nan=True))


def least_version(policy: Policy) -> int:
    """An older reader would take other actions, and say nothing."""
    if _needs_newer_neat(policy.network):
        return 5
    if isinstance(policy, TextToText) and "choices" in dict(policy.settings):
        return 5
    head = policy.head
    if isinstance(head, JoinedHead):
        return 5
    is_new = head.kind in ("multi_argmax", "binary") or head.is_clipped or head.is_sampled
    is_new |= isinstance(policy, TextToText | sequences.NextToken) or bool(frozen_weights(policy))
    if is_new or policy._encoder is not None or policy._end_token is not None:
        return 4
    return 2 if head.kind == "integer" or (head.kind == "argmax" and head.low) else 1


def _needs_newer_neat(network: object) -> bool:
    """Whether it is a `NEATNetwork` that uses a field which readers before version 5 lack."""
    if not isinstance(network, NEATNetwork):
        return False
    return network.recurrent or network.mixed_activations or not network.use_bias


def describe_network(policy: Policy) -> dict[str, Any]:
    network = policy.network
    names = [f.name for f in dataclasses.fields(network) if f.name not in ("parent", "name")]
    fields = {name: getattr(network, name) for name in names}
    if isinstance(network, NEATNetwork) and not _needs_newer_neat(network):
        # Such a network is stored as version 1 to 4, whose readers would refuse these fields.
        del fields["recurrent"], fields["mixed_activations"], fields["use_bias"]
    name = type(network).__name__
    can_rebuild = BUILT_IN.get(name) is type(network) and not any(map(callable, fields.values()))
    return {"network": name, "fields": fields if can_rebuild else None}


def describe(policy: Policy) -> dict[str, Any]:
    if isinstance(policy, TextToText):
        return {"kind": "text", "settings": dict(policy.settings)} | policy.network._description()
    kinds = {kind: name for name, kind in sequences.KINDS.items()}
    if type(policy) not in kinds:
        raise TypeError(
            f"A file cannot hold {type(policy).__name__}, a subclass of Policy. Put its code in "
            "the network or in observe; or save only the numbers, as Solution(params, stats)."
        )
    return describe_network(policy) | {
        "kind": kinds[type(policy)],
        "columns": policy._columns,
        "normalize_obs": policy.normalize_obs,
        "input_shape": policy.input_shape,
        "input_dtype": policy.input_dtype,
        "head": dataclasses.asdict(policy.head),
        "encoder": policy._encoder and dataclasses.asdict(policy._encoder),
        "needs_observe": policy.observe is not None,
        **{name: getattr(policy, f"_{name}") for name in _OPTIONAL},
    }


_OPTIONAL = "link", "start_token", "end_token", "action_dtype"


def rebuild(
    saved: dict[str, Any],
    params: Params,
    stats: Stats,
    frozen: Frozen,
    network: nn.Module | None,
    observe: Any,
) -> Policy:
    if saved.get("kind") == "text":
        model = LanguageModel._described(saved, params, frozen[0] if frozen else {})
        return TextToText(model, **saved["settings"])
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
    head = _head(saved["head"])
    kind = sequences.KINDS[saved.get("kind", "one_input")]
    normalize_obs = saved.get("normalize_obs", isinstance(stats, dict) and "observations" in stats)
    names = tuple(x and tuple(x) for x in saved.get("columns", (None, None)))
    options = {"observe": observe, "normalize_obs": normalize_obs, "_columns": names}
    options |= _tuples({f"_{name}": saved.get(name) for name in _OPTIONAL})
    options["_encoder"] = saved.get("encoder") and Encoder(
        *(tuple(Part(**_tuples(x)) for x in saved["encoder"][name]) for name in ("parts", "mask"))
    )
    policy = kind._of(network, tuple(saved["input_shape"]), saved["input_dtype"], head, **options)
    return _with_frozen(policy, frozen)._sized("the saved solution")


def _head(saved: dict[str, Any]) -> Head:
    fields = _tuples({name: saved[name] for name in {"kind", "shape", "low", "high", *saved}})
    if "parts" not in fields:
        return Head(**fields)
    fields["parts"] = tuple(map(_head, fields["parts"]))
    return JoinedHead(**fields)


def _with_frozen(policy: Policy, frozen: Frozen) -> Policy:
    """Return it with a file's frozen weights, as the network may have been built afresh."""
    own = frozen_weights(policy)
    has, needs = (jax.tree.map(np.shape, x) for x in (frozen, own))
    if has != needs:
        raise ValueError(
            f"The file's frozen weights have shapes {has}, but the network's have {needs}. Pass "
            "the same model, with the same trainable=."
        )
    boxes = {id(old): held.Frozen(new) for old, new in zip(own, frozen, strict=True)}
    return held.replaced(policy, lambda box: boxes.get(id(box.arrays), box))


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
