"""Replies that must be one of a few choices."""

import pathlib

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import evojax_lab as el
from evojax_lab.io import storage
from tests import lasting
from tests.helpers import KEY
from tests.tiny_models import VOCABULARY, write

PROMPTS = [f"tell me of {x}" for x in ("a", "bb", "c", "7 + 1", "ee", "f?")]
CHOICES = ["no", "ok", "yes"]
LETTERS = ["a", "b"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return el.LanguageModel.load(write(tmp_path_factory.mktemp("llama")))


def code(prompt, reply):
    return ord(reply[0]) * len(prompt)


def is_right(prompt, reply, target):
    return reply == target


def by_whole_texts(model, choices):
    """Return the log-likelihoods, from the logits of each prompt and choice as one text."""

    def one(prompt, choice):
        reply = [VOCABULARY.index(x) for x in choice]
        table = log_softmax(model.logits(model.encode(prompt) + reply[:-1]), axis=1)
        return table[-len(reply) :][range(len(reply)), reply].sum()

    return np.array([[one(prompt, choice) for choice in choices] for prompt in PROMPTS])


def mean_reward(chances):
    return np.sum(chances * [[code(x, y) for y in CHOICES] for x in PROMPTS]) / len(PROMPTS)


@pytest.mark.usefixtures("exact_products")
@pytest.mark.parametrize(("kind", "choices"), [("llama", LETTERS), ("gpt2", CHOICES)])
def test_probabilities_are_those_of_the_whole_texts(kind, choices, tmp_path):
    model = el.LanguageModel.load(write(tmp_path, kind))
    expected = softmax(by_whole_texts(model, choices), axis=1)
    np.testing.assert_allclose(model.probabilities(PROMPTS, choices), expected, rtol=1e-3)
    assert model.generate(PROMPTS, choices=choices) == [choices[i] for i in expected.argmax(1)]
    assert model.probabilities(PROMPTS[0], choices).shape == (len(choices),)


def test_a_choice_is_drawn_by_its_chance_and_the_seed(model):
    expected = softmax(np.log(model.probabilities("a", CHOICES)) / 4)
    replies = model.generate(["a"] * 1000, choices=CHOICES, temperature=4)
    np.testing.assert_allclose([replies.count(x) / 1000 for x in CHOICES], expected, atol=0.05)
    assert model.generate(["a"] * 32, choices=CHOICES, temperature=4) == replies[:32]
    assert model.generate(["a"] * 32, choices=CHOICES, temperature=4, seed=1) != replies[:32]


@pytest.mark.usefixtures("exact_products")
def test_a_value_is_the_exact_mean_over_the_choices(model):
    likelihoods = by_whole_texts(model, CHOICES)
    likeliest = likelihoods == likelihoods.max(axis=1, keepdims=True)
    for temperature, chances in (0, likeliest), (2, softmax(likelihoods / 2, axis=1)):
        problem = el.TextProblem(model, PROMPTS, code, choices=CHOICES, temperature=temperature)
        assert not problem.stochastic
        value = el.evaluate(problem, model.params, repeats=1)
        np.testing.assert_allclose(value, mean_reward(chances), rtol=1e-5)


@pytest.mark.default_flags
@pytest.mark.slow
@pytest.mark.usefixtures("exact_products")
def test_members_above_frozen_layers_score_as_whole_models_do(tmp_path):
    model = el.LanguageModel.load(write(tmp_path), trainable=lambda path: "layers/2/" in path)
    problem = el.TextProblem(model, PROMPTS, code, choices=CHOICES, temperature=1)
    strategy = el.LowRankES(pop_size=5, sigma=0.2)
    evaluator = el.Evaluator(problem, devices=2)
    rows, state = strategy.ask(strategy.init(KEY, evaluator.space))
    members = [evaluator.solution(strategy.genome(state, row)).model for row in rows]
    expected = [mean_reward(softmax(by_whole_texts(x, CHOICES), axis=1)) for x in members]
    assert np.ptp(expected) > 1
    scores = evaluator(KEY, rows, asked=(strategy, state))
    np.testing.assert_allclose(scores.fitness, expected, rtol=1e-5)


@pytest.mark.slow
def test_a_run_learns_a_rule_and_its_file_keeps_the_choices(model, tmp_path):
    prompts = list("cdef")
    answers = list("abba")
    options = {"targets": answers, "choices": LETTERS, "temperature": 1, "chat": False}
    problem = el.TextProblem(model, prompts, is_right, **options)
    assert model.generate(prompts, choices=LETTERS, chat=False) != answers
    result = el.evolve(el.LowRankES(pop_size=32), problem, generations=60)
    result.save(tmp_path / "tuned")
    assert result.value > 0.9
    assert el.load(tmp_path / "tuned").generate(prompts, temperature=0) == answers
    assert storage.read(tmp_path / "tuned")[1]["policy"]["settings"]["choices"] == LETTERS


@pytest.mark.slow
def test_a_run_on_batches_resumes_but_not_with_other_choices(model, tmp_path):
    def problem(choices):
        return el.TextProblem(model, PROMPTS, code, choices=choices, temperature=1, batch_size=2)

    strategy = el.LowRankES(pop_size=8)
    lasting.assert_resumes(strategy, problem(LETTERS), tmp_path, stops=(3, 12))
    with pytest.raises(ValueError, match="another run"):
        el.evolve(strategy, problem(["a", "c"]), generations=13, checkpoint_dir=tmp_path)


def test_a_stored_solution_answers_with_its_choices():
    solution = el.load(pathlib.Path(__file__).parents[1] / "fixtures/text-choices-v5.npz")
    assert solution(PROMPTS[:2]) == ["ok", "ok"]


def test_a_reward_of_nan_fails_only_who_might_give_that_reply(model):
    likeliest = model.generate("a", choices=LETTERS)

    def reward(prompt, reply):
        return 1 if reply == likeliest else np.nan

    for temperature, expected in (0, 1), (1, np.nan):
        problem = el.TextProblem(model, ["a"], reward, choices=LETTERS, temperature=temperature)
        np.testing.assert_equal(el.evaluate(problem, model.params, repeats=1), [expected])


def test_weights_that_have_overflowed_are_told_of(model):
    broken = model.with_params({path: x * np.nan for path, x in model.params.items()})
    with pytest.raises(el.EvolutionError, match="NaN"):
        broken.generate("a", choices=LETTERS)


@pytest.mark.parametrize(
    ("choices", "kind", "words"),
    [
        ("yes", TypeError, "a list of texts"),
        ([0, 1], TypeError, "a list of texts"),
        (["yes"], ValueError, "two or more"),
        (["yes", ""], ValueError, "empty"),
        (["1", "10"], ValueError, "'10' begins with the tokens of '1'.*full stop"),
        (["a", "a"], ValueError, "begins with"),
        (["a", "b" * 200], ValueError, "longest choice.*128 positions"),
    ],
)
def test_wrong_choices_are_refused(choices, kind, words, model):
    with pytest.raises(kind, match=words):
        el.TextProblem(model, PROMPTS, code, choices=choices)
    with pytest.raises(kind, match=words):
        model.probabilities(PROMPTS, choices)
