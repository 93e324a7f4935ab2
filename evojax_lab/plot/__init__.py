"""Figures and GIFs. None of them needs a display.

With a `path`, a figure is written there. Without one it is a pyplot figure, for `plt.show()` or a
notebook. In place of a path you can pass your own matplotlib axes. The figure is always returned.
"""

from evojax_lab.plot.curves import history, sweep
from evojax_lab.plot.diversity import novelty
from evojax_lab.plot.elites import archive, front
from evojax_lab.plot.environment import episode
from evojax_lab.plot.exploration import maze
from evojax_lab.plot.search import landscape
from evojax_lab.plot.supervised import boundary, fit
from evojax_lab.plot.topology import network

__all__ = [
    "archive",
    "boundary",
    "episode",
    "fit",
    "front",
    "history",
    "landscape",
    "maze",
    "network",
    "novelty",
    "sweep",
]
