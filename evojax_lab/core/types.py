"""Names for types that the whole package uses."""

from typing import Any

import jax
import numpy as np

# Nested containers of arrays, which a type checker cannot describe.
PyTree = Any
# An array on a device or on the host. A function that takes either answers in the same library.
Numbers = jax.Array | np.ndarray
