import numpy as np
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


def test_up_or_down_is_balanced_and_holds_out_other_pairs():
    kept, held_out = language.number_pairs()
    assert len(set(map(frozenset, kept + held_out))) == len(kept) + len(held_out)
    for pairs in kept, held_out:
        assert 2 * sum(a < b for a, b in pairs) == len(pairs)
    prompts, answers = language.questions([(12, 90), (90, 12)])
    assert prompts[0].endswith("From 12 to 90:") and answers == [" up", " down"]


def test_up_or_down_measures_the_share_of_right_answers_on_held_out_pairs(tmp_path):
    model = el.LanguageModel.load(tiny_models.write(tmp_path))
    recipe = el.experiments.get("up-or-down", model=model)
    kept, held_out = language.number_pairs()
    assert recipe.problem.model is model and recipe.problem._prompts == language.questions(kept)[0]
    prompts, answers = language.questions(held_out)
    replies = model.generate(prompts, choices=language.DIRECTIONS, chat=False)
    assert recipe.measure[1](model.params) == np.mean(np.array(replies) == answers)
