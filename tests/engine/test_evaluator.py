import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.accel import placement
from tests.helpers import DIM, KEY, Landscape, gaussian, sphere


def test_scores_are_fitness_in_any_calling_context():
    score, population = el.Evaluator(Landscape(bad_above=1)), gaussian(7, DIM)
    expected = np.where(population[:, 0] > 1, -np.inf, -np.sum((population - 1) ** 2, axis=1))
    assert np.isinf(expected).any()
    for scores in (
        score(KEY, population.tolist()),
        score(KEY, jax.device_put(population, jax.devices()[-1])),
        jax.jit(score)(KEY, population),
        jax.jit(lambda: score(KEY, population))(),
    ):
        np.testing.assert_allclose(scores.fitness, expected, rtol=1e-6)
        np.testing.assert_array_equal(scores.behavior, population[:, :2])
    with pytest.raises(ValueError, match=r"\(pop, 10\), got \(10,\)"):
        score(KEY, population[0])


def test_own_loop_in_a_scan():
    score, es = el.Evaluator(Landscape()), el.OpenES(pop_size=21)

    def generation(state, key):
        population, state = es.ask(state)
        return es.tell(state, population, score(key, population)), None

    state, _ = jax.lax.scan(generation, es.init(KEY, score.space), jax.random.split(KEY, 100))
    assert sphere(score.solution(es.recommend(state)).params) < 0.1
    assert (score.space.dim, score.space.behavior_size) == (DIM, 2)


def test_each_objective_has_its_direction():
    problem = el.FunctionProblem(lambda x: (x[0], x[1]), [0, 0], direction=("minimize", "maximize"))
    np.testing.assert_array_equal(el.Evaluator(problem)(KEY, [[1, 2]]).fitness, [[-1, 2]])
    with pytest.raises(ValueError, match="one objective"):
        el.evolve(el.GA(), problem, generations=1)


@pytest.mark.default_flags
@pytest.mark.cpu_only
def test_chunks_change_nothing(monkeypatch):
    sizes = []

    class Spy(Landscape):
        def score_batch(self, key, params, stats):
            sizes.append(len(params))
            return super().score_batch(key, params, stats)

    score, population = el.Evaluator(Spy()), gaussian(45, DIM)
    monkeypatch.setattr(
        placement, "_chunk_bytes", lambda mesh: 5 * score._bound.facts.bytes_per_member
    )
    scores = score(KEY, population)
    assert sizes[-1] == 5
    np.testing.assert_allclose(scores.fitness, -np.sum((population - 1) ** 2, axis=1), rtol=1e-6)


def test_working_memory_does_not_grow_with_the_population():
    x = gaussian(5000, 2)
    score = el.Evaluator(el.SupervisedProblem(el.MLP((64,)), x, x[:, 0], loss="mse"))
    bound = score._bound
    population = jax.ShapeDtypeStruct((20_000, bound.layout.dim), np.float32)
    program = jax.jit(score).lower(KEY, population).compile()
    # All hidden activations at once would take 25 GB.
    assert program.memory_analysis().temp_size_in_bytes < 4 * placement._chunk_bytes(bound.mesh)


def test_evaluate_draws_a_fresh_key_for_each_repeat():
    problem = el.FunctionProblem(
        lambda x, key: x + jax.random.normal(key), 0, direction="minimize", stochastic=True
    )
    values, again, other = (el.evaluate(problem, 5, repeats=1001, seed=s) for s in (0, 0, 1))
    assert values.shape == (1001,) and len({*values, *other}) > 1990
    np.testing.assert_array_equal(values, again)
    np.testing.assert_allclose([values.mean(), values.std()], [5, 1], atol=0.1)


def test_a_changed_attribute_is_not_served_from_the_cache():
    class Shifted(Landscape):
        def score(self, key, params, stats):
            return el.Evaluation(params[0] + self.shift + self.table[0])

    problem = Shifted()
    problem.shift, problem.table = 1, np.zeros(2)
    values = [el.evaluate(problem, np.zeros(DIM))[0]]
    problem.shift = 2
    values.append(el.evaluate(problem, np.zeros(DIM))[0])
    problem.table[0] = 10
    assert [*values, el.evaluate(problem, np.zeros(DIM))[0]] == [1, 2, 12]


def test_a_new_problem_sees_what_its_function_reads_now():
    def shifted(x):
        return x + shift + table[0]

    values = []
    for shift, table in (1, jnp.zeros(2)), (3, jnp.zeros(2)), (3, jnp.ones(2)):  # noqa: B007
        values.append(el.evaluate(el.FunctionProblem(shifted, 0, direction="minimize"), 0)[0])
    assert values == [1, 3, 4]


def test_mistakes_in_a_problem_name_the_fix():
    class Bare(Landscape):
        def score(self, key, params, stats):
            return params[0]

    with pytest.raises(TypeError, match=r"Bare must score with Evaluation\(value\)"):
        el.evaluate(Bare(), np.zeros(DIM))
    with pytest.raises(TypeError, match=r"Use jax\.numpy"):
        el.Evaluator(el.FunctionProblem(np.linalg.norm, [0], direction="minimize"))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x[:1], r"\(4,\).*\(4, 1\)"),
        (lambda x: x, r"\(4,\).*\(4, 3\)"),
        (lambda x: None, "returned None"),
        (lambda x: 1j * x[0], "complex"),
    ],
)
def test_values_of_the_wrong_kind(fn, message):
    with pytest.raises(ValueError, match=message):
        el.Evaluator(el.FunctionProblem(fn, [0, 0, 0], direction="minimize"), devices=1)(
            KEY, jnp.zeros((4, 3))
        )


def test_direction_has_no_default_and_no_typos():
    with pytest.raises(TypeError, match="direction"):
        el.FunctionProblem(sphere, [0])
    with pytest.raises(ValueError, match="Did you mean 'minimize'"):
        el.FunctionProblem(sphere, [0], direction="minimise")


def test_a_large_solution_does_not_follow_the_file_that_its_genome_was_mapped_from(tmp_path):
    genome = np.ones(2**20, np.float32)
    score = el.Evaluator(el.FunctionProblem(lambda x: x.sum(), genome, direction="minimize"))
    np.save(tmp_path / "genome.npy", genome)
    solution = score.solution(np.load(tmp_path / "genome.npy", mmap_mode="r"))
    np.save(tmp_path / "genome.npy", 7 * genome)
    assert solution.params[0] == 1


@pytest.mark.cpu_only
def test_a_users_own_program_gets_no_exchange_between_cores_unless_it_names_them():
    problem = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize")

    def has_exchange(devices):
        score = el.Evaluator(problem, devices=devices)
        program = jax.jit(lambda x: score(KEY, x).fitness).lower(gaussian(8, 2)).compile()
        return "all-gather" in program.as_text() or "all-reduce" in program.as_text()

    assert not has_exchange(None) and has_exchange(jax.devices())
