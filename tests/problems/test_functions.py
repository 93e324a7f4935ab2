import jax
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import gaussian

F, TAU, I = el.functions, 2 * np.pi, np.arange(1, 6)  # noqa: E741
TEXTBOOK = {
    F.sphere: lambda x: x @ x,
    F.ellipsoid: lambda x: 1e6 ** ((I - 1) / 4) @ x**2,
    F.rosenbrock: lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
    F.rastrigin: lambda x: 50 + np.sum(x**2 - 10 * np.cos(TAU * x)),
    F.ackley: lambda x: (
        20 + np.e - 20 * np.exp(-0.2 * np.sqrt(x @ x / 5)) - np.exp(np.cos(TAU * x).mean())
    ),
    F.griewank: lambda x: 1 + x @ x / 4000 - np.prod(np.cos(x / np.sqrt(I))),
    F.schaffer: lambda x: np.sum(
        0.5
        + (np.sin(x[:-1] ** 2 - x[1:] ** 2) ** 2 - 0.5)
        / (1 + 0.001 * (x[:-1] ** 2 + x[1:] ** 2)) ** 2
    ),
}


@pytest.mark.parametrize("fn", TEXTBOOK)
def test_equals_the_textbook_far_from_the_optimum_and_near_it(fn):
    points = np.float32([3, 3, 1e-4, 0])[:, None] * gaussian(4, 5) + (fn is F.rosenbrock)
    expected = [TEXTBOOK[fn](x) for x in points.astype(float)]
    values = np.asarray(jax.jit(fn)(points))
    np.testing.assert_allclose(values, expected, rtol=1e-3, atol=1e-14)
    assert values[-1] == 0


def test_a_shift_moves_the_optimum_and_a_rotation_turns_around_it():
    shift, rotation, x = gaussian(5), F.random_rotation(5, seed=3), gaussian(5, seed=1)
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(5), atol=1e-12)
    assert not np.allclose(rotation, F.random_rotation(5))
    fn = F.transform(F.ellipsoid, shift=shift[:, None].tolist(), rotation=rotation)
    assert fn(shift.tolist()) == 0
    assert fn(x) == pytest.approx(TEXTBOOK[F.ellipsoid](rotation @ (x - shift)), rel=1e-5)
    assert (
        F.transform(F.transform(F.sphere, shift=1), shift=2, rotation=F.random_rotation(1))(5) == 4
    )


def test_another_shift_and_rotation_compile_nothing(compilations):
    def value(seed):
        fn = F.transform(
            F.rastrigin, shift=gaussian(5, seed=seed), rotation=F.random_rotation(5, seed)
        )
        return el.evaluate(el.FunctionProblem(fn, np.zeros(5), direction="minimize"), np.zeros(5))[
            0
        ]

    first = value(0)
    with compilations() as compiled:
        assert value(1) != first
    assert compiled == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.rosenbrock(1), "2 or more dimensions"),
        (lambda: F.transform(F.sphere, shift=[1, 2])([0]), r"shift must have shape \(1,\)"),
        (lambda: F.transform(F.sphere, rotation=np.eye(2))([0] * 3), r"shape \(3, 3\)"),
        (lambda: F.transform(F.sphere, rotation=7), "random_rotation"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
