"""Running a traced function again, with rules of our own for some of its values."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
from jax import lax
from jax.extend import core

from evojax_lab.accel import internals
from evojax_lab.core.random import key_type

# The primitives that only call a function, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}

Rule = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]


class Values(dict[Any, Any]):
    """What each variable of a jaxpr holds so far."""

    def __init__(self, traced: core.ClosedJaxpr, args: Sequence[Any]) -> None:
        variables = [*traced.jaxpr.constvars, *traced.jaxpr.invars]
        super().__init__(zip(variables, [*traced.consts, *args], strict=True))

    def read(self, atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else self[atom] for atom in atoms]

    def write(self, eqn: core.JaxprEqn, outputs: Sequence[Any]) -> None:
        self.update(zip(eqn.outvars, outputs, strict=True))


def replay(traced: core.ClosedJaxpr, args: Sequence[Any], special: Any, rule: Rule) -> list[Any]:
    """Evaluate a jaxpr. An equation with a `special` input gets its outputs from `rule`."""
    values = Values(traced, args)
    for eqn in needed(traced.jaxpr):
        inputs = values.read(eqn.invars)
        name = eqn.primitive.name
        if not any(isinstance(x, special) for x in inputs):
            values.write(eqn, internals.bind(eqn, *inputs))
        elif name in CALLS:
            called = closed(eqn.params[CALLS[name]])
            values.write(eqn, replay(called, inputs, special, rule))
        else:
            values.write(eqn, rule(eqn, inputs))
    return values.read(traced.jaxpr.outvars)


def closed(jaxpr: Any, consts: Sequence[Any] = ()) -> core.ClosedJaxpr:
    """Return a jaxpr with the values of its constants. One that has them already is left alone."""
    if not hasattr(jaxpr, "consts"):  # jax 0.10, where open and closed jaxprs are two classes
        return core.ClosedJaxpr(jaxpr, consts)
    return jaxpr.with_consts(consts) if consts else jaxpr


def pruned(fn: Callable[[], Any]) -> Any:
    """Return `fn()`, and compute nothing that its result does not need, inside rollouts too.

    JAX drops dead code only as it lowers a program, and then not from the body of a `while_loop`.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)()
    jaxpr = traced.jaxpr
    unnamed = jaxpr.debug_info.with_unknown_names()
    opened = jaxpr.replace(constvars=[], invars=jaxpr.constvars, debug_info=unnamed)
    jaxpr, _ = internals.without_dead_code(opened, [True] * len(jaxpr.outvars), kept_inputs=True)
    outputs = core.jaxpr_as_fun(closed(jaxpr))(*traced.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def scan_inputs(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> tuple[Sequence[Any], ...]:
    """Split the inputs of a `scan` into its constants, its carry, and what it scans over."""
    body = eqn.params["jaxpr"].jaxpr

    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        # The primitive's own counts have other names in each version of JAX.
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    stop = count_unstacked(eqn.invars, body.invars)
    start = stop - count_unstacked(eqn.outvars, body.outvars)
    return inputs[:start], inputs[start:stop], inputs[stop:]


def rescan(
    eqn: core.JaxprEqn, run: Callable[..., list[Any]], carry: Sequence[Any], xs: Sequence[Any]
) -> list[Any]:
    """Loop as a `scan` does, with `run(body, [*carry, *x])` for each step."""

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = run(eqn.params["jaxpr"], [*carry, *x])
        return outputs[: len(carry)], outputs[len(carry) :]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    last, ys = lax.scan(step, list(carry), list(xs), **options)
    return last + ys


def needed(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    """Drop dead equations, such as the step key of an environment that draws nothing."""
    live = {id(atom) for atom in jaxpr.outvars}
    kept = []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or any(id(var) in live for var in eqn.outvars):
            live.update(id(atom) for atom in eqn.invars)
            kept.append(eqn)
    return kept[::-1]


def without_fixed_work(
    traced: core.ClosedJaxpr, args: Sequence[Any], outputs: Sequence[bool]
) -> tuple[core.ClosedJaxpr, list[Any]]:
    """Do now the work that needs only constants and the `args` that are not None.

    Return the rest, which computes the chosen `outputs` from the other arguments and then from
    some values, and those values. The equations are only rearranged: nothing is traced again.
    """
    given = {var: x for var, x in zip(traced.jaxpr.invars, args, strict=True) if x is not None}
    free = [var for var in traced.jaxpr.invars if var not in given]
    varying = set(free)
    eqns = []
    inside = []
    literal: set[core.Var] = set()  # made of literals alone

    def add(traced: core.ClosedJaxpr, inputs: Sequence[Any]) -> list[Any]:
        """Append a jaxpr's equations under new names, with those of its `jit`s in line."""
        constvars = [core.Var(var.aval) for var in traced.jaxpr.constvars]
        given.update(zip(constvars, traced.consts, strict=True))
        own = [*traced.jaxpr.constvars, *traced.jaxpr.invars]
        names = dict(zip(own, [*constvars, *inputs], strict=True))

        def renamed(atoms: Sequence[Any]) -> list[Any]:
            return [x if isinstance(x, core.Literal) else names[x] for x in atoms]

        for eqn in needed(traced.jaxpr):
            invars = renamed(eqn.invars)
            variables = {x for x in invars if not isinstance(x, core.Literal)} - literal
            if eqn.primitive.name == "jit" and variables & varying and variables - varying:
                names.update(zip(eqn.outvars, add(eqn.params["jaxpr"], invars), strict=True))
                continue
            outvars = [core.Var(var.aval) for var in eqn.outvars]
            names.update(zip(eqn.outvars, outvars, strict=True))
            eqns.append(eqn.replace(invars=invars, outvars=outvars))
            if variables & varying:
                varying.update(outvars)
            elif not variables:
                literal.update(outvars)
            # XLA folds literals into what reads them, and a broadcast is cheaper than its result.
            if variables & varying or not variables or eqn.primitive.name == "broadcast_in_dim":
                inside.append(eqns[-1])
        return renamed(traced.jaxpr.outvars)

    def part(invars: list[Any], outvars: list[Any], eqns: list[Any]) -> core.Jaxpr:
        info = traced.jaxpr.debug_info.with_unknown_names()
        return core.Jaxpr([], invars, outvars, eqns, debug_info=info)

    outvars = list(compress(add(traced, list(traced.jaxpr.invars)), outputs))
    inside = needed(part([], outvars, inside))
    made = {*free, *(var for eqn in inside for var in eqn.outvars)}
    read = [*(x for eqn in inside for x in eqn.invars), *outvars]
    fixed = list(dict.fromkeys(x for x in read if isinstance(x, core.Var) and x not in made))
    before = part(list(given), fixed, needed(part([], fixed, eqns)))
    values = core.jaxpr_as_fun(closed(before))(*given.values())
    return closed(part(free + fixed, outvars, inside)), values


def origins(jaxpr: core.Jaxpr) -> list[Any]:
    """Return the outputs, with the earlier variable for each that a `jit` only passes through."""
    earlier: dict[int, Any] = {}
    for eqn in (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "jit"):
        inner = eqn.params["jaxpr"].jaxpr
        given = dict(zip(map(id, inner.invars), eqn.invars, strict=True))
        for var, origin in zip(eqn.outvars, origins(inner), strict=True):
            if (x := given.get(id(origin))) is not None:
                earlier[id(var)] = earlier.get(id(x), x)
    return [earlier.get(id(x), x) for x in jaxpr.outvars]


def reads(jaxpr: core.Jaxpr, argument: int) -> bool:
    """Whether the outputs may depend on an input."""
    atoms = [*jaxpr.outvars, *(atom for eqn in needed(jaxpr) for atom in eqn.invars)]
    return any(atom is jaxpr.invars[argument] for atom in atoms)


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yield every equation of a jaxpr, those inside its calls and loops too."""
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from equations(inner)


def is_random(fn: Callable[[Any], Any]) -> bool:
    """Whether `fn(key)` may differ from call to call: it reads its key, or calls back to Python."""
    jaxpr = jax.make_jaxpr(lambda key: fn(key))(key_type()).jaxpr  # Never a cached trace.
    return reads(jaxpr, 0) or any("callback" in eqn.primitive.name for eqn in equations(jaxpr))
