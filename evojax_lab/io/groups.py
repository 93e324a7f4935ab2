"""Which runs are seeds of one setting, and what to call them, for tables and figures."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from evojax_lab.core import checks
from evojax_lab.core.node import Node
from evojax_lab.core.plan import Plan
from evojax_lab.io.result import Result

Runs = Result | Sequence[Result]

_LONGEST_VALUE = 24  # characters in a name


def listed(runs: Any) -> list[Result]:
    found = list(runs) if isinstance(runs, Sequence) else [runs]
    for run in found or [None]:
        checks.instance("Each run", run, Result, "what evolve or sweep returns")
    return found


def grouped(results: Runs | Mapping[str, Runs]) -> list[tuple[str, list[Result]]]:
    """Return the runs under a dict's names, or else by their strategies, in all their fields.

    The name is empty if nothing sets any apart.
    """
    if isinstance(results, Mapping) and results:
        return [(str(name), listed(runs)) for name, runs in results.items()]
    groups: dict[Hashable, list[Result]] = {}
    for run in listed(results):
        groups.setdefault(_identity([_fields(run), run.settings]), []).append(run)
    return list(zip(_names([x[0] for x in groups.values()]), groups.values(), strict=True))


def first_strategy(run: Result) -> Any:
    """Return the strategy or the plan that the user gave, whatever the run has gone on with."""
    return run.strategy if run._restarted is None else run._restarted[0]


def _fields(run: Result) -> dict[str, Any]:
    """Return the class and the fields of a run's strategy, and of its parts, by dotted names."""

    def walk(name: str, node: object) -> dict[str, Any]:
        if not isinstance(node, Node):
            return {name: node}
        found = {name: type(node)}
        for field in (x.name for x in dataclasses.fields(node)):  # type: ignore[arg-type]
            value = "default" if node.is_default(field) else getattr(node, field)
            found |= walk(f"{name}.{field}".lstrip("."), value)
        return found

    # Restarts change a strategy, in each seed in another way, so it counts as it began.
    first, schedule = run._restarted or (run.strategy, None)
    if isinstance(first, Plan):
        return {"": type(first)} | vars(first)
    fields = walk("", first)
    if schedule is not None:
        fields |= {f"restarts.{name}": x for name, x in vars(schedule).items()}
        fields["restarts"] = type(schedule)
    elif "restarts" in run.history:  # A result of an earlier release does not know how.
        fields = {k: x for k, x in fields.items() if k.split(".")[-1] not in ("pop_size", "sigma")}
        fields |= {"pop_size": run.history["pop_size"][:1].sum(), "restarts": True}
    return fields


def _identity(value: object) -> Hashable:
    """Return a key that tells apart values that print alike."""
    if isinstance(value, Mapping):
        return frozenset((key, _identity(x)) for key, x in value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), _identity([getattr(value, x.name) for x in dataclasses.fields(value)])
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_identity, value))
    return value if isinstance(value, Hashable) else id(value)


def _names(runs: list[Result]) -> list[str]:
    """Name each run by its settings, and by whatever else sets its strategy apart."""
    fields = [_fields(run) for run in runs]
    names = []
    keys = [{name: _identity(x) for name, x in own.items()} for own in fields]
    for run, own, key in zip(runs, fields, keys, strict=True):
        kin = [other for other in keys if other[""] is key[""]]
        shown = {k: x for k, x in own.items() if any(y.get(k, key[k]) != key[k] for y in kin)}
        if "restarts" in own and not all("restarts" in other for other in kin):
            shown["restarts"] = own["restarts"]
        words = [f"{name}={_short(x)}" for name, x in (shown | run.settings).items()]
        if len(kin) < len(runs):  # Other strategies are among the runs.
            words.insert(0, own[""].__name__)
        names.append(", ".join(words))
    counts = Counter(names)
    seen: Counter[str] = Counter()
    for i, name in enumerate(names):
        seen[name] += 1
        if counts[name] > 1:
            names[i] = f"{name} ({seen[name]})"
    return names


def _short(value: object) -> str:
    value = type(value) if isinstance(value, Node) else value
    text = f"{value:g}" if isinstance(value, float) else getattr(value, "__name__", str(value))
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."
