import pytest

import evojax_lab as el
from evojax_lab.experiments import language
from tests import tiny_models


@pytest.mark.slow
def test_next_word_beats_a_bigram_table_on_other_sentences():
    recipe = el.experiments.get("next-word")
    assert len(set(language.sentences())) == len(language.sentences()) > len(recipe.problem.x)
    result = el.evolve(recipe.strategy, recipe.problem, **recipe.options | {"generations": 500})
    assert recipe.measure[1](result) < recipe.reference[1]


def test_a_bigram_table_knows_only_the_last_word():
    texts = [[2, 4, 5], [3, 4, 6]]  # Of four predictions in each, two are a toss of a coin.
    assert language._bigram_loss(texts, texts, 7) == pytest.approx(0.3466, abs=1e-3)


def test_short_sums_rewards_right_answers_by_their_brevity(tmp_path):
    model = el.LanguageModel.load(tiny_models.write(tmp_path))
    problem = el.experiments.get("short-sums", model=model).problem
    replies = "7", "3 + 4 = 7", "17", "7 or 8", ""
    assert [problem.reward("", x, "7") for x in replies] == [1, 1 / 9, 0, 0, 0]
    assert problem.model is model and len(set(problem._prompts)) == 144 - 32
