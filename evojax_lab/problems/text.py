"""A language model's replies, judged by a plain Python reward."""

import concurrent.futures
import dataclasses
import datetime
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.core import checks, promotion
from evojax_lab.core.errors import EvolutionError, warn
from evojax_lab.core.genome import Params
from evojax_lab.core.problem import Problem
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats
from evojax_lab.networks.language import choosing, generation
from evojax_lab.networks.language.model import BATCH, SHORTEST, LanguageModel, sampling_keys
from evojax_lab.networks.language.policy import TextToText
from evojax_lab.networks.language.text import as_list
from evojax_lab.problems.data import require_aligned
from evojax_lab.problems.network import derived

_LEAST_SHARED = 8  # tokens; fewer are not worth compiling the layers once more
# Some chat templates put the date in each prompt. With the true one, a member's score would change
# overnight, so that a run could neither be repeated nor resumed.
_DATE = datetime.datetime(2025, 1, 1)
Draw = tuple[int, tuple[int, int] | None]  # a prompt, and the key that its reply is sampled on


class TextProblem(Problem):
    """Scores a language model by the mean reward of its replies.

    Args:
        model: a `LanguageModel`. The search starts from its weights.
        prompts: texts, or lists of messages such as `{"role": "user", "content": "Hello"}`.
        reward: any Python function `(prompt, reply) -> number`.
        targets: something for each prompt, which `reward` then gets as a third argument.
        choices: the only replies that are allowed, such as `["Yes", "No"]`. At a `temperature`
            above 0 a member then gets the exact mean of their rewards, each weighted by its
            chance, which teaches far more than one drawn reply does.
        max_new_tokens: the longest reply, if there are no `choices`.
        batch_size: prompts drawn for each generation, the same for all its members; None for all.
        temperature: 0 for the likeliest tokens; otherwise they are drawn.
        chat: whether prompts go through the model's chat template; by default, if it has one.
        executor: a `concurrent.futures` executor, which is given all of a generation's rewards.
        direction: `"maximize"` or `"minimize"`.

    A chat template that asks for the date is told 1 January 2025, here and in the solution.

    >>> model = el.LanguageModel.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> def brevity(prompt, reply): return -len(reply)
    >>> el.TextProblem(model, ["Why is it blue?", "Who won?"], brevity, batch_size=1).stochastic
    True
    """

    starts_trained = True

    def __init__(
        self,
        model: LanguageModel,
        prompts: Any,
        reward: Callable[..., Any],
        *,
        targets: Any = None,
        choices: Sequence[str] | None = None,
        max_new_tokens: int = 32,
        batch_size: int | None = None,
        temperature: float = 0.0,
        chat: bool | None = None,
        executor: concurrent.futures.Executor | None = None,
        direction: str = "maximize",
    ) -> None:
        checks.instance("model", model, LanguageModel, "LanguageModel.load(name)")
        checks.executor(executor)
        require_aligned(prompts, targets, ("prompts", "targets"))
        self._prompts = as_list("prompts", prompts)
        self._targets = None if targets is None else as_list("targets", targets)
        counts = len(self._prompts), len(self._targets or ())
        if not self._prompts or (targets is not None and counts[0] != counts[1]):
            raise ValueError(
                f"There are {counts[0]} prompts and {counts[1]} targets. Give at least one prompt, "
                "and if any targets, one for each."
            )
        arguments = ("prompt", "reply") if targets is None else ("prompt", "reply", "target")
        checks.takes("reward", "None" if reward is None else reward, *arguments)
        self.reward = reward
        self.executor = executor
        self.direction = checks.one_of("direction", direction, ("maximize", "minimize"))
        self.batch_size = None if batch_size is None else checks.count("batch_size", batch_size)
        count = checks.count("max_new_tokens", max_new_tokens)
        temperature = checks.real("temperature", temperature, minimum=0)
        self._model = model
        dated = dataclasses.replace(model, _date=_DATE)
        self._choices = () if choices is None else choosing.checked(choices)
        self._is_sampled = temperature > 0 and not self._choices
        settings = {"max_new_tokens": count, "temperature": temperature, "chat": chat}
        if self._choices:
            self.policy = TextToText(dated, **settings, choices=self._choices)
            self._encoded, self._choice_tokens = dated._with_choices(
                self._prompts, chat, self._choices
            )
        else:
            self.policy = TextToText(dated, **settings)
            self._encoded = dated._prepared(self._prompts, chat, count, temperature)
        self._tokens = [x.tokens for x in self._encoded]
        # A checkpoint compares a problem's public attributes.
        self.checksum = _checksum([self._tokens, self._targets, count, temperature, *self._choices])

    @derived
    def stochastic(self) -> bool:
        """Whether prompts or tokens are drawn. Set it for a reward that is noisy."""
        return self._size < len(self._prompts) or self._is_sampled

    @property
    def _size(self) -> int:
        return min(self.batch_size or len(self._prompts), len(self._prompts))

    @property
    def model(self) -> LanguageModel:
        """The model that the search starts from."""
        return self._model

    def init(self, key: Array) -> Params:
        return self.policy.init(key)

    def scorer(self) -> Scorer:
        return ChoiceScorer(self) if self._choices else TextScorer(self)


