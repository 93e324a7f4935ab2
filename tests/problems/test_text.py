import concurrent.futures
import datetime
import itertools
import json
import os
import pathlib
import signal

import jax
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree

import evojax_lab as el
from evojax_lab.accel import plain
from evojax_lab.io import storage
from tests import lasting
from tests.helpers import KEY, assert_same
from tests.tiny_models import write

PROMPTS = [f"tell me of {x}" for x in ("a", "bb", "c", "7 + 1", "ee", "f?")]
STRATEGY = el.LowRankES(pop_size=32)
pytestmark = pytest.mark.filterwarnings("ignore:All .* members")


def digits(prompt, reply):
    return sum(map(str.isdigit, reply))


def code(prompt, reply):
    return float(sum(ord(x) * (i + 1) for i, x in enumerate(reply)) + len(prompt))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def model(folder):
    return el.LanguageModel.load(folder)


def text(model, reward=digits, prompts=PROMPTS, **options):
    return el.TextProblem(
        model, prompts, reward, **{"max_new_tokens": 6, "batch_size": 2} | options
    )


def test_the_defaults_learn_and_the_winner_is_saved_whole(model, tmp_path):
    problem, fresh = text(model), ["tell me of z", "tell me of 9"]
    before = el.evaluate(problem, problem.init(KEY)).mean()
    result = el.evolve(STRATEGY, problem, generations=40)
    assert before < 3 and result.value > 5 and result.state.optimizer_state is None
    replies = result.solution(fresh)
    assert np.mean([digits("", x) for x in replies]) > 4.5
    result.save(tmp_path / "tuned")
    loaded = el.load(tmp_path / "tuned")
    assert loaded(fresh) == replies and isinstance(loaded.model, el.LanguageModel)
    assert el.evaluate(problem, loaded).tolist() == el.evaluate(problem, result).tolist()


@pytest.mark.default_flags
@pytest.mark.slow
def test_members_score_as_whole_models_do_on_any_number_of_devices(model, monkeypatch):
    problem, strategy = text(model, code, batch_size=None), el.LowRankES(pop_size=5, sigma=0.05)
    evaluator = el.Evaluator(problem)
    rows, state = strategy.ask(strategy.init(KEY, evaluator.space))
    members = [evaluator.solution(strategy.genome(state, row)) for row in rows]
    expected = [np.mean(list(map(code, PROMPTS, member(PROMPTS)))) for member in members]
    assert len(set(expected)) > 3
    for is_plain, devices in ("", 2), ("1", 1):
        monkeypatch.setenv(plain.VARIABLE, is_plain)
        scores = el.Evaluator(problem, devices=devices)(KEY, rows, asked=(strategy, state))
        np.testing.assert_allclose(scores.fitness, expected)


def test_members_share_prompts_and_the_reward_gets_their_targets(model):
    seen, table = [], pd.DataFrame({"prompt": PROMPTS, "target": range(6)})

    def reward(prompt, reply, target):
        seen.append((prompt, target))
        return np.float32([len(reply)])

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        problem = text(model, reward, table[["prompt"]], targets=table.target, executor=pool)
        evaluator = el.Evaluator(problem)
        rows, state = STRATEGY.ask(STRATEGY.init(KEY, evaluator.space))
        evaluator(KEY, rows, asked=(STRATEGY, state))
    assert seen == seen[:2] * 32 and seen[0] != seen[1]
    assert all(PROMPTS[target] == prompt for prompt, target in seen)


@pytest.mark.slow
def test_a_run_resumes_but_not_on_another_model_or_prompts(model, tmp_path):
    lasting.assert_resumes(STRATEGY, text(model, code), tmp_path / "run", stops=(3, 12))
    other = el.LanguageModel.load(write(tmp_path / "other", seed=1))
    for problem, words in (
        (text(other, code), "weights"),
        (text(model, code, PROMPTS[::-1]), "checksum"),
    ):
        with pytest.raises(ValueError, match=f"another run.*{words}"):
            el.evolve(STRATEGY, problem, generations=13, checkpoint_dir=tmp_path / "run")


def test_equal_rewards_are_told_of_once_and_move_nothing(model):
    with pytest.warns(RuntimeWarning, match="32 members of generation 1.*raise sigma") as told:
        result = el.evolve(STRATEGY, text(model, lambda prompt, reply: 1), generations=3)
    assert len(told) == 1
    assert_same(result.state.mean, el.Evaluator(text(model)).space.x0)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_run_that_is_cut_short_keeps_what_it_had(error, model):
    calls = iter(range(220))  # The validation of the start takes 64, as each generation does.

    def reward(prompt, reply):
        if next(calls, None) is None:
            raise error
        return code(prompt, reply)

    try:
        result = el.evolve(STRATEGY, text(model, reward), generations=9)
    except el.EvolutionError as failure:
        assert "tell me of" in str(failure)
        result = failure.result
    assert result.generations == 2 and isinstance(result.solution("a"), str)
    assert result.stop_reason == ("interrupted" if error is KeyboardInterrupt else "failed")


