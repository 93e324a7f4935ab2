"""The progress bar, for terminals and notebooks."""

import contextlib
import datetime
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from evojax_lab.io.result import as_text


class BarContents(NamedTuple):
    title: str
    generation: int
    last_generation: float
    best: Any  # a number, or one for each objective
    mean: Any
    evaluations_per_second: float
    seconds: float
    seconds_left: float


@contextlib.contextmanager
def progress_bar(show: bool | None) -> Iterator[Callable[[BarContents], None] | None]:
    """Yield a function that draws the bar, or None. By default only a person gets to see it."""
    if not (sys.stderr.isatty() or "IPython" in sys.modules if show is None else show):
        yield None  # Rich need not be loaded to tell.
        return
    from rich.console import Console
    from rich.live import Live
    from rich.padding import Padding

    console = Console(stderr=True)
    if not (console.is_jupyter or sys.stderr.isatty() if show is None else show):
        yield None
    elif console.is_jupyter:
        # Rich's own live display would need ipywidgets.
        from IPython.display import display

        handle = display(Padding(_row(None)), display_id=True)
        yield lambda contents: handle.update(Padding(_row(contents)))
    else:
        with Live(_row(None), console=console, redirect_stdout=sys.stdout.isatty()) as live:
            yield lambda contents: live.update(_row(contents))


def _row(contents: BarContents | None) -> Any:
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    row = Table.grid(padding=(0, 1))
    if contents is None:
        row.add_row("compiling", ProgressBar(total=None, width=12))
        return Group(row)
    title, generation, last, best, mean, rate, seconds, left = contents
    done = max(generation / last, seconds / (seconds + left) if last == math.inf else 0)
    row.add_row(
        f"gen {generation}" + (f"/{last}" if last < math.inf else ""),
        ProgressBar(total=1, completed=done, width=12),
        f"best [bold]{as_text(best, 3 if best.ndim else 4)}[/]",
        "" if mean.ndim else f"mean {as_text(mean)}",  # Several would not fit on a line.
        f"{rate:,.0f} evals/s",
        f"{datetime.timedelta(seconds=round(left)) if left < 1e9 else '-:--:--'} left",
    )
    return Group(Text(title, style="dim"), row)
