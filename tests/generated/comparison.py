"""Decides whether the first scores of the fast path agree with those of the plain path.

The two paths add numbers in different orders, so their scores differ by rounding errors. Where two
actions almost tie, such an error flips the action, and that member plays another episode.

- A member agrees if its scores differ by at most 0.1% of its own size plus the typical size.
- Where there are actions, 2% of the members, rounded up, may disagree. Elsewhere none may.
- A result of `LowRankES`, or of a large population, keeps no members. Then the generation's mean
  score is compared, to 0.1%. Where there are actions a flip moves the mean too, so it gets 1%.
"""

import math

import numpy as np

RELATIVE = 1e-3
ABSOLUTE = 1e-6
SHARE_FLIPPED = 0.02
RELATIVE_WITH_FLIPS = 1e-2


def compare_members(fast, plain, *, has_actions: bool) -> str:
    """Return how the scores `[members, ...]` disagree, or "" if they agree."""
    allowed = 0
    if has_actions:
        allowed = math.ceil(SHARE_FLIPPED * len(plain))
    return _compare(fast, plain, RELATIVE, allowed)


def compare_means(fast, plain, *, has_actions: bool) -> str:
    """Return how the mean scores of a generation disagree, or "" if they agree."""
    relative = RELATIVE
    if has_actions:
        relative = RELATIVE_WITH_FLIPS
    # `_compare` allows the share twice: of a score's own size, and of the typical size.
    return _compare([fast], [plain], relative / 2, allowed=0)


def _compare(fast, plain, relative, allowed):
    fast = np.asarray(fast, float)
    plain = np.asarray(plain, float)
    if fast.shape != plain.shape:
        return f"The scores have the shape {fast.shape}, but {plain.shape} on the plain path."
    finite = plain[np.isfinite(plain)]
    if not finite.size:
        return "No score of the plain path is finite."

    # A score near zero may be a sum of large terms, so its error follows the typical size. The
    # median keeps one huge score from widening the tolerance of all the others.
    typical = np.median(np.abs(finite))
    absolute = ABSOLUTE + relative * typical
    is_close = np.isclose(fast, plain, rtol=relative, atol=absolute, equal_nan=True)
    wrong = np.flatnonzero(~is_close.reshape(len(plain), -1).all(axis=1))
    if len(wrong) <= allowed:
        return ""
    shown = wrong[:5]
    return (
        f"{len(wrong)} of {len(plain)} scores disagree, where {allowed} may. Those at {shown} are "
        f"{fast[shown].tolist()}, but {plain[shown].tolist()} on the plain path."
    )
