"""A plan in words, and as the code of a program that runs the same stages."""

import dataclasses
import math
from typing import Any

import numpy as np

from evojax_lab.core.plan import Stage
from evojax_lab.core.problem import Problem
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import sizes
from evojax_lab.engine.planner import Planner
from evojax_lab.engine.stages import StageRecord

_SHOWN = 6  # stages
_TYPICAL_GENERATIONS = 100  # of a stage that is taken to converge
_STARTS = {"x0": "the start", "best": "the winner", "random": "a random point", "zeros": "zeros"}


def likely_stages(planner: Planner, evaluations: float) -> list[Stage]:
    """Return the first stages, if each improves the winner, and uses its share or converges."""
    stages = [planner.first]
    records: list[StageRecord] = []
    while len(stages) < _SHOWN:
        stage = stages[-1]
        if stage.max_evaluations == math.inf and stage.strategy.traits().no_restarts:
            break
        pop_size = sizes.stated(stage.strategy) or 1
        record = StageRecord(pop_size, _TYPICAL_GENERATIONS * pop_size, ending="converged")
        if stage.max_evaluations < math.inf:
            record = StageRecord(pop_size, math.ceil(stage.max_evaluations), ending="spent")
        records.append(record._replace(has_won=True))
        following = planner.after(records)
        # A stage that is not kept may converge early, and so leave its share to the next.
        sure_to_spend = sum(x.max_evaluations for x in stages if x.keep)
        if following is None or sure_to_spend >= evaluations:
            break
        stages.append(following)
    return stages


def in_words(stages: list[Stage]) -> list[str]:
    lines = []
    for number, stage in enumerate(stages):
        name = type(stage.strategy).__name__
        start = _STARTS[stage.start] if stage._resumes is None else f"stage {stage._resumes}"
        text = f"{number}. {name}, from {start}"
        if stage.max_evaluations < math.inf:
            text += f", for up to {stage.max_evaluations:,.0f} evaluations"
        lines.append(f"{text}. It {stage.why}." if stage.why else f"{text}.")
    return lines


def changed_settings(given: Problem, prepared: Problem) -> dict[str, Any]:
    """Return what a plan has set on the problem."""
    names = {"episodes": "episodes", "normalize_obs": "normalize_obs"}
    names["float64"] = "searches_in_float64"
    return {
        keyword: getattr(prepared, name)
        for keyword, name in names.items()
        if getattr(prepared, name, None) != getattr(given, name, None)
    }


def as_code(
    stages: list[Stage], settings: dict[str, Any], options: dict[str, Any], has_init: bool
) -> str:
    """Return a program that runs these stages on a user's `problem`, and from their `init`."""
    resumed = {stage._resumes for stage in stages}
    lines = ["class Chosen(el.Plan):", "    def stages(self, task):"]
    for number, stage in enumerate(stages):
        name = f"stage_{number} = " if number in resumed else ""
        lines.append(f"        {name}yield {_stage_code(stage)}")
    if len(stages) == _SHOWN:
        longest = max(reversed(stages), key=lambda stage: stage.max_evaluations)
        start = "random" if longest.start == "random" else "best"
        again = Stage(longest.strategy, start=start, spread=longest.spread)
        lines.append("        while True:  # The plan itself goes on by how each stage ends.")
        lines.append(f"            yield {_stage_code(again)}")
    lines += ["", ""]
    if settings:
        lines.append(f"problem = {_call('problem.with_defaults', [], settings)}")
    arguments = ["Chosen()", "problem", "init=init"] if has_init else ["Chosen()", "problem"]
    lines.append(f"result = {_call('el.evolve', arguments, options)}")
    return "\n".join(lines)


def _stage_code(stage: Stage) -> str:
    fields = _changed_fields(stage)
    limits: dict[str, Any] = {
        name: fields[name] for name in ("max_evaluations", "keep") if name in fields
    }
    if stage._resumes is not None:
        return _call(f"stage_{stage._resumes}.resume", [], limits)
    origin: dict[str, Any] = {"start": stage.start} if stage.start != "x0" else {}
    if stage.start == "random":
        origin["spread"] = stage.spread
    return _call("el.Stage", [_code(stage.strategy)], origin | limits)


def _code(value: object) -> str:
    if isinstance(value, Strategy):
        is_ours = type(value).__module__.startswith("evojax_lab.")
        return _call("el." * is_ours + type(value).__name__, [], _changed_fields(value))
    if isinstance(value, np.ndarray | np.generic):
        return repr(value.tolist())
    return getattr(value, "__name__", repr(value))


def _changed_fields(node: Any) -> dict[str, Any]:
    """Return the fields that hold something else than their default."""
    changed = {}
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        is_plain = type(value) is type(field.default) and isinstance(value, str | int | float)
        if value is not field.default and not (is_plain and value == field.default):
            changed[field.name] = value
    return changed


def _call(name: str, arguments: list[str], keywords: dict[str, Any]) -> str:
    named = [f"{key}={_code(value)}" for key, value in keywords.items()]
    return f"{name}({', '.join(arguments + named)})"
