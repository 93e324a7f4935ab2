import collections
import errno
import json
import pathlib
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import Memory, assert_same, gaussian, sphere
from tests.problems.oracle import dim_of

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "solution-v1.npz"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent"


def agent(network, env="CartPole-v1", **options):
    problem = el.GymnaxProblem(env, network, **options)
    evaluator = el.Evaluator(problem)
    stats = jax.tree.map(lambda x: np.full(x.shape, 2, x.dtype), jax.eval_shape(problem.init_stats))
    return evaluator.solution(gaussian(dim_of(problem)), stats)


def test_awkward_params_survive_a_run_and_a_file(path):
    x0 = {"a/b": [[jnp.zeros(2, jnp.bfloat16)], (0, None)], "a": {"b": np.zeros((2, 0)), "": 0.5}}
    result = el.evolve(
        el.GA(pop_size=21), el.FunctionProblem(sphere, x0, direction="minimize"), generations=40
    )
    params = result.solution.params
    assert result.value == pytest.approx(sphere(params)) and result.value < 0.01
    assert jax.tree.structure(params) == jax.tree.structure(x0)
    assert params["a/b"][0][0].dtype == jnp.bfloat16
    result.save(path)
    assert_same(el.load(path).params, params)
    assert_same(el.load_history(path), result.history)
    with pytest.raises(TypeError, match=r"\.params"):
        result.solution([1.0])


def test_a_saved_agent_normalises_and_decodes_by_itself(path):
    solution = agent(el.MLP((3,), nn.relu), "Pendulum-v1", normalize_obs=True)
    solution.save(path)
    x = np.array([0.5, 1.0, 3.0])
    expected = 2 * np.tanh(solution.network.apply(solution.params, x - 2))
    for observation in x, x.tolist(), x[:, None]:
        np.testing.assert_allclose(el.load(path)(observation), expected, rtol=1e-5)
    with pytest.raises(ValueError, match=r"\(3,\), got \(5, 3\).*vmap"):
        solution(np.zeros((5, 3)))
    with pytest.raises(ValueError, match="no history"):
        el.load_history(path)


def test_code_is_asked_for_and_checked(path):
    def observe(x):
        return x[::2]

    solution = agent(Memory(), observe=observe)
    solution.save(path)
    with pytest.raises(ValueError, match=r"Memory.*network="):
        el.load(path)
    with pytest.raises(ValueError, match="observe="):
        el.load(path, network=Memory())
    with pytest.raises(ValueError, match="have shapes"):
        el.load(path, network=el.MLP(), observe=observe)
    loaded = el.load(path, network=Memory(), observe=observe)
    assert_same(*(s.step(s.initial_carry(), gaussian(4)) for s in (loaded, solution)))
    with pytest.raises(TypeError, match="initial_carry"):
        loaded(gaussian(4))

    agent(el.MLP(activation=jnp.sin)).save(path)
    with pytest.raises(ValueError, match="network="):
        el.load(path)


class Point(NamedTuple):
    x: jax.Array
    y: jax.Array


def test_own_containers_need_a_template(path):
    params = {"p": Point(jnp.ones(2), jnp.zeros(()))}
    el.Solution(params).save(path)
    with pytest.raises(ValueError, match=r"Point.*like="):
        el.load(path)
    assert_same(el.load(path, like=params).params, params)


def test_a_template_is_matched_by_name(path):
    el.Solution({"w": jnp.ones(2), "b": jnp.zeros(2)}).save(path)
    like = collections.namedtuple("Layer", "w b")(jnp.zeros(2), jnp.zeros(2))
    assert_same(el.load(path, like=like).params, like._replace(w=jnp.ones(2)))
    with pytest.raises(ValueError, match="have shapes"):
        el.load(path, like=Point(*like))


def test_a_solution_is_not_scored_as_something_else():
    solution = el.load(FIXTURE)
    with pytest.raises(ValueError, match=r"'relu'.*'tanh'"):
        el.evaluate(el.GymnaxProblem("CartPole-v1", el.MLP((4,))), solution)
    problem = el.GymnaxProblem("CartPole-v1", solution.network, normalize_obs=True)
    assert el.evaluate(problem, solution).mean() >= 475
    with pytest.warns(UserWarning, match="no observation statistics"):
        el.evaluate(problem, solution.params)


def test_float64_is_not_rounded_by_loading(path):
    el.Solution(np.array([1 + 1e-12])).save(path)
    assert el.load(path).params[0] == 1 + 1e-12


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_keeps_the_last_good_one(path, monkeypatch, failure):
    def write_half(file, **arrays):
        file.write(b"PK")
        file.flush()
        assert el.load(path).params == 1  # What a kill at this moment would leave.
        raise failure

    el.Solution(jnp.ones(())).save(path)
    monkeypatch.setattr(np, "savez", write_half)
    with pytest.raises(type(failure)):
        el.Solution(jnp.zeros(())).save(path)
    assert el.load(path).params == 1
    assert list(path.parent.iterdir()) == [path]


def test_damaged_and_foreign_files(path):
    good = FIXTURE.read_bytes()
    weight = good.index(np.asarray(el.load(FIXTURE).params["params"]["Dense_0"]["bias"]).tobytes())
    flipped = good[:weight] + bytes([good[weight] ^ 1]) + good[weight + 1 :]
    for content in b"", b"text", good[: len(good) // 2], good[:-10], flipped:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            el.load(path)
    with pytest.raises(IsADirectoryError, match="Name a file"):
        el.load(FIXTURE).save(path.parent)
    with pytest.raises(IsADirectoryError, match="as checkpoint_dir"):
        el.load(path.parent)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    manifest = json.dumps({"format": "evojax_lab.solution", "version": 6}).encode()
    np.savez(tmp_path / "new.npz", manifest=np.frombuffer(manifest, np.uint8))
    with pytest.raises(ValueError, match=r"version 6.*Upgrade"):
        el.load(tmp_path / "new.npz")


def test_version_1_opens_whole():
    solution = el.load(FIXTURE)
    assert solution.network == el.MLP((4,), "relu", out_features=2)
    assert solution.stats["observations"]["count"] > 0
    assert [solution([0, 0, angle, 0]) for angle in (-0.2, 0.2)] == [0, 1]
    assert el.load_history(FIXTURE)["best"][-1] == 500


def test_version_1_of_a_network_that_generates_opens_whole():
    solution = el.load(FIXTURE.with_name("transformer-v1.npz"))
    assert solution.network == el.Transformer(4, hidden_sizes=(), vocab_size=2, out_features=2)
    assert [solution(x).tolist() for x in ([0, 1], [1, 1], [1, 0])] == [[1, 0], [1, 1], [0, 1]]


def test_version_1_of_a_grown_network_opens_whole():
    solution = el.load(FIXTURE.with_name("neat-v1.npz"))
    logits = [solution(x) for x in ([0, 0], [0, 1], [1, 0], [1, 1])]
    np.testing.assert_allclose(logits, [-4.028, 2.204, 2.903, -1.301], atol=1e-3)


def test_version_1_of_an_archive_opens_whole():
    elites = el.load_elites(FIXTURE.with_name("elites-v1.npz"))
    assert elites.cell is None and elites[:2].cell is None
    np.testing.assert_allclose(elites.value, [0, 0.1973, 0.2134], atol=1e-4)
    np.testing.assert_allclose(elites.behavior[:, 0], [0, 0.4253, -0.4543], atol=1e-4)
    assert elites[2].params["x"][0] == elites.behavior[2, 0] and elites.hypervolume(1) == 1
    with pytest.raises(ValueError, match="no elites"):
        el.load_elites(FIXTURE)
