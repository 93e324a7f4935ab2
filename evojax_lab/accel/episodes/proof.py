"""No kernel enters a program before it has matched XLA on the device that is to run it.

The comparison is made while the program is lowered, so it covers a user's own `jit` too.
After one failure the process warns, and builds no more kernels.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from evojax_lab.accel.episodes import kernel
from evojax_lab.accel.episodes.tiles import Episodes
from evojax_lab.accel.episodes.unroll import Code, Declined, stored_as
from evojax_lab.accel.fingerprint import fingerprint
from evojax_lab.accel.replay import bind, replay
from evojax_lab.core import errors

_EPISODES, _STEPS = 200, 3
_SCALES = None, 1, 30, 1000  # of the made-up floats: of either sign, and then positive
_TOLERANCE = 1e-3
_MAX_DIFFERENT = 0.05  # of the episodes, as rounding can tip an action or a threshold

_is_allowed = jax.make_user_context(True)  # JAX's cache of lowerings tells its values apart.
_kernels: contextvars.ContextVar[list[Code]] = contextvars.ContextVar("kernels")
_proven: set[Any] = set()
_failures: list[str] = []


@contextlib.contextmanager
def watch() -> Iterator[list[Code]]:
    """List the kernels that enter a program while it is lowered."""
    token = _kernels.set([])
    try:
        yield _kernels.get()
    finally:
        _kernels.reset(token)


def without_kernels(traced: Any) -> Any:
    """Compile a traced program with XLA alone."""
    with _is_allowed(False):
        return traced.lower().compile()


def compiled(traced: Any) -> Any:
    """Compile a traced program, and again without its kernels if that fails."""
    with watch() as kernels:
        try:
            return traced.lower().compile()
        except Exception as error:
            if not kernels:
                raise
            program = without_kernels(traced)
            give_up("made its program fail", error)
            return program


def plan(episodes: Episodes, devices: Sequence[Any]) -> Code:
    """Return the code of the kernel that these devices would try, or raise `Declined`."""
    if obstacle := next(filter(None, map(kernel.device_obstacle, devices)), None):
        raise Declined(obstacle)
    if _failures:
        raise Declined(f"earlier in this process it {_failures[0]}")
    if 0 in episodes.shape:
        raise Declined("there is no episode")
    return kernel.code_of(episodes.step)


def proven_kernel(episodes: Episodes, backend: Any) -> Any:
    """Return a function from the operands to the last carries, or None if XLA must play them."""
    if not _is_allowed.value:
        return None
    try:
        code = plan(episodes, backend.devices())
    except Declined:
        return None
    # Devices that exist only to be compiled for run nothing, neither the proof nor the program.
    if backend.runtime_type != "compile_only_runtime":
        device = backend.local_devices()[0]
        if (key := (fingerprint([episodes.step]), device)) not in _proven:
            try:
                with ThreadPoolExecutor(1) as pool:  # It is outside the caller's trace and mesh.
                    share = pool.submit(share_different, code, episodes.step, device).result()
            except Declined as reason:
                errors.warn(f"The fused GPU kernel is not used for this step, as {reason}.")
                return None
            except Exception as error:
                give_up("failed to compile or run", error)
                return None
            if share > _MAX_DIFFERENT:
                give_up(f"differed from XLA in {share:.0%} of {_EPISODES} trial episodes")
                return None
            _proven.add(key)
    _kernels.get([]).append(code)
    return partial(kernel.play, code, episodes)


def give_up(what: str, error: Exception | None = None) -> None:
    """Build no more kernels, and say why."""
    if error is not None:
        what += f" ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]})"
    _failures.append(what)
    if len(_failures) == 1:
        errors.warn(
            f"The fused GPU kernel {what}. Episodes now run through XLA, which may be slower. "
            "Please report this, with your GPU and your version of jax."
        )


def share_different(code: Code, step: core.ClosedJaxpr, device: Any) -> float:
    """Return the share of some made-up episodes in which the kernel and XLA part ways."""
    rng, count = np.random.default_rng(0), len(step.out_avals)
    avals = [step.out_avals[0], *step.in_avals]
    episodes = Episodes(step, (_EPISODES,), ((0,),) * len(avals))

    def exactly(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        is_product = eqn.primitive.name == "dot_general"
        return bind(
            eqn, *inputs, **{"precision": (lax.Precision.HIGHEST,) * 2} if is_product else {}
        )

    def one_episode(*operands: Array) -> list[Array]:
        def advance(_: Any, state: list[Array]) -> list[Array]:
            stepped = replay(step, [*state[1:], *operands[count:]], object, exactly)
            return [jnp.where(state[0], new, old) for new, old in zip(stepped, state, strict=True)]

        return lax.fori_loop(0, _STEPS, advance, list(operands[:count]))[1:]

    def both(arrays: list[Array]) -> tuple[Array, Array]:
        operands = [
            x if x.dtype == aval.dtype else jax.random.wrap_key_data(x, impl="threefry2x32")
            for x, aval in zip(arrays, avals, strict=True)
        ]
        ours = kernel.play(code, episodes, operands, max_steps=_STEPS)
        expected = jax.vmap(one_episode)(*operands)
        differs = jnp.stack(list(map(_differs, ours, expected))).any(axis=0)
        floats = [x.reshape(_EPISODES, -1) for x in expected if x.dtype == jnp.float32]
        is_finite = jnp.isfinite(jnp.hstack([jnp.zeros((_EPISODES, 1)), *floats])).all(axis=1)
        return differs.mean(), (is_finite & operands[0]).mean()

    compare, worst = jax.jit(both), 0.0
    for scale in _SCALES:  # Two NaNs agree, and prove nothing.
        arrays = [_made_up(rng, aval, scale) for aval in avals]
        arrays[0] = np.arange(_EPISODES) % 4 > 0  # More are over from the start than may differ.
        with jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
            share, finite = map(float, compare(jax.device_put(arrays, device)))
        worst = max(worst, share)
        if finite > 2 * _MAX_DIFFERENT:
            return worst
    raise Declined("no made-up episode gives finite numbers to compare")


def _made_up(rng: np.random.Generator, aval: Any, scale: float | None) -> np.ndarray:
    """Return values for each episode: small ones, which let it go on, and then larger ones."""
    shape, dtype = stored_as(aval)
    if dtype == np.float32:
        scales = np.geomspace(0.02, 1, _EPISODES).reshape(-1, *[1] * len(shape))
        x = scales * rng.standard_normal((_EPISODES, *shape))
        return (x if scale is None else scale * np.abs(x)).astype(dtype)
    high = {"b": 2, "i": 4, "u": 2**32}[dtype.kind]
    return rng.integers(high, size=(_EPISODES, *shape)).astype(dtype)


def _differs(ours: Array, expected: Array) -> Array:
    if ours.dtype == jnp.float32:
        is_same = jnp.isclose(ours, expected, _TOLERANCE, _TOLERANCE / 10, equal_nan=True)
    else:
        is_same = ours == expected
    return ~is_same.all(axis=range(1, ours.ndim))