class TextScorer(Scorer):
    """Has all the members answer on the device, and then calls the reward for each reply."""

    maps_members = True
    summary = "Members write their replies on the device, and only the rewards run in Python."

    def __init__(self, problem: TextProblem) -> None:
        self._problem = problem
        self._settings = dict(problem.policy.settings)
        columns = zip(*(tokens[:-1] for tokens in problem._tokens), strict=False)
        shared = len(list(itertools.takewhile(lambda x: len(set(x)) == 1, columns)))
        self._shared = shared if shared >= _LEAST_SHARED and problem._size > 1 else 0
        self._longest = max(map(len, problem._tokens)) - self._shared
        self._has_warned = False

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        draws = self._draws(np.asarray(jax.random.key_data(key)))
        size = math.ceil(len(draws) / math.ceil(len(draws) / BATCH))
        values = self._rewards(self._answers(members, draws, size), draws).mean(axis=1)
        is_flat = len(values) > 1 and (values == values[0]).all()
        if is_flat and members.generation is not None and not self._has_warned:
            self._has_warned = True
            warn(
                f"All {len(values)} members of generation {int(members.generation) + 1} got the "
                f"same reward, {values[0]:.4g}, so it taught nothing. Unless that is the best "
                "there is, raise sigma so that replies differ, give partial credit in the reward, "
                "or raise batch_size or max_new_tokens."
            )
        return Evaluation(values)

    def repeat(self, keys: Array, members: Members, stats: Stats) -> np.ndarray:
        """A prompt that several keys draw is answered once, unless replies are sampled."""
        draws = [x for key in np.asarray(jax.random.key_data(keys)) for x in self._draws(key)]
        places = {draw: i for i, draw in enumerate(dict.fromkeys(draws))}
        most = len(places if self._problem._is_sampled else self._problem._tokens)
        # One at a time, as each is a whole model.
        each = (members[i : i + 1] for i in range(len(members)))
        answers = np.concatenate([self._answers(x, list(places), min(BATCH, most)) for x in each])
        rewards = self._rewards(answers[:, [places[draw] for draw in draws]], draws)
        return rewards.reshape(len(members), len(keys), -1).mean(axis=2).T

    def _draws(self, key: np.ndarray) -> list[Draw]:
        count = len(self._problem._tokens)
        size = self._problem._size
        rows = np.sort(np.random.default_rng(key).choice(count, size, replace=False)).tolist()
        is_sampled = self._problem._is_sampled
        keys = map(tuple, sampling_keys(key, size).tolist()) if is_sampled else [None] * size
        return list(zip(rows, keys, strict=True))

    def _answers(self, members: Members, draws: list[Draw], size: int) -> np.ndarray:
        """Return the answers `[members, draws, ...]`, which are computed in batches of `size`."""
        parts = [self._answer(members, *x) for x in self._batches(draws, size)]
        return np.concatenate(parts, axis=1)[:, : len(draws)]

    def _answer(self, members: Members, rows: list[int], batch: generation.Batch) -> np.ndarray:
        """Return the tokens `[members, rows, max_new_tokens]`."""
        return members.map(generation.replies, *self._problem.model._rest, batch)

    def _rewards(self, answers: np.ndarray, draws: list[Draw]) -> np.ndarray:
        """Return `[members, draws]`; NaN for a reply that came from logits of NaN."""
        problem = self._problem
        model = self._problem.policy.network
        calls = {}
        for member, column in np.ndindex(answers.shape[:2]):
            if not generation.has_failed(reply := answers[member, column]):
                row = draws[column][0]
                text = model._text.decode(reply, problem._encoded[row])
                calls[member, column] = _reward_arguments(problem, row, text)
        rewards = np.full(answers.shape[:2], np.nan)
        for place, reward in zip(calls, _called(problem, list(calls.values())), strict=True):
            rewards[place] = reward
        return rewards

    def _batches(
        self, draws: list[Draw], size: int
    ) -> Iterator[tuple[list[int], generation.Batch]]:
        for start in range(0, len(draws), size):
            rows, keys = zip(*(draws[start : start + size] + draws[-1:] * size)[:size], strict=True)
            prompts = [self._problem._tokens[row] for row in rows]
            # Each length compiles a program, so only much shorter prompts get their own.
            length = self._longest
            needed = max(map(len, prompts)) - self._shared
            while length // 2 >= max(needed, 2 * SHORTEST):
                length //= 2
            batch = generation.Batch.of(
                prompts,
                self._shared,
                length,
                keys=None if keys[0] is None else np.array(keys, np.uint32),
                temperature=self._settings["temperature"],
                max_new_tokens=self._settings["max_new_tokens"],
            )
            yield list(rows), batch


