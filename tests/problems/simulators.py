"""Objectives that go wrong, for worker processes, which import this quickly: it loads no JAX."""

import os
import signal
import time

SLEEPS, RAISES, DIES, IS_DEAF = range(4)


class SolverError(Exception):
    """Unpickling calls this with one argument."""

    def __init__(self, step, residual):
        super().__init__(f"residual {residual} at step {step}")


def moody(x):
    if x[0] == IS_DEAF:  # as compiled code is
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    if x[0] in (SLEEPS, IS_DEAF):
        time.sleep(1e5)
    if x[0] == RAISES:
        raise SolverError(3, 1e9)
    if x[0] == DIES:
        os._exit(1)
    return x[0]


class Unloadable:
    """As a function that a worker cannot import."""

    def __call__(self, x):
        return 0

    def __reduce__(self):
        return __import__, ("a_module_that_is_only_in_the_notebook",)
