"""A language model with the settings under which it answers."""

import dataclasses
from typing import Any, NoReturn

from jax import Array

from evojax_lab.core.genome import Params
from evojax_lab.networks.language.model import LanguageModel
from evojax_lab.policy.policy import Policy
from evojax_lab.policy.spaces import Head


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class TextToText(Policy):
    """Its `settings` are arguments of `LanguageModel.generate`."""

    settings: tuple[tuple[str, Any], ...] = ()
    _answers_text = True

    def __init__(self, model: LanguageModel, **settings: Any) -> None:
        vars(self).update(network=model, input_shape=(), input_dtype="str", head=Head("raw", ()))
        vars(self).update(settings=tuple(settings.items()))

    def init(self, key: Array) -> Params:
        return self.network.params

    def step(self, params: Params, stats: Any, carry: Any, observation: Any) -> NoReturn:
        raise TypeError("A language model takes no steps. Call solution(prompt).")

    def _answer(self, params: Params, x: Any, **given: Any) -> Any:
        settings = dict(self.settings) | {name: y for name, y in given.items() if y is not None}
        return self.network.with_params(params).generate(x, **settings)

    def _model(self, params: Params, stats: Any) -> LanguageModel:
        """The model for other uses, whose template is told the true date again."""
        return dataclasses.replace(self.network.with_params(params), _date=None)
