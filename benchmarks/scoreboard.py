"""Turns the data in figures/ into the tables of the results pages and of the README.

The pages call these functions in comments, and cog writes what they print beneath each comment.
`make scoreboard` does that, and draws the chart by running this file.
"""

import json
import pathlib
import re

import comparisons
import tables
from machine import FIGURES

CHART = pathlib.Path(__file__).parents[1] / "docs" / "results" / "speed.svg"
# The lines of the summary, each with the parts whose comparisons it sums up
HEADLINES = {
    "Training an agent, 16 to 256 units, in a new process": ["training"],
    "Scoring networks of 16 to 256 units": ["layers", "sizes"],
    "A strategy to a target loss, on a JAX function": ["strategies", "cmaes-100", "cmaes-1000"],
    "Archives and Pareto fronts": ["map-elites", "cma-mae", "nsga2", "nsga2-1000"],
    "CMA-ES to a target loss, on a cheap Python function": ["host"],
    "The same, in a new process": ["first-run", "first-run-again"],
    "Training on MuJoCo's Hopper, in a new process": ["hopper-race"],
}


def read(folder, *names):
    """Return the named files of a folder in figures/, or with no name all of them."""
    paths = [FIGURES / folder / f"{name}.json" for name in names]
    paths = paths or sorted((FIGURES / folder).glob("*.json"))
    return [json.loads(path.read_text("utf-8")) for path in paths]


def comparisons_in(names, folder="speed"):
    return [found for figures in read(folder, *names) for found in figures["comparisons"]]


def put(markdown):
    """Print a block of Markdown. The empty lines part it from the comments around it."""
    print(f"\n{markdown}\n")


def speed(*names, folder="speed", only="", **layout):
    """Print the comparisons of some parts, or `only` those whose work begins with that pattern."""
    chosen = [x for x in comparisons_in(names, folder) if re.match(only, x["work"])]
    put(tables.markdown([comparisons.row(found, **layout) for found in chosen]))


def quality(*names, folder="quality", digits=3):
    rows = [row for figures in read(folder, *names) for row in figures["rows"]]
    put(tables.markdown(rows, digits))


def fair_ratios(names):
    """Return the fastest other library and its ratio, for each comparison that is fair."""
    pairs = [(found, comparisons.fastest_other(found)) for found in comparisons_in(names)]
    return [
        (other["library"], other["ratio"]["value"])
        for found, other in pairs
        if other and not comparisons.is_unfair(found, other)
    ]


def summary():
    rows = []
    for work, names in HEADLINES.items():
        fair = fair_ratios(names)
        if not fair:
            rows.append({"work": work, "times as fast": "no ratio: our result is worse"})
            continue
        libraries, ratios = zip(*fair, strict=True)
        peers = dict.fromkeys(library.partition(",")[0] for library in libraries)
        rows.append(
            {
                "work": work,
                "beside": ", ".join(peers),
                "times as fast": tables.spread(ratios),
                "we are slower in": tables.count(map(comparisons.is_loss, ratios)),
            }
        )
    put(tables.markdown(rows, digits=2))


def only_machine(folder):
    """Return the lines that describe the one machine which gave a folder's figures."""
    machines = {tuple(figures["machine"]) for figures in read(folder)}
    if len(machines) > 1:
        raise ValueError(
            f"The figures in {FIGURES / folder} are from different machines or versions: "
            f"{sorted(machines)}. Take them all again, or restore the others with git."
        )
    return machines.pop()


def in_words(hardware):
    """JAX names a processor "cpu", which says nothing beside the processor's own name."""
    return hardware.replace("On cpu, with", "On").replace("On ", "Measured on ", 1)


def hardware(folder):
    put(in_words(only_machine(folder)[0]))


def origin(folder):
    hardware, versions = only_machine(folder)
    commits = sorted({f"`{figures['commit']}`" for figures in read(folder)})
    put(f"{in_words(hardware)} The library was at commit {' or '.join(commits)}.\n{versions}")


def draw_chart():
    """Draw a dot for each comparison of the summary, and a line where the two sides are level."""
    import matplotlib.pyplot as plt

    # With its text as text and its names fixed, the file changes only when a figure does.
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 11}
    figure, axes = plt.subplots(figsize=(5.6, 5.2), layout="constrained")
    for line, (work, names) in enumerate(HEADLINES.items()):
        ratios = [ratio for _, ratio in fair_ratios(names)]
        colors = ["#d55e00" if comparisons.is_loss(x) else "#0072b2" for x in ratios]
        axes.scatter(ratios, [line] * len(ratios), c=colors, alpha=0.65, linewidths=0, s=60)
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.text(0.01, line - 0.3, work, transform=axes.get_yaxis_transform(), bbox=box)
    axes.axvline(1, color="0.3", linewidth=1)
    axes.set(xscale="log", ylim=(len(HEADLINES) - 0.6, -0.7), yticks=[])
    axes.set_xlabel("times as fast as the fastest other library\n(left of 1, we are slower)")
    axes.xaxis.set_major_locator(plt.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(plt.NullLocator())
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.spines[["left", "right", "top"]].set_visible(False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw_chart()
