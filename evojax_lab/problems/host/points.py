"""Genomes as the points that Python code is given."""

from typing import Any

import numpy as np

from evojax_lab.core.bounds import box_of
from evojax_lab.core.genome import Layout, Params


class Points:
    """Decodes genomes in NumPy, in the precision of a user's `x0`.

    Attributes:
        layout: that of `x0`, with float64 for plain floats.
        box: the bounds on a genome, in that precision.
    """

    def __init__(self, layout: Layout, bounds: Any) -> None:
        self.layout = layout
        self.box = box_of(bounds, self.layout)

    def canonical(self, genomes: np.ndarray) -> np.ndarray:
        """Return genomes so written that equal points are equal."""
        points = genomes.astype(self.layout.dtype)
        if self.box is not None:
            # The search's float32 may lie just outside: a box of no width may hold only a float64.
            points = points.clip(*self.box)
        return self.layout.snap(points)

    def params(self, genomes: np.ndarray) -> Params:
        """Return the stacked params of `genomes`."""
        return self.layout.unflatten(self.canonical(genomes))
