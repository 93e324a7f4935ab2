"""What a run's record keeps of each stage, and its form in a file."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from evojax_lab.core.plan import Stage


class StageRecord(NamedTuple):
    """One search, from its start to its end, at one population size.

    Attributes:
        evaluations, generations: what it spent. `RunState.spent_stages` fills them in for the last.
        ending: `"converged"`, `"failed"` or `"spent"`; empty while it goes on.
        has_won: whether the winner changed in it.
        first_winner: a checksum of the winner at its start, by which to tell that.
        is_resized: whether it is the search before it, going on with another size.
    """

    pop_size: int
    evaluations: int = 0
    generations: int = 0
    ending: str = ""
    has_won: bool = False
    first_winner: int = 0
    is_resized: bool = False


def whole_stages(records: Sequence[StageRecord]) -> list[StageRecord]:
    """Return each stage's last record, with its evaluations at all the sizes that it has had."""
    joined: list[StageRecord] = []
    for record in records:
        if record.is_resized:
            record = record._replace(evaluations=joined.pop().evaluations + record.evaluations)
        joined.append(record)
    return joined


def stage_to_json(stage: Stage) -> dict[str, Any]:
    """Return what it takes to go on with a stage. A strategy with a user's code becomes None."""
    from evojax_lab.io import settings  # It imports optax, which most runs do without.

    is_limited = stage.max_evaluations < math.inf
    return {
        "strategy": settings.to_json(stage.strategy),
        "max_evaluations": float(stage.max_evaluations) if is_limited else None,
        "keep": stage.keep,
    }


def stage_from_json(node: dict[str, Any] | None, planned: Stage) -> Stage:
    """Return the stage in a file. What the file lacks comes from the one that is `planned` now."""
    if node is None:
        return planned
    from evojax_lab.io import settings  # It imports optax, which most runs do without.

    strategy = planned.strategy
    if node["strategy"] is not None:
        strategy = settings.from_json(node["strategy"])
    limit = math.inf if node["max_evaluations"] is None else node["max_evaluations"]
    return Stage(strategy, max_evaluations=limit, keep=node["keep"])
