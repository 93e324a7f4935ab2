"""Runs our code under JAX's standard promotion, and a user's code under the user's settings.

JAX can be told to refuse implicit broadcasts between ranks, implicit casts between dtypes, and raw
`uint32` keys. Our code relies on all three, as does that of Flax, optax, gymnax and Brax. So each
way into the library is marked with `relaxed`, and each way out to a user's code with `call_users`.
The checks never change a result: they only raise or warn.
"""

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import jax

T = TypeVar("T")
Code = TypeVar("Code", bound=Callable[..., Any])

_LIBRARIES = {"brax", "evojax_lab", "flax", "gymnax", "jax", "mujoco_playground", "optax"}
_SPECIAL_METHODS = {"__init__", "__post_init__", "__call__", "__getitem__"}
_NO_CHANGE = contextlib.nullcontext()
_config: Any = jax.config  # Its attributes are made at run time, where mypy cannot see them.


class _Settings(NamedTuple):
    ranks: Any
    dtypes: Any
    raw_keys: Any


class _Overridden(NamedTuple):
    settings: _Settings
    has_x64: bool


_STANDARD = _Settings(ranks="allow", dtypes="standard", raw_keys="allow")

# The user's settings, while `standard` overrides them. At all other times this holds None.
_overridden = contextvars.ContextVar[_Overridden | None]("overridden", default=None)


# Whether the engine has turned on float64 for a whole run, and the user has not.
_is_widened = contextvars.ContextVar[bool]("is_widened", default=False)


def float64_if(condition: bool) -> contextlib.AbstractContextManager[None]:
    """Turn on float64 for our own code. `users_precision` turns it off around a user's."""
    return _widened(True) if condition and not _config.jax_enable_x64 else _NO_CHANGE


def users_precision() -> contextlib.AbstractContextManager[None]:
    """Return a context with the precision that the enclosing `float64_if` has overridden."""
    return _widened(False) if _is_widened.get() else _NO_CHANGE


@contextlib.contextmanager
def _widened(is_on: bool) -> Iterator[None]:
    token = _is_widened.set(is_on)
    try:
        with jax.enable_x64(is_on):
            yield
    finally:
        _is_widened.reset(token)


def standard() -> contextlib.AbstractContextManager[None]:
    """Return a context with standard promotion, in this thread. The user's settings are kept."""
    current = (
        _config.jax_numpy_rank_promotion,
        _config.jax_numpy_dtype_promotion,
        _config.jax_legacy_prng_key,
    )
    if current == _STANDARD:
        return _NO_CHANGE
    overridden = _Overridden(_Settings(*current), _config.jax_enable_x64)
    return _switched(_STANDARD, overridden)


def users() -> contextlib.AbstractContextManager[None]:
    """Return a context with the settings that the enclosing `standard` has overridden, if any."""
    overridden = _overridden.get()
    if overridden is None:
        return _NO_CHANGE
    settings = overridden.settings
    if _config.jax_enable_x64 != overridden.has_x64:
        # For an objective on the host, the engine turns on float64 around the strategy. A user's
        # strategy then meets a mix of float32 and float64 that is our doing, so it must not raise.
        settings = settings._replace(dtypes=_STANDARD.dtypes)
    return _switched(settings, overridden=None)


def call_users(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a function that a user may have written, under the user's settings if so.

    A library's function in the same place, such as a loss of optax, keeps standard promotion.
    """
    if _overridden.get() is None or _package(fn) in _LIBRARIES:
        return fn(*args, **kwargs)
    with users():
        return fn(*args, **kwargs)


def relaxed(code: Code) -> Code:
    """Have a function, or the public methods and properties of a class, run under `standard`."""
    if isinstance(code, type):
        _relax_members(code)
        return cast(Code, code)
    if original(code) is not code:  # A subclass that names its base's method must keep that one.
        return code

    @functools.wraps(code)
    def with_standard_promotion(*args: Any, **kwargs: Any) -> Any:
        context = standard()
        if context is _NO_CHANGE:  # The usual case; a search calls such methods very often.
            return code(*args, **kwargs)
        with context:
            return code(*args, **kwargs)

    wrapper: Any = with_standard_promotion
    wrapper.__kwdefaults__ = getattr(code, "__kwdefaults__", None)  # `wraps` leaves these out.
    return cast(Code, wrapper)


def relax_if_ours(cls: type) -> None:
    """Apply `relaxed` to a new subclass of a contract, unless a user has written it."""
    if _package(cls) == "evojax_lab":
        _relax_members(cls)


def original(fn: Any) -> Any:
    """Return the function that `relaxed` has wrapped, or `fn` itself if it is no such wrapper."""
    is_wrapper = getattr(fn, "__globals__", None) is globals()
    return getattr(fn, "__wrapped__", fn) if is_wrapper else fn


@contextlib.contextmanager
def _switched(settings: _Settings, overridden: _Overridden | None) -> Iterator[None]:
    token = _overridden.set(overridden)
    try:
        with (
            jax.numpy_rank_promotion(settings.ranks),
            jax.numpy_dtype_promotion(settings.dtypes),
            jax.legacy_prng_key(settings.raw_keys),
        ):
            yield
    finally:
        _overridden.reset(token)


def _relax_members(cls: type) -> None:
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name not in _SPECIAL_METHODS:
            continue
        if isinstance(member, types.FunctionType):
            setattr(cls, name, relaxed(member))
        elif isinstance(member, classmethod):
            setattr(cls, name, classmethod(relaxed(member.__func__)))
        elif isinstance(member, property) and member.fget is not None:
            setattr(cls, name, member.getter(relaxed(member.fget)))
        elif isinstance(member, functools.cached_property):
            member.func = relaxed(member.func)


def _package(code: Any) -> str:
    """Return the name of the top package in which a function, a method or a class was written."""
    while isinstance(code, functools.partial):
        code = code.func
    module = getattr(code, "__module__", None) or ""
    return module.partition(".")[0]