@pytest.mark.slow
def test_frozen_weights_sampling_and_a_strategy_of_whole_genomes(folder, tmp_path):
    model = el.LanguageModel.load(folder, trainable=lambda path: path == "model/norm/weight")
    problem = text(model, temperature=1.0, batch_size=None, direction="minimize")
    result = el.evolve(el.OpenES(pop_size=8), problem, generations=3, repeats=2)
    assert problem.stochastic and np.ptp(el.evaluate(problem, result, repeats=4)) > 0
    result.save(tmp_path / "tuned")
    assert jax.tree.map(np.shape, result.solution.params) == {"model/norm/weight": (16,)}
    assert el.load(tmp_path / "tuned")("a") == result.solution("a")


def test_a_noisy_reward_is_called_for_each_key_and_edits_are_seen(model):
    calls = []
    problem = text(model, lambda *args: calls.append(args) or len(calls), batch_size=None)
    assert not problem.stochastic
    problem.batch_size = 3
    assert len(set(el.evaluate(problem, model.params, repeats=9))) == 9 and len(calls) == 27


def test_the_released_file_opens():
    solution = el.load(pathlib.Path(__file__).parents[1] / "fixtures/text-v4.npz")
    assert solution("what is 3 + 4?") == "222222"


def test_a_released_file_replies_under_the_settings_that_it_was_scored_with(tmp_path):
    trees, info = storage.read(pathlib.Path(__file__).parents[1] / "fixtures/text-v4.npz")
    unread = {"repetition_penalty": 9, "num_beams": 2}
    info["policy"]["files"]["generation_config.json"] = json.dumps(unread)
    storage.write(tmp_path / "old", dict(trees), info, 4)
    assert el.load(tmp_path / "old")("what is 3 + 4?") == "222222"


def test_the_date_in_a_template_is_fixed_for_a_problem_and_its_solution(tmp_path):
    template = "{{ strftime_now('%Y %m %d') }}"
    model = el.LanguageModel.load(write(tmp_path / "model", template=template))
    problem = text(model)
    el.Solution(model.params, None, problem.policy).save(tmp_path / "solution")
    solution = el.load(tmp_path / "solution")
    for dated in problem.policy.network, solution.network:
        assert model.decode(dated.encode("a")) == "2025 01 01"
    before = datetime.date.today()
    told = {model.decode(x.encode("a")) for x in (model, solution.model)}
    assert told <= {f"{day:%Y %m %d}" for day in (before, datetime.date.today())}


@pytest.mark.slow
def test_the_reward_gets_the_reply_that_generate_gives(tmp_path):
    """With a penalty, which must count the start that prompts share but not their padding."""
    settings = {"repetition_penalty": 1.5, "suppress_tokens": [1]}
    (write(tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    model = el.LanguageModel.load(tmp_path)
    replies = []
    problem = text(model, lambda _, reply: replies.append(reply) or 0, batch_size=None, chat=False)
    el.evaluate(problem, model.params, repeats=1)
    assert replies == model.generate(PROMPTS, max_new_tokens=6, chat=False)


def test_mistakes_name_the_fix(model):
    column = pd.Series(PROMPTS)
    for call, kind, words in (
        (lambda: text(model, prompts="one prompt"), TypeError, "must be a list"),
        (lambda: text(model, prompts=[]), ValueError, "at least one"),
        (lambda: text(model, prompts=["a", np.nan]), TypeError, "must be text"),
        (lambda: text(model, targets=[1]), ValueError, "6 prompts and 1 targets"),
        (lambda: text(model, targets=range(6)), TypeError, r"\(prompt, reply, target\)"),
        (lambda: text(model, max, column, targets=column[::-1]), ValueError, "different orders"),
        (lambda: el.evaluate(text(model), model), ValueError, r"Pass its \.params"),
        (lambda: text(model, None), TypeError, "reward must be"),
        (lambda: text("a name"), TypeError, r"LanguageModel\.load"),
        (lambda: text(model, max_new_tokens=200), ValueError, "128 positions"),
        (lambda: el.evaluate(text(model, max), model.params), el.EvolutionError, "one number"),
    ):
        with pytest.raises(kind, match=words):
            call()


def test_ctrl_c_keeps_the_tuning_since_the_last_validation(model):
    def reward(prompt, reply):
        if next(calls) == 64 + 64 * 7 + 1:
            os.kill(os.getpid(), signal.SIGINT)
        return digits(prompt, reply)

    calls = itertools.count(1)
    problem = text(model, reward)
    result = el.evolve(STRATEGY, problem, generations=40)
    assert result.stop_reason == "interrupted" and result.generations < 10
    assert result.value > el.evaluate(text(model), problem.init(KEY)).mean()
    np.testing.assert_array_equal(ravel_pytree(result.solution.params)[0], result.state.mean)
