"""Short forms of `benchmarks/diversity.py`. The manual's pages run the maze and XOR."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import evojax_lab as el
from evojax_lab.cli import app


def run(name, tmp_path, monkeypatch, *flags, **changes):
    recipe = el.experiments.get(name)
    recipe.options.update(changes)
    monkeypatch.setattr(el.experiments, "get", lambda name: recipe)
    outcome = CliRunner().invoke(app, ["run", name, "--out", str(tmp_path), *flags])
    assert outcome.exit_code == 0, outcome.exception
    return outcome.stdout, tmp_path / name / "seed-0"


def test_zdt_nears_the_true_front(tmp_path, monkeypatch):
    shown, folder = run("zdt", tmp_path, monkeypatch, "--json")
    (row,) = json.loads(shown)
    assert 0.99 < row["measure"]["value"] / row["reference"]["value"] < 1 and len(row["value"]) == 2
    assert {"best_0", "mean_1", "front_size"} < set(pd.read_csv(folder / "history.csv"))
    assert len(el.load_elites(folder / "solution.npz")) == 100 and (folder / "front.png").exists()


def test_the_sphere_benchmark_is_reported_by_its_qd_score(tmp_path, monkeypatch):
    shown, folder = run("sphere-map-elites", tmp_path, monkeypatch, generations=30)
    elites = el.load_elites(folder / "solution.npz")
    score = pd.read_csv(folder / "history.csv")["qd_score"].iloc[-1]
    assert score == pytest.approx(elites.value.sum(), rel=1e-5)
    assert f"{score:,.0f}" in shown and "416,112" in shown and (folder / "archive.png").exists()


def test_the_sphere_benchmark_has_its_published_scale():
    problem = el.experiments.get("sphere-cma-mae").problem
    x = np.float32([[2.048] * 100, [-5.12] * 100, [10.24] * 50 + [-1] * 50])
    np.testing.assert_allclose(jax.vmap(problem.fn)(x[:2]), [100, 0], atol=1e-4)
    np.testing.assert_allclose(problem.behavior(x[2]), [25, -50], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The scores are stuck")  # They are, as the maze intends.
def test_fitness_is_trapped_in_the_maze_and_the_plot_shows_where(tmp_path):
    recipe, frames = el.experiments.get("maze-fitness"), []
    result = el.evolve(recipe.strategy, recipe.problem, generations=20, callback=frames.append)
    assert 0.7 < result.value < 0.77
    axes = el.plot.maze(recipe.problem, frames, tmp_path / "maze.png").axes[0]
    assert len(axes.collections[1].get_offsets()) == 2 * 250
    assert axes.lines[-1].get_xydata()[0].tolist() == [36, 184]
    _, state = recipe.problem.env.reset(jax.random.key(0))
    _, drawn = recipe.problem.env.render(state, recipe.problem.env_params)
    assert drawn.patches[0].center == (36, 184)