class ChoiceScorer(TextScorer):
    """A member's answer to a prompt is the log-likelihood of each choice, in place of tokens."""

    summary = "Members weigh the choices on the device, and only the rewards run in Python."

    def _answer(self, members: Members, rows: list[int], batch: generation.Batch) -> np.ndarray:
        batch = batch.replace(choices=self._problem._choice_tokens[rows])
        return members.map(choosing.log_likelihoods, *self._problem.model._rest, batch)

    def _rewards(self, answers: np.ndarray, draws: list[Draw]) -> np.ndarray:
        """All members have the same choices, so the reward is called once for each."""
        problem = self._problem
        calls = [_reward_arguments(problem, row, x) for row, _ in draws for x in problem._choices]
        rewards = np.reshape(_called(problem, calls), (len(draws), -1))
        chances = choosing.chances(answers, self._settings["temperature"])
        # A reward of NaN fails only the members that might give that reply.
        return np.sum(chances * np.where(chances == 0, 0, rewards), axis=-1)


def _reward_arguments(problem: TextProblem, row: int, reply: str) -> tuple[Any, ...]:
    target = () if problem._targets is None else (problem._targets[row],)
    return problem._prompts[row], reply, *target


def _called(problem: TextProblem, calls: list[tuple[Any, ...]]) -> list[float]:
    executor = problem.executor
    rewards = list[float]()
    futures = [executor.submit(problem.reward, *call) for call in calls] if executor else []
    try:
        for i, call in enumerate(calls):
            with promotion.users():
                reward = futures[i].result() if futures else problem.reward(*call)
            rewards.append(_number(reward))
    except Exception as error:
        prompt, reply, *_ = calls[len(rewards)]
        raise EvolutionError(
            f"{type(error).__name__}: {error}\nThis came from the reward of the reply {reply!r} to "
            f"{prompt!r}. Let it return a number for any text, the empty one too."
        ) from error
    finally:
        for future in futures:
            future.cancel()
    return rewards


def _number(reward: Any) -> float:
    if np.size(reward) != 1 or np.asarray(reward).dtype.kind not in "biuf":
        raise TypeError(f"reward must return one number, got {reward!r}.")
    return float(np.asarray(reward).item())


def _checksum(data: Any) -> str:
    """Objects that are no data go by their class, as their text may hold an address."""
    text = json.dumps(
        data, skipkeys=True, default=lambda x: getattr(x, "tolist", lambda: type(x).__name__)()
    )
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
