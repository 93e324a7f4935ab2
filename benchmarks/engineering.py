"""`CMAES()` beside `cma.fmin_con2`, on constrained design problems: how many seeds solve each.

The problems are pymoo's G1 to G13, its pressure vessel, the cost of its welded beam, and the
tension spring. Both searches start in the middle of the box, with a sigma of a quarter of each
range, and neither restarts. A run succeeds if it scores a feasible point near the known optimum.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import coco
import numpy as np
import tables
from pymoo.problems import get_problem

SEEDS = 20
EQUALITY_TOLERANCE = 1e-4  # as in the CEC 2006 competition
WELDED_BEAM_COST = 2.38116  # Deb (2000), for the same constraints
SPRING_WEIGHT = 0.012665


class Design(NamedTuple):
    evaluate: Callable  # points [n, dim] -> [n, 1 + constraints], the value first
    lower: np.ndarray
    upper: np.ndarray
    target: float
    budget: int


def from_pymoo(name):
    problem = get_problem(name)

    def evaluate(points):
        found = {}
        with np.errstate(all="ignore"):
            problem._evaluate(np.asarray(points, float), found)
        columns = [np.reshape(found["F"], (len(points), -1))[:, 0]]
        if problem.n_ieq_constr:
            columns.append(np.column_stack(found["G"]) if type(found["G"]) is list else found["G"])
        if problem.n_eq_constr:
            gaps = np.column_stack(found["H"]) if type(found["H"]) is list else found["H"]
            columns += [gaps - EQUALITY_TOLERANCE, -gaps - EQUALITY_TOLERANCE]
        return np.column_stack(columns)

    optimum = WELDED_BEAM_COST if name == "welded_beam" else problem.pareto_front().item()
    target = optimum + 1e-3 * abs(optimum)
    return Design(evaluate, problem.xl.astype(float), problem.xu.astype(float), target, 10_000)


def spring(points):
    wire, coil, turns = np.asarray(points, float).T
    weight = (turns + 2) * coil * wire**2
    deflection = 1 - coil**3 * turns / (71785 * wire**4)
    twisting = (4 * coil**2 - wire * coil) / (12566 * (coil * wire**3 - wire**4))
    stress = twisting + 1 / (5108 * wire**2) - 1
    surge = 1 - 140.45 * wire / (coil**2 * turns)
    diameter = (wire + coil) / 1.5 - 1
    return np.column_stack([weight, deflection, stress, surge, diameter])


def designs():
    names = [f"g{i}" for i in range(1, 14)] + ["welded_beam", "pressure_vessel"]
    lower, upper = np.array([[0.05, 0.25, 2], [2, 1.3, 15]])
    found = {"spring": Design(spring, lower, upper, 1.01 * SPRING_WEIGHT, 5_000)}
    return found | {name: from_pymoo(name) for name in names}


def ours(design, seeds):
    """Return whether each seed succeeds. All run as one sweep, which calls the design from JAX."""
    import jax

    import evojax_lab as el

    width = design.evaluate(design.lower[None]).shape[1]

    def on_host(points):
        found = design.evaluate(np.reshape(points, (-1, points.shape[-1])))
        return found.reshape(*points.shape[:-1], width).astype(np.float32)

    def evaluate(x):
        like = jax.ShapeDtypeStruct((width,), np.float32)
        found = jax.pure_callback(on_host, like, x, vmap_method="expand_dims")
        return el.Evaluation(found[0], constraints=found[1:])

    problem = el.FunctionProblem(
        evaluate, el.Real(design.lower, design.upper), direction="minimize"
    )
    options = {"max_evaluations": design.budget, "target": design.target, "devices": 1}
    with warnings.catch_warnings(action="ignore"):
        results = el.sweep(el.CMAES(), problem, seeds=seeds, show_progress=False, **options)
    return [result.stop_reason == "target" for result in results]


class Ended(Exception):
    """The peer has reached the target, or has spent its budget."""


def pycma(design, seed):
    """Return whether the seed succeeds."""
    import cma

    calls = 0

    @functools.lru_cache(maxsize=1)  # The objective and the constraints are one call.
    def evaluate(unit):
        nonlocal calls
        calls += 1
        if calls > design.budget:
            raise Ended(False)
        point = design.lower + np.array(unit) * (design.upper - design.lower)
        (found,) = design.evaluate(point[None])
        if found[0] <= design.target and found[1:].max() <= 0:
            raise Ended(True)
        return found

    try:
        with warnings.catch_warnings(action="ignore"):
            cma.fmin_con2(
                lambda unit: evaluate(tuple(unit))[0],
                np.full(len(design.lower), 0.5),
                0.25,
                lambda unit: evaluate(tuple(unit))[1:],
                find_feasible_final=True,  # Its search may end just outside.
                kwargs_confit={"archives": None},  # They are slow, and do not steer it.
                options={"bounds": [0, 1], "seed": seed + 1, "verbose": -9, "verb_log": 0},
            )
    except Ended as end:
        return end.args[0]
    return False


def compare(first):
    """The check is that we all but always solve the spring, and lead on the others as a whole.

    On none of those may we trail by more than three seeds.
    """
    seeds = range(first, first + SEEDS)
    rows = []
    for name, design in designs().items():
        peer = coco.kept(f"engineering-pycma-{name}", seeds, functools.partial(pycma, design))
        rows.append(
            {
                "problem": name.replace("_", " ").capitalize(),
                "evaluations": design.budget,
                "our seeds that solve it": tables.count(ours(design, seeds)),
                "pycma's": tables.count(peer),
            }
        )
        print(f"  {name} is done", flush=True)
    own = np.array([row["our seeds that solve it"]["count"] for row in rows])
    theirs = np.array([row["pycma's"]["count"] for row in rows])
    leads = (own - theirs)[1:]  # The spring comes first.
    return rows, own[0] >= SEEDS - 1 and leads.min() >= -3 and leads.sum() > 0
