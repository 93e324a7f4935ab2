"""The settings of JAX that a program may start with."""

DEVICES = {1: 5, 2: 3, 3: 1, 4: 1}

# Each is the source of the arguments of `jax.config.update`.
X64 = '"jax_enable_x64", True'
RANK_PROMOTION = '"jax_numpy_rank_promotion", "raise"'
DTYPE_PROMOTION = '"jax_numpy_dtype_promotion", "strict"'
OTHERS = {None: 86, X64: 8, RANK_PROMOTION: 3, DTYPE_PROMOTION: 3}
