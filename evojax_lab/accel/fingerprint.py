"""All that a compiled program depends on, read off its trace."""

import dataclasses
import enum
import functools
import hashlib
import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import AbstractValue
from jax.extend import core

from evojax_lab.accel import internals, plain

# An object that stands for another while it is traced holds here what makes two of them alike.
COPIED_FROM = "_evojax_lab_copied_from"

# Names, and rules for transformations that are over once a function is traced.
_IDLE = {
    "jit": {"name"},
    "remat2": {"policy"},
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "custom_vmap_call": {"rule", "in_tree", "out_tree"},
}
_VALUES = bool | int | float | complex | str | bytes | np.dtype | enum.Enum | None


@dataclasses.dataclass(frozen=True, eq=False)
class Fingerprint:
    """Equal ones compile to equal programs. The two hashes hold in any process."""

    code: str  # of the operations and their types
    data: str  # of the constants, those of nested functions too
    objects: tuple[Any, ...] = dataclasses.field(compare=False)  # such as callbacks

    def __eq__(self, other: Any) -> bool:
        is_alike = type(other) is Fingerprint and (self.code, self.data) == (other.code, other.data)
        return is_alike and _is_same(self.objects, other.objects)

    def __hash__(self) -> int:
        return hash((self.code, self.data))


def fingerprint(traces: Sequence[core.ClosedJaxpr], inputs: Sequence[Any] = ()) -> Fingerprint:
    """Return that of some traces. The `inputs`, their first arguments, count as constants."""
    reader = _Reader()
    for trace in traces:
        reader.read_jaxpr(trace, inputs)
    code = hashlib.blake2b(repr(reader.words).encode(), digest_size=16).hexdigest()
    return Fingerprint(code, reader.data.hexdigest(), tuple(reader.objects))


class _Reader:
    def __init__(self) -> None:
        self.words: list[Any] = []
        self.objects: list[Any] = []
        self.data = hashlib.blake2b(digest_size=16)
        # On the plain paths no program is kept, and a fingerprint only serves to notice edits.
        self._finds_programs = not plain.is_on()
        self._type = functools.cache(_type_name)

    def read_jaxpr(self, closed: Any, inputs: Sequence[Any] = ()) -> None:
        jaxpr = getattr(closed, "jaxpr", closed)
        words = self.words
        variables = [*jaxpr.constvars, *jaxpr.invars]
        constants = dict(zip(variables, [*getattr(closed, "consts", ()), *inputs], strict=False))
        numbers: dict[Any, int] = {}

        def define(variables: Sequence[Any]) -> None:
            for variable in variables:
                numbers[variable] = len(numbers)
                words.append(self._type(variable.aval))

        def use(atoms: Sequence[Any]) -> None:
            for atom in atoms:
                if isinstance(atom, core.Literal):
                    words.append(self._type(atom.aval))
                    self._read_array(atom.val)
                    continue
                if atom not in numbers:  # A constant counts from where it is first read.
                    define([atom])
                    self._read_array(constants[atom])
                words.append(numbers[atom])

        define([x for x in variables if x not in constants])
        for eqn in jaxpr.eqns:
            name = eqn.primitive.name
            words.append(name)
            if self._finds_programs:
                self.objects.append(internals.context_of(eqn))
            self.objects.append(eqn.primitive)  # Users' primitives may share a name.
            use(eqn.invars)
            for key in sorted(eqn.params.keys() - _IDLE.get(name, ())):
                self._read(eqn.params[key])
            define(eqn.outvars)
        words.append("return")
        use(jaxpr.outvars)

    def _read(self, x: object) -> None:
        if isinstance(x, _VALUES):
            self.words.append(x)
        elif isinstance(x, tuple | list):
            self.words.append((len(x),))
            for item in x:
                self._read(item)
        elif isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            self.read_jaxpr(x)
        elif isinstance(x, np.ndarray | np.generic):
            self._read_array(x)
        else:
            self.words.append(type(x).__name__)
            self.objects.append(x)

    def _read_array(self, x: object) -> None:
        if isinstance(x, jax.core.Tracer | jax.Ref):
            self.objects.append(x)
            return
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        x = np.asarray(x)
        self.data.update(f"{x.dtype.str}{x.shape}".encode())
        self.data.update(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)


def _type_name(aval: AbstractValue) -> str:
    return " ".join(str(getattr(aval, name, "")) for name in ("dtype", "shape", "weak_type"))


def _is_same(a: Any, b: Any) -> bool:
    """Whether a program may call or hold `a` in the place of `b`, now and from now on."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, _VALUES | jax.tree_util.PyTreeDef):
        return bool(a == b)
    if (parts := _parts(a)) is not None:
        return _is_same(parts, _parts(b))
    is_jax = type(a).__module__.startswith("jax") and not isinstance(a, jax.Array)
    return (is_jax or isinstance(a, frozenset)) and bool(a == b)


def _parts(x: object) -> tuple[Any, ...] | None:
    """Return what decides the behaviour of an object that each trace makes anew, as a lambda."""
    if isinstance(x, types.FunctionType):
        is_jax = x.__globals__.get("__name__", "").startswith("jax.")

        def held(cell: Any) -> Any:
            # A user's variable may be rebound later, so only the very same one will do.
            value = cell.cell_contents
            if is_jax and type(value) is dict:
                return tuple(value.items())
            return value if is_jax or COPIED_FROM in getattr(value, "__dict__", ()) else cell

        cells = map(held, x.__closure__ or ())
        return x.__code__, x.__globals__, x.__defaults__, x.__kwdefaults__, *cells
    if isinstance(x, types.MethodType):
        return x.__func__, x.__self__
    if isinstance(x, functools.partial):
        return x.func, x.args, *x.keywords.items()
    if dataclasses.is_dataclass(x) and type(x).__module__.startswith("jax."):
        return tuple(getattr(x, field.name) for field in dataclasses.fields(x))
    return getattr(x, "__dict__", {}).get(COPIED_FROM)
