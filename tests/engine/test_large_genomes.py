"""A run on the host holds few copies of a large genome, and is otherwise like any other."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import evojax_lab as el
from evojax_lab.accel import programs
from evojax_lab.networks.language.architecture import Architecture
from tests import lasting, tiny_models
from tests.helpers import assert_same


def wide_model(folder):
    """Return a model of 13 million weights, in 16 bits."""
    tiny_models.write(folder, hidden_size=320, intermediate_size=1024, num_hidden_layers=10)
    config = json.loads((folder / "config.json").read_text())
    rng = np.random.default_rng(0)
    weights = {
        path.replace("/", "."): rng.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)
        for path, shape in Architecture.of(config, {}, "float32").shapes().items()
    }
    save_file(weights, folder / "model.safetensors")
    return el.LanguageModel.load(folder)


def live_bytes():
    """Return the memory of JAX's arrays. What several of them share counts once."""
    shards = [
        shard.data for x in jax.live_arrays() if x.size > 999 for shard in x.addressable_shards
    ]
    total = 0
    reached = 0
    for start, size in sorted((x.unsafe_buffer_pointer(), x.nbytes) for x in shards):
        total += max(start + size - max(start, reached), 0)
        reached = max(reached, start + size)
    return total


@pytest.mark.cpu_only
@pytest.mark.default_flags
@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, None])
def test_tuning_holds_three_copies_of_the_weights_beside_the_model(
    batch_size, tmp_path, monkeypatch
):
    model = wide_model(tmp_path / "model")
    options = {"choices": ["a", "b"], "temperature": 100, "chat": False, "batch_size": batch_size}
    problem = el.TextProblem(model, ["c", "d"], lambda _, reply: reply == "a", **options)
    peaks = []
    run = programs._Program.run

    def counted(program, leaves):
        outputs = jax.block_until_ready(run(program, leaves))
        temporary = program.executable.result().memory_analysis().temp_size_in_bytes
        peaks.append(live_bytes() + temporary)
        return outputs

    monkeypatch.setattr(programs._Program, "run", counted)
    earlier = jax.live_arrays()  # Kept alive, those of other tests cannot go during the run.
    before = live_bytes()
    options = {"generations": 7, "validate_every": 3, "checkpoint_dir": tmp_path / "run"}
    result = el.evolve(el.LowRankES(pop_size=4), problem, **options)
    weights = result.state.mean.nbytes
    assert 3 <= (max(peaks) - before) / weights < 3.4
    assert (live_bytes() - before) / weights < 2.1  # The solution is no third copy.
    del earlier


def noisy(x, seed):
    return float(np.sum((x - 1) ** 2) + np.random.default_rng(seed).normal())


def constrained(x, seed):
    return el.Evaluation(noisy(x, seed), constraints=[x[0] - 0.5])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "function", "is_noisy"),
    [
        (el.GA(pop_size=8), noisy, True),  # Its winners come from the shortlist.
        (el.OpenES(pop_size=8), constrained, True),
        (el.OpenES(pop_size=8), lambda x: noisy(x, 0), False),
        (el.LowRankES(pop_size=8), noisy, True),
    ],
)
def test_candidates_taken_in_turn_give_the_same_run(strategy, function, is_noisy, monkeypatch):
    def run():
        problem = el.HostProblem(function, np.zeros(6), direction="minimize", stochastic=is_noisy)
        return el.evolve(strategy, problem, generations=25, validate_every=5, repeats=3)

    stacked = run()
    monkeypatch.setattr(programs, "LARGE_BYTES", 1)
    assert_same(lasting.whole(run()), lasting.whole(stacked))
