"""Runs the code of one page, in the present folder: `python -m docs.builder.child PAGE`.

After each block it prints `END_OF_BLOCK`, and saves the open figures in the folder `FIGURES`.
"""

import os
import pathlib
import sys
import warnings

from docs.builder import pages

END_OF_BLOCK = "\0"
FIGURES = ".figures"


def run(page):
    # An example must not teach anything that the package warns of.
    warnings.simplefilter("error", UserWarning)
    warnings.simplefilter("error", RuntimeWarning)
    figures = pathlib.Path(FIGURES).resolve()
    figures.mkdir()
    names = {"__name__": "__main__"}
    for number, block in enumerate(pages.blocks(page.read_text("utf-8"))):
        # The empty lines make a traceback name the page's own line.
        exec(compile("\n" * block.lines_before + block.code, page, "exec"), names)
        save_figures(figures, f"{page.stem}-{number}")
        print(end=END_OF_BLOCK, flush=True)


def save_figures(folder, prefix):
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None:
        return
    for position, number in enumerate(pyplot.get_fignums()):
        path = folder / f"{prefix}-{position:02}.png"
        pyplot.figure(number).savefig(path, dpi=100, bbox_inches="tight")
    pyplot.close("all")


# Worker processes import this file again, and must not run the page.
if __name__ == "__main__":
    os.environ["MPLBACKEND"] = "Agg"
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    run(pathlib.Path(sys.argv[1]))
