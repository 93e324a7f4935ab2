import dataclasses

import gymnax
import jax
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from PIL import Image

import evojax_lab as el
from tests.helpers import KEY, Landscape, gaussian


@pytest.fixture(autouse=True)
def no_earlier_figures():
    pyplot.close("all")


@pytest.fixture(scope="module")
def result():
    return el.evolve(el.GA(pop_size=21), Landscape(), generations=20)


def frames_of(path):
    with Image.open(path) as gif:
        return gif.n_frames


def test_history_draws_best_and_mean(result):
    figure = el.plot.history(result)
    pyplot.close(figure)
    for line, name in zip(figure.axes[0].lines, ["best", "mean"], strict=True):
        np.testing.assert_array_equal(line.get_ydata(), result.history[name])


def test_a_panel_of_your_own_figure_and_a_curve_that_reaches_zero(result):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    solved = dataclasses.replace(result, history=result.history | {"best": np.array([9, 1e-9, 0])})
    assert el.plot.history(solved, right) is figure
    assert (len(left.lines), len(right.lines), right.get_yscale()) == (0, 2, "symlog")


def test_names_stay_text(result, tmp_path):
    names = [r"$\nonsense$", "_hidden"]
    figure = el.plot.history({names[0]: [result, result], names[1]: result}, tmp_path / "a/b.png")
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == names
    assert len(figure.axes[0].lines) == 3
    assert (tmp_path / "a/b.png").read_bytes().startswith(b"\x89PNG")
    assert pyplot.get_fignums() == []


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_history_keeps_apart_names_that_print_alike_and_any_number_of_objectives(result):
    pair = dataclasses.replace(result, history={"best": np.ones((3, 2))})
    figure = el.plot.history({1: result, "1": [result, pair]}, Figure().subplots())
    assert legend(figure) == ["1", "1", "1, objective 0", "1, objective 1"]


LONG = np.ones(2000)


@pytest.mark.parametrize(
    ("strategies", "field", "labels"),
    [
        ([el.GA(), el.SNES()], None, ["GA", "SNES"]),
        ([el.GA(pop_size=8), el.GA(pop_size=9)], None, ["pop_size=8", "pop_size=9"]),
        ([el.GA(), el.GA(sigma=0.1)], None, ["sigma=default", "sigma=0.1"]),
        ([el.NoveltySearch(x) for x in (el.GA(), el.SNES())], None, ["inner=GA", "inner=SNES"]),
        (
            [el.GA(selection=x) for x in (lambda key, f: f, lambda key, f: -f)],
            "selection",
            ["selection=<lambda> (1)", "selection=<lambda> (2)"],
        ),
        (
            [el.GA(sigma=x) for x in (LONG, LONG + np.eye(1, 2000, 1000)[0])],
            "sigma",
            [f"sigma=[1. 1. 1. ... 1. 1. 1.] ({i})" for i in (1, 2)],
        ),
    ],
)
def test_sweep_has_a_band_for_each_strategy_and_setting(strategies, field, labels, result):
    runs = [
        dataclasses.replace(
            result,
            strategy=strategy.replace(),
            settings={field: getattr(strategy, field)} if field else {},
            history={"best": np.full(3, 10.0 * i + seed)},
        )
        for seed in range(3)
        for i, strategy in enumerate(strategies)
    ]
    figure = el.plot.sweep(runs, Figure().subplots())
    assert [line.get_ydata()[0] for line in figure.axes[0].lines] == [1, 11]
    assert all(x.startswith(y) for x, y in zip(legend(figure), labels, strict=True))


def test_seeds_that_restarted_differently_share_a_band_and_names_stay_text(result, tmp_path):
    name = r"_$\nonsense$"
    history = {name: np.ones(2), "restarts": np.zeros(2), "pop_size": np.full(2, 8)}
    runs = [
        dataclasses.replace(result, strategy=el.GA(pop_size=n, sigma=1 / n), history=history)
        for n in (8, 16)
    ]
    assert legend(el.plot.sweep(runs, tmp_path / "s.png", metric=name)) == [name]


