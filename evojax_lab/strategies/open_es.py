"""OpenAI's evolution strategy (Salimans et al. 2017, arXiv 1703.03864)."""

from collections.abc import Callable

from jax import Array

from evojax_lab.core import checks
from evojax_lab.strategies.gradient import SHAPINGS, GradientES, GradientState, weighted_sum


class OpenES(GradientES):
    """Estimates the gradient of the fitness smoothed by Gaussian noise, and follows it.

    Attributes:
        pop_size: members in a generation.
        sigma: the scale of the noise; a number, one for each parameter, or a pytree.
            By default it follows the range of each that has bounds.
        sigma_decay, sigma_min: sigma's factor in each generation, and where it stops.
        mirrored: whether members come in pairs, `mean + noise` and `mean - noise`. The last
            member of an odd population is then the mean itself.
        shaping: `"centered_ranks"`, `"standardized"`, `"raw"`, or a function like them.
        optimizer: `"adam"`, `"sgd"`, `"clipup"`, or a function of the learning rate, such as
            `optax.lion`. A finished optimiser, such as one with a schedule, works too; it brings
            its own rate, and compiles anew. It sees the params' structure, so masks work.
        learning_rate: passed to `optimizer`. By default it follows the bounds, as sigma does.
        weight_decay: the coefficient of an L2 penalty on the mean, added to the gradient.

    >>> strategy = el.OpenES(pop_size=8, sigma=0.1, learning_rate=0.03)
    >>> population, state = strategy.ask(strategy.init(jax.random.key(0), [0, 0, 0]))
    >>> population.shape
    (8, 3)
    """

    mirrored: bool = True
    shaping: str | Callable[[Array], Array] = "centered_ranks"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.lookup("shaping", self.shaping, SHAPINGS)

    @property
    def _is_mirrored(self) -> bool:
        return self.mirrored

    def _sums(self, state: GradientState, z: Array, fitness: Array, is_paired: bool) -> Array:
        """The fitness-weighted noise (algorithm 1)."""
        weights = checks.lookup("shaping", self.shaping, SHAPINGS)(fitness)
        return weighted_sum(z, weights.astype(z.dtype) / self.pop_size, is_paired)
