"""The switch that turns every fast path off, so that a user can tell our bug from theirs."""

import os

VARIABLE = "EVOJAX_LAB_PLAIN"


def is_on() -> bool:
    """Whether the plain paths are wanted. It is read anew for each program."""
    return os.environ.get(VARIABLE, "").lower() not in ("", "0", "false")
