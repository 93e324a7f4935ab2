import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.accel import placement
from evojax_lab.core import devices
from evojax_lab.engine.generation import run_generation
from tests.helpers import Landscape, gaussian, new_run, sphere
from tests.lasting import assert_lowers

DIM, POP = 2003, 61
LARGE = el.FunctionProblem(sphere, np.zeros(DIM), direction="minimize", behavior=lambda x: x[:2])
COLLECTIVE = r"= (\(.*?\)|\S+) (?:all-\w+|collective-\w+|reduce-scatter)(?:-start)?\("


def generation(strategy, count):
    """Return a generation's next mean, and its compiled program."""
    driver, state = new_run(strategy, LARGE, devices=jax.devices("cpu")[:count])
    # One this small is kept for the result, and so gathered when a block ends.
    args = driver.setup, state.carry._replace(last_population=None)
    jitted = jax.jit(
        lambda *args: run_generation(*args), out_shardings=state.carry.generation.sharding
    )
    program = jitted.lower(*args).compile()
    return strategy.recommend(program(*args)[0].state), program


@pytest.mark.parametrize(
    "strategy",
    [
        *(
            kind(pop_size=POP)
            for kind in (el.PGPE, el.ARS, el.SNES, el.SepCMAES, el.CRFMNES, el.LowRankES)
        ),
        el.NoveltySearch(el.SimpleES(pop_size=POP)),
        el.OpenES(pop_size=62, optimizer="sgd"),  # A pair lies on two devices.
        el.OpenES(pop_size=64, optimizer="sgd"),
    ],
    ids=lambda x: f"{type(x).__name__}-{x.pop_size}",
)
@pytest.mark.slow
@pytest.mark.default_flags
def test_an_es_never_sends_its_population(strategy):
    (alone, _), (shared, two) = generation(strategy, 1), generation(strategy, 2)
    np.testing.assert_allclose(shared, alone, atol=1e-4)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(COLLECTIVE, two.as_text())))
    sent = sum(np.prod([int(x) for x in shape.split(",") if x]) for shape in shapes)
    assert DIM <= sent < 7 * DIM
    # Each device holds half of a few copies of the population.
    assert two.memory_analysis().temp_size_in_bytes < 3 * POP * DIM * 4
    assert not re.search(rf"f32\[6[0-4],{DIM}\]", two.as_text())


TOKENS = np.arange(12).reshape(4, 3) % 5
PROBLEMS = {
    "data": lambda: el.SupervisedProblem(
        el.MLP(), gaussian(9, 2), gaussian(9), loss="mse", batch_size=4
    ),
    "images": lambda: el.SupervisedProblem(
        el.CNN(), gaussian(4, 8, 8), [0, 1, 0, 1], loss="cross_entropy"
    ),
    "tokens": lambda: el.SupervisedProblem(el.Transformer(), TOKENS, TOKENS, loss="cross_entropy"),
    "memory": lambda: el.GymnaxProblem("Pendulum-v1", el.GRU(4), normalize_obs=True),
    "maze": lambda: el.GymnaxProblem(el.maze(), el.MLP()),
}


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.slow
def test_each_kind_of_problem_lowers_for_accelerators(name):
    kind = el.LowRankES if name == "data" else el.SimpleES
    assert_lowers(kind(pop_size=5), PROBLEMS[name]())


def test_a_run_says_where_it_runs(caplog):
    with caplog.at_level(logging.INFO, "evojax_lab"):
        result = el.evolve(el.GA(pop_size=21), Landscape(), generations=1, devices=1)
    assert caplog.messages == [f"GA on {result.hardware}"]
    assert result.hardware == f"1 x {jax.devices()[0].device_kind}"


def test_an_idle_gpu_is_reported_unless_the_cpu_was_chosen(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_NVIDIA_DEVICES", str(tmp_path / "nvidia[0-9]*"))
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.warns(RuntimeWarning, match="NVIDIA GPU, but JAX is on the CPU"):
        el.evolve(el.GA(pop_size=21), Landscape(), generations=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    el.evolve(el.GA(pop_size=21), Landscape(), generations=1)


def log_determinant(x):
    """The matrix is too large to be written out without LAPACK."""
    return jnp.log(jnp.diag(jnp.linalg.cholesky(jnp.diag(jnp.exp(jnp.tile(x, 3)))))).sum()


@pytest.fixture
def lapack_batches(monkeypatch):
    """Collect how many matrices each LAPACK call takes, in the programs that the engine runs."""
    if jax.default_backend() != "cpu":
        pytest.skip("Accelerators factorise in batches.")
    sizes, compile = [], jax.stages.Lowered.compile

    def watched(lowered, *options):
        calls = re.findall(r"@lapack_.* : \(tensor<([\dx]*)f", lowered.as_text())
        sizes.extend(np.prod([int(x) for x in call.split("x")[:-3]]) for call in calls)
        return compile(lowered, *options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", watched)
    return sizes


@pytest.mark.parametrize(
    ("strategy", "fn"), [(el.CMAES(pop_size=6), sphere), (el.GA(pop_size=6), log_determinant)]
)
def test_a_cpu_takes_one_matrix_at_a_time_as_batches_can_deadlock(strategy, fn, lapack_batches):
    def noisy(x, key):
        return fn(x) + 1e-6 * jax.random.normal(key)

    x0 = np.zeros(33 if fn is sphere else 3)  # CMA-ES factorises smaller matrices itself.
    problem = el.FunctionProblem(noisy, x0, direction="minimize", stochastic=True)
    runs = el.sweep(strategy, problem, seeds=4, generations=3, show_progress=False)
    assert set(lapack_batches) == {1}
    for run in runs:
        assert run.value == pytest.approx(float(fn(run.solution.params)), abs=1e-4)


def test_a_scan_that_all_members_share_runs_outside_their_chunks():
    def score(rows, layers):
        features, _ = jax.lax.scan(lambda x, w: (jnp.tanh(w @ x), None), jnp.ones(4), layers)
        return rows @ features

    def in_chunks(rows, layers):
        mesh = placement.make_mesh(1)
        return placement.map_rows(score, rows, layers, mesh, placement.ONE_AT_A_TIME)

    arguments = gaussian(5, 4), gaussian(3, 4, 4, seed=1)
    scans = [x for x in jax.make_jaxpr(in_chunks)(*arguments).eqns if x.primitive.name == "scan"]
    assert [x.params["length"] for x in scans] == [3, 5]
    assert "tanh" not in str(scans[1].params["jaxpr"])
    np.testing.assert_allclose(jax.jit(in_chunks)(*arguments), score(*arguments), rtol=1e-5)
