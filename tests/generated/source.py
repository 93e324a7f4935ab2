"""Helpers for drawing from tables, and for writing source text."""

import dataclasses
import random


@dataclasses.dataclass(frozen=True, kw_only=True)
class Code:
    """An expression, and the classes and functions that must be defined above it."""

    expression: str
    definitions: tuple[str, ...] = ()


def pick(rng: random.Random, frequencies: dict):
    """Return a key of `frequencies`, with a chance in proportion to its value."""
    return rng.choices(list(frequencies), list(frequencies.values()))[0]


def chance(rng: random.Random, probability: float) -> bool:
    return rng.random() < probability


def call(function: str, *arguments, **options) -> str:
    """Return the source of a call. Strings are source too, and options of None are left out."""
    parts = [str(argument) for argument in arguments]
    parts += [f"{name}={value}" for name, value in options.items() if value is not None]
    return f"{function}({', '.join(parts)})"
