"""Between Optuna's distributions and our variables."""

from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from evojax_lab.core.variables import Choice, Integer, Real, Variable

Distributions = dict[str, BaseDistribution]

_MAX_INTEGER = 10**5  # A wider one is a float that is rounded, as genes may not resolve it.
_FIRST_PATIENCE = 3  # trials


class Range:
    """The range in which a parameter is searched, while a study changes its own.

    A range that depends on other parameters differs from trial to trial, and each change of the
    searched one builds the search anew. So that covers them all, until one has lasted a while.
    """

    def __init__(self, distribution: BaseDistribution) -> None:
        self.searched = distribution
        self._latest = distribution
        self._streak = 0
        self._patience = _FIRST_PATIENCE

    def follow(self, distribution: BaseDistribution) -> None:
        self._streak = self._streak + 1 if distribution == self._latest else 1
        self._latest = distribution
        self.searched = _covering(self.searched, distribution)
        if self._streak >= self._patience and self.searched != distribution:
            self.searched = distribution
            self._patience *= 2  # A streak may have been chance, so the next must be longer.


def as_variable(distribution: Any) -> Variable:
    """A category is searched as its index, and a number with a step as its count of steps."""
    if isinstance(distribution, CategoricalDistribution):
        return Choice(range(len(distribution.choices)))
    low = distribution.low
    high = distribution.high
    step = distribution.step
    if step is None:
        return Real(low, high, log=distribution.log)
    if not distribution.log:
        high = round((high - low) / step)
        low = 0
    kind = Integer if high <= _MAX_INTEGER else Real
    return kind(low, high, log=distribution.log)


def to_optuna(value: Any, distribution: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[value]
    if distribution.step is None:
        return value
    if distribution.log:
        return round(value)
    return min(distribution.low + round(value) * distribution.step, distribution.high)


def from_optuna(value: Any, distribution: Any) -> Any:
    """Return the value of our variable, or raise a `ValueError` if it has none such."""
    if isinstance(distribution, CategoricalDistribution):
        return int(distribution.to_internal_repr(value))
    if not distribution.low <= value <= distribution.high:
        raise ValueError(f"{value} lies outside {distribution}.")
    if distribution.step is None or distribution.log:
        return value
    return round((value - distribution.low) / distribution.step)


def _covering(old: Any, new: Any) -> BaseDistribution:
    """Return a distribution that holds the values of both, so that all trials lie in one space."""
    is_range = not isinstance(new, CategoricalDistribution)
    if old == new or type(old) is not type(new) or not is_range or old.log != new.log:
        return new
    step = old.step
    is_same_grid = step and step == new.step and _is_whole((old.low - new.low) / step)
    if not is_same_grid:
        step = 1 if isinstance(new, IntDistribution) else None
    return type(new)(min(old.low, new.low), max(old.high, new.high), log=new.log, step=step)


def reflected(value: float, distribution: Any) -> Any:
    """Return a value of a narrower range: that of the wider one, mirrored at its ends.

    Clipping would repeat the ends again and again.
    """
    low = distribution.low
    high = distribution.high
    step = distribution.step
    width = high - low
    offset = (value - low) % (2 * width)
    offset = min(offset, 2 * width - offset)
    if step is not None:
        offset = round(offset / step) * step
    return min(low + offset, high)


def _is_whole(x: float) -> bool:
    return abs(x - round(x)) < 1e-8
