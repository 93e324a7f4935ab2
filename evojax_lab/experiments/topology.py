"""Growing networks with NEAT."""

import math

import evojax_lab as el
from evojax_lab.experiments.recipe import Recipe


def xor() -> Recipe:
    """Grow a network for XOR with NEAT."""
    x = [[0, 0], [0, 1], [1, 0], [1, 1]]
    y = [0, 1, 1, 0]
    # One wrong answer of the four would cost this much alone.
    solved = math.log(2) / 4
    return Recipe(
        el.NEAT(pop_size=150),
        el.SupervisedProblem(el.NEATNetwork(), x, y, loss="binary_cross_entropy"),
        {"generations": 300, "target": solved},
        reference=("solved at", solved),
        figures=("network.png",),
    )
