"""Figures and GIFs. None of them needs a display.

With a `path`, a figure is written there. Without one it is a pyplot figure, for `plt.show()` or a
notebook. Either way it is returned.
"""

from evojax_lab.plot.curves import history
from evojax_lab.plot.diversity import novelty
from evojax_lab.plot.environment import episode
from evojax_lab.plot.search import landscape
from evojax_lab.plot.supervised import boundary, fit

__all__ = ["boundary", "episode", "fit", "history", "landscape", "novelty"]
