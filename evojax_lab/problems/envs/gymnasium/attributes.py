"""Sets a Gymnasium environment's attributes for `env_params`, and refuses those that do nothing."""

import contextlib
import copy
import dis
import functools
import inspect
import operator
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from evojax_lab.core import checks
from evojax_lab.problems.envs.env_params import (
    Changes,
    acting_directly,
    is_same,
    with_derived,
    without_effect,
)
from evojax_lab.problems.envs.gymnasium import factories, modules

# For each attribute that is set, by its owner's id and its name: the owner and the value.
Held = dict[tuple[int, str], tuple[object, Any]]

_BY_COMPUTED_NAME = {"getattr", "vars", "__dict__", "attrgetter"}


@contextlib.contextmanager
def changed(env: gymnasium.Env, env_params: Changes, held: Held) -> Iterator[None]:
    """Set attributes of the innermost environment, or of its parts, for one episode.

    `held` notes what the episodes that run beside it have set.
    """
    with contextlib.ExitStack() as stack:
        for path, value in with_derived(env_params, env.unwrapped).items():
            owner = old = env.unwrapped
            for name in str(path).split("."):
                public = (x for x in dir(old) if x[0] != "_" or x == name)
                owner = old
                old = getattr(old, checks.one_of("key of env_params", name, public))
            _, other = held.setdefault((id(owner), name), (owner, value))
            if other is not value and not np.array_equal(other, value):
                raise ValueError(
                    f"The environments share the object that holds {path!r}, so each cannot have "
                    "its own. Have each make its own, or pass num_envs=1."
                )
            if isinstance(old, np.ndarray) and not isinstance(old.base, np.ndarray | None):
                stack.callback(np.copyto, old, old.copy())  # It is a view of MuJoCo's own memory.
                old[...] = value
                continue
            is_array = isinstance(old, np.ndarray) and old.dtype.kind == "f"
            stack.callback(setattr, owner, name, old)
            setattr(owner, name, np.full_like(old, value) if is_array else copy.deepcopy(value))
        yield


def require_effects(env: gymnasium.Env, env_params: Changes, functions: list[Any]) -> None:
    """Refuse a change that no episode would notice. The user's `functions` may read it too."""
    if env_params:
        _refuse_overwritten(env, env_params)
        _refuse_unread(env, env_params, functions)


def _refuse_overwritten(env: gymnasium.Env, env_params: Changes) -> None:
    def after_reset(changes: Changes) -> tuple[Any, Changes]:
        with changed(env, changes, {}):
            observation = copy.deepcopy(env.reset(seed=0)[0])
            found = {path: operator.attrgetter(path)(env.unwrapped) for path in env_params}
            return observation, {path: np.copy(x) for path, x in found.items() if _is_numeric(x)}

    observation, values = after_reset(env_params)
    for path, value in values.items():
        if is_same(value, env_params[path]):
            continue
        others = {name: x for name, x in env_params.items() if name != path}
        usual_observation, usual_values = after_reset(others)
        is_lost = is_same(value, usual_values.get(path))
        if is_lost and data_equivalence(observation, usual_observation):
            fix = "Have a wrapper set it after the reset, or pass it in the reset's options."
            raise without_effect(path, "the environment's reset overwrites it", fix)


def _is_numeric(value: object) -> bool:
    return isinstance(value, int | float | np.number | np.ndarray)


def _refuse_unread(env: gymnasium.Env, env_params: Changes, functions: list[Any]) -> None:
    """Refuse a plain attribute that only the constructor reads.

    This goes by the code, as no trial episode would show a value that only a rare event needs.
    """
    classes = [type(layer) for layer in factories.layers(env)]
    if any(map(_may_read_anything, classes)):
        return
    names = acting_directly(list(with_derived(env_params, env.unwrapped)))
    unread = {name for name in names if _is_plain(env.unwrapped, name)}
    for code in _code_in([*classes, *functions, *modules.defining(classes), *modules.own()]):
        unread -= _attributes_read(code, unread)
        if not unread:
            return
    fix = "Pass it in env_kwargs, or change the attribute that the step does read."
    raise without_effect(min(unread), "no code reads it once the environment is made", fix)


def _is_plain(env: gymnasium.Env, name: str) -> bool:
    """Whether setting this only stores a value: it is neither a dotted path nor a property."""
    return "." not in name and not hasattr(inspect.getattr_static(env, name), "__get__")


def _may_read_anything(kind: type) -> bool:
    """Whether a class of the user's, or of another package, could read any of its attributes."""
    bases = [x for x in kind.__mro__ if issubclass(x, gymnasium.Env)]
    own = [x for x in bases if not x.__module__.startswith("gymnasium.")]
    methods = [member for base in own for member in _acting_members(base)]
    is_computed = any(_BY_COMPUTED_NAME.intersection(x.co_names) for x in _code_in(methods))
    # A compiled method shows nothing of what it reads.
    is_compiled = any(inspect.isroutine(x) and not list(_code_in([x])) for x in methods)
    return is_computed or is_compiled


def _attributes_read(code: CodeType, names: set[str]) -> set[str]:
    """Return those of `names` that the code reads as an attribute, or asks for by name."""
    if "get_wrapper_attr" in code.co_names or "getattr" in code.co_names:
        texts = [x for x in code.co_consts if isinstance(x, str)]
        return names.intersection([*code.co_names, *texts])
    if names.isdisjoint(code.co_names):
        return set()
    loads = (x for x in dis.get_instructions(code) if x.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return names & {x.argval for x in loads}


def _code_in(holders: Iterable[Any]) -> Iterator[CodeType]:
    """Yield the code in modules, classes and functions, except for making and drawing."""
    waiting = list(holders)[::-1]
    seen: dict[int, Any] = {}
    while waiting:
        holder = waiting.pop()
        if id(holder) in seen:
            continue
        seen[id(holder)] = holder
        if isinstance(holder, CodeType):
            yield holder
        waiting += _parts(holder)


def _parts(holder: Any) -> list[Any]:
    if isinstance(holder, CodeType):
        return [x for x in holder.co_consts if isinstance(x, CodeType)]
    if isinstance(holder, FunctionType):
        return [holder.__code__, vars(holder).get("__wrapped__")]
    if isinstance(holder, ModuleType):
        defined = [x for x in vars(holder).values() if isinstance(x, FunctionType | type)]
        return [x for x in defined if x.__module__ == holder.__name__]
    if isinstance(holder, type):
        is_batch = issubclass(holder, gymnasium.vector.VectorEnv)
        return [] if is_batch else [*_acting_members(holder), *holder.__bases__]
    if isinstance(holder, MethodType | staticmethod | classmethod):
        return [holder.__func__]
    if isinstance(holder, functools.partial | functools.cached_property):
        return [holder.func]
    if isinstance(holder, property):
        return [holder.fget]
    return [getattr(holder, "__wrapped__", None)]


def _acting_members(kind: type) -> list[Any]:
    members = {name: x for name, x in vars(kind).items() if hasattr(type(x), "__get__")}
    if issubclass(kind, gymnasium.Env) and not issubclass(kind, gymnasium.Wrapper):
        return [x for name, x in members.items() if name != "__init__" and "render" not in name]
    return list(members.values())
