"""Advice follows the validated value. Each history has the shape of a real run's."""

import types

import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.engine.runs import advice

COUNT = 40


def advised(best, mean, values, sign=1):
    """`values` are those of the start and of the winner of each ten generations."""
    steps = np.arange(1, COUNT + 1)
    history = {"best": np.resize(best, COUNT), "mean": np.resize(mean, COUNT)}
    history["value"] = np.repeat(values, COUNT // len(values))
    history = {name: sign * x.astype(float) for name, x in history.items()}
    result = types.SimpleNamespace(
        history=history | {"steps": 9 * steps, "evaluations": steps},
        generations=COUNT,
        value=sign * values[-1],
        stop_reason="generations",
        strategy=el.OpenES(),
    )
    return advice.on_progress([result], None, is_one_task=True)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_task_whose_top_score_came_by_luck_at_first_is_not_stuck_once_it_is_learnt(sign):
    rising = np.linspace(-0.5, 0.8, COUNT)
    assert not advised(1, rising, [-0.3, 0.4, 0.8, 0.94], sign)
    assert not advised(1, rising, [-0.3, 1, 1, 1], sign)
    assert not advised(0, rising - 1, [-1.3, -0.6, -0.2, 0], sign)
    assert not advised(1, [0.5, *[1] * (COUNT - 1)], [1, 1, 1, 1], sign)


@pytest.mark.parametrize("sign", [1, -1])
def test_doing_nothing_is_stuck_even_after_a_bad_start(sign):
    text = advised(-0.01, -12, [-22, -0.01, -0.002, -0.001], sign)
    assert "local optimum" in text and "episodes=" not in text
    one_success = [*[-0.01] * 7, 95, *[-0.01] * (COUNT - 8)]
    assert "local optimum" in advised(one_success, -12, [-1, 23, 20, 25], sign)
    assert not advised(one_success, -12, [-1, 93, 92, 93], sign)


@pytest.mark.parametrize("best", [1, [1, 1, 1, 0, 0, 0, 0], [1, *[0] * 19]])
def test_rare_luck_asks_for_more_episodes(best):
    assert "episodes=16" in advised(best, np.multiply(best, 0.02), [0, 0.1, 0.06, 0.03])
    assert "noise" not in advised(best, np.multiply(best, 0.02), [0, 0.1, 0.5, 0.7])
