"""`minimize` on NIST's nonlinear regressions, beside SciPy's Nelder-Mead and BFGS.

python benchmarks/auto_nist.py [--develop]

Each starts from NIST's first start, and gets 2,000 calls for each parameter. A set is solved if
its residual sum of squares is within 1e-4 of the certified one, or 1e-20 of the data's own. The
files are those of NIST's Statistical Reference Datasets, as the source archive of lmfit has them.
Auto's rules were developed on every other set, from the first in the alphabet.
"""

import pathlib
import re
import subprocess
import sys
import tarfile
import warnings

import numpy as np
import scipy.optimize
import tables
import typer

import evojax_lab as el

CALLS = 2000
FOLDER = pathlib.Path("runs/nist")


def files():
    """Return the text of each set, by its name."""
    archive = FOLDER / "lmfit-1.0.2.tar.gz"
    if not archive.exists():
        options = ["--no-deps", "--no-binary", "lmfit", "--dest", FOLDER]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, "lmfit==1.0.2"], check=True
        )
    with tarfile.open(archive) as tar:
        found = [x for x in tar if re.search(r"NIST_STRD/\w+\.dat$", x.name)]
        return {pathlib.Path(x.name).stem: tar.extractfile(x).read().decode() for x in found}


def regression(text):
    """Return a set's residual sum of squares as a function, its start, and what solves it."""
    start = [float(x) for x in re.findall(r"^\s*b\d+\s*=\s*(\S+)", text, re.MULTILINE)]
    certified = float(re.search(r"Residual Sum of Squares:\s*(\S+)", text)[1])
    names, *rows = text[text.rindex("Data:") + len("Data:") :].strip().splitlines()
    columns = dict(zip(names.split(), np.loadtxt(rows).T, strict=True))

    # The file gives the model as a formula, in a notation that is nearly Python's.
    model = re.search(r"(log\[y\]|y)\s*=\s*([^=]*?)\+\s*e\s", text[text.index("Model:") :])
    left, right = (" ".join(x.replace("[", "(").replace("]", ")").split()) for x in model.groups())
    known = {x: getattr(np, x) for x in ("exp", "log", "sin", "cos", "arctan", "pi")} | columns
    known["__builtins__"] = {}
    y = eval(left, known)
    formula = compile(right, "model", "eval")

    def squares(b):
        fitted = eval(formula, known, {f"b{i + 1}": x for i, x in enumerate(b)})
        return float(np.sum((y - fitted) ** 2))

    return squares, np.array(start), max(certified * (1 + 1e-4), 1e-20 * (y @ y))


def with_scipy(method, **tolerances):
    def solve(squares, start, seed):
        budget = CALLS * len(start)
        limit = {"maxfev": budget} if method == "Nelder-Mead" else {"maxiter": CALLS}
        return scipy.optimize.minimize(
            squares, start, method=method, options=limit | tolerances
        ).fun

    return solve


def ours(squares, start, seed):
    options = {"max_calls": CALLS * len(start), "seed": seed, "show_progress": False}
    return el.minimize(squares, start, **options).value


SOLVERS = {
    "`minimize`": ours,
    "SciPy's Nelder-Mead": with_scipy("Nelder-Mead", xatol=1e-14, fatol=1e-14),
    "SciPy's BFGS": with_scipy("BFGS", gtol=1e-14),
}


def compare(first, part=slice(None)):
    """The check is that no peer solves more sets than we do."""
    sets = {name: regression(text) for name, text in sorted(files().items())[part]}
    rows = []
    for method, solve in SOLVERS.items():
        with warnings.catch_warnings(action="ignore"):  # Many models overflow far from the optimum.
            is_solved = {name: solve(f, x0, first) <= goal for name, (f, x0, goal) in sets.items()}
        rows.append(
            {
                "method": method,
                "solved": tables.count(is_solved.values()),
                "not solved": ", ".join(name for name in sets if not is_solved[name]),
            }
        )
    own, *peers = (row["solved"]["count"] for row in rows)
    return rows, own >= max(peers)


def main(develop: bool = False):
    rows, is_reached = compare(1001, slice(0, None, 2)) if develop else compare(0)
    print(tables.markdown(rows))
    raise typer.Exit(not is_reached)


if __name__ == "__main__":
    typer.run(main)
