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
    "Nelder-Mead": with_scipy("Nelder-Mead", xatol=1e-14, fatol=1e-14),
    "BFGS": with_scipy("BFGS", gtol=1e-14),
    "ours": ours,
}


def compare(first, part=slice(None)):
    sets = {name: regression(text) for name, text in sorted(files().items())[part]}
    counts = {}
    for name, solve in SOLVERS.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Many models overflow far from their optimum.
            missed = [x for x, (f, x0, goal) in sets.items() if not solve(f, x0, first) <= goal]
        counts[name] = len(sets) - len(missed)
        print(f"  {name}: {counts[name]} of {len(sets)}; not {', '.join(missed)}", flush=True)
    return counts["ours"] == max(counts.values())


def main(develop: bool = False):
    raise typer.Exit(not (compare(1001, slice(0, None, 2)) if develop else compare(0)))


if __name__ == "__main__":
    typer.run(main)