@pytest.mark.slow
def test_fit_draws_the_population_and_animates(tmp_path):
    x = np.linspace(0, 1, 9)
    problem, frames = el.SupervisedProblem(el.Polynomial(), x, 2 * x, loss="mse"), []
    el.evolve(el.GA(pop_size=6), problem, generations=4, validate_every=1, callback=frames.append)
    *population, winner = el.plot.fit(problem, frames[-1], tmp_path / "fit.png").axes[0].lines
    intercept, slope = np.asarray(frames[-1].solution.params["params"]["coefficients"])
    np.testing.assert_allclose(
        winner.get_ydata(), intercept + slope * winner.get_xdata(), atol=1e-5
    )
    assert len({line.get_ydata()[0] for line in population}) == 6
    el.plot.fit(problem, frames, tmp_path / "fit.gif")
    assert frames_of(tmp_path / "fit.gif") == 4
    with pytest.raises(ValueError, match=r"\.gif"):
        el.plot.fit(problem, frames, tmp_path / "fit.png")
    with pytest.raises(ValueError, match=r"\(n, 2\), got \(9, 1\)"):
        el.plot.boundary(problem, frames[-1])


@pytest.mark.parametrize(
    ("loss", "genome"),
    [("binary_cross_entropy", [0, 50, 0]), ("cross_entropy", [0, 0, -1, 1, 0, 0])],
)
def test_boundary_colours_each_side(loss, genome, tmp_path):
    x = gaussian(20, 2)
    problem = el.SupervisedProblem(el.MLP(()), x, x[:, 0] > 0, loss=loss)
    solution = el.Evaluator(problem).solution(genome)
    regions = el.plot.boundary(problem, solution, tmp_path / "b.png").axes[0].collections[0]
    np.testing.assert_allclose(regions.get_array()[:, [0, -1]], [[0, 1]] * 200, atol=1e-3)
    flipped = dataclasses.replace(solution, params=jax.tree.map(np.negative, solution.params))
    el.plot.boundary(problem, [solution, flipped], tmp_path / "b.gif")
    assert frames_of(tmp_path / "b.gif") == 2


def test_novelty_against_value(result, tmp_path):
    search = el.NoveltySearch(el.GA(pop_size=21), archive_capacity=16)
    run = el.evolve(search, Landscape(), generations=5)
    points = el.plot.novelty(Landscape(), run, tmp_path / "n.png").axes[0].collections[0]
    scores = el.Evaluator(Landscape())(KEY, search.ask(run.state)[0])
    expected = np.c_[search.novelty(run.state, scores), -scores.fitness]
    np.testing.assert_allclose(points.get_offsets(), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="NoveltySearch"):
        el.plot.novelty(Landscape(), result)


def episode(env, path):
    problem = el.GymnaxProblem(env, el.MLP(()), max_steps=3)
    params = jax.tree.map(lambda x: gaussian(*x.shape), jax.eval_shape(problem.init, KEY))
    return el.plot.episode(problem, params, path)


@pytest.mark.parametrize("name", ["Pendulum-v1", "Pong-misc"])
def test_episode_has_a_frame_for_each_step(name, tmp_path, capfd):
    assert frames_of(episode(name, tmp_path / "e.gif")) == 4
    assert capfd.readouterr().err == ""
    assert pyplot.get_fignums() == []


@pytest.mark.parametrize("render", [lambda *_: pyplot.subplots(), lambda *_: None])
def test_no_empty_picture_is_written(render, tmp_path):
    env = gymnax.make("Catch-bsuite")[0]
    env.render = render
    with pytest.raises(ValueError, match="cannot be drawn"):
        episode(env, tmp_path / "e.gif")
    assert list(tmp_path.iterdir()) == [] and pyplot.get_fignums() == []


@pytest.mark.slow
def test_landscape_shows_the_search_still_and_moving(tmp_path):
    problem = el.HostProblem(np.sum, [1, 1], direction="minimize", bounds=([0, -1], [2, None]))
    frames = []
    result = el.evolve(el.SimpleES(pop_size=8), problem, generations=30, callback=frames.append)
    axes = el.plot.landscape(problem, frames, tmp_path / "still.png").axes[0]
    _, population, winner = axes.collections
    assert axes.get_xlim() == (0, 2) and axes.get_ylim()[0] == -1
    assert len(population.get_offsets()) == 8 and (population.get_offsets() >= [0, -1]).all()
    np.testing.assert_allclose(winner.get_offsets()[0], result.solution.params)
    assert len(axes.lines[0].get_xydata()) == 3
    with Image.open(tmp_path / "still.png") as picture:
        grey = np.asarray(picture.convert("L"))
    assert grey[380, 200] > grey[60, 700] + 100  # The low corner is the light one.

    el.plot.landscape(problem, frames, tmp_path / "moving.gif")
    with Image.open(tmp_path / "moving.gif") as gif:
        assert gif.n_frames == 3
    with pytest.raises(ValueError, match="limits must be"):
        el.plot.landscape(problem, result, limits=(0, 1))
    with pytest.raises(ValueError, match="needs 2 parameters"):
        el.plot.landscape(el.HostProblem(np.sum, [0, 0, 0], direction="minimize"), result)
