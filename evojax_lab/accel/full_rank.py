"""Says which large leaves a low-rank strategy has to hold in full for each member, and the cost."""

import math

from evojax_lab.accel import plain
from evojax_lab.accel.low_rank import Built
from evojax_lab.core.devices import bytes_as_text
from evojax_lab.core.genome import Layout
from evojax_lab.core.scorer import Members

_LARGE = 2**12  # numbers in a matrix
_SHOWN = 5


def matters(layout: Layout) -> bool:
    """Whether any leaf is so large that building it would be worth a warning."""
    return not plain.is_on() and any(len(x) > 1 and math.prod(x) >= _LARGE for x in layout.shapes)


def report(members: Members, built: Built, why_all: str = "") -> str:
    """Return a warning, or nothing. `why_all` is a reason that holds for every leaf."""
    if members.center is None or not matters(members._layout):
        return ""
    layout = members._layout
    factoring = members.center.factoring
    found = []
    for i, (path, shape) in enumerate(zip(layout.paths(), layout.shapes, strict=True)):
        is_matrix = sum(size > 1 for size in shape) > 1
        cause = why_all
        size = math.prod(shape) * is_matrix
        if not why_all and len(factoring.sides(shape)) == 1:
            cause = f"its shape, {shape}, has no factors, as a convolution's has none"
        elif not why_all:
            cause, size = built.get(i, ("", 0))
            cause = f"there is no low-rank rule for {cause}"
        if size >= _LARGE:
            found.append((size * layout.dtype.itemsize, f"params{path}", cause))
    if not found:
        return ""
    found.sort(reverse=True)
    lines = [f"{path}, {bytes_as_text(size)} a member: {why}" for size, path, why in found[:_SHOWN]]
    if len(found) > _SHOWN:
        lines.append(f"and {len(found) - _SHOWN} more")
    total = bytes_as_text(len(members) * sum(size for size, *_ in found))
    return (
        f"Some weights are built in full for each member, {total} for {len(members)} of them, "
        f"which is far slower than low rank. {'; '.join(lines)}. Use a matrix only in products and "
        "lookups, or freeze it with trainable=."
    )
