"""Calls the user's callback, and deals with a callback that edits the problem."""

from collections.abc import Callable, Sequence

from evojax_lab.core import promotion
from evojax_lab.core.errors import EvolutionError, warn
from evojax_lab.engine.arguments import Arguments
from evojax_lab.engine.drivers.base import Driver
from evojax_lab.engine.record import RunState
from evojax_lab.engine.results import results_of
from evojax_lab.engine.runs import doubts, edits
from evojax_lab.engine.runs.failures import lack_of_winner
from evojax_lab.io import host_code
from evojax_lab.io.result import Result


class ProblemEdited(EvolutionError, ValueError):
    """A callback has changed what the run has compiled."""


class Callback:
    """A run without a callback has one of these too, whose methods then do nothing.

    An edit of a compiled problem is refused, as the run's programs would not follow it. Python
    code on the host is live, so the run does follow an edit there, and doubts its old values.
    """

    def __init__(self, arguments: Arguments, driver: Driver) -> None:
        self._callback = arguments.callback
        self._every = arguments.callback_every
        self._driver = driver
        self._python = driver.problem.python
        if self._callback is not None:
            self._edits = edits.CompiledEdits(driver.problem)
            self._code = host_code.digest_if_live(self._python.problem, self._python.scorer)

    def is_due(self, state: RunState) -> bool:
        return self._callback is not None and state.generation % self._every == 0

    def call(self, state: RunState, note: Callable[[RunState], None]) -> RunState:
        """Show the callback each run that has come this far, and dismiss those that it stops.

        `note` gets the record after each answer, as the callback may raise for the next run.
        """
        surroundings = self._surroundings()
        runs = list(state.runs)
        for i, result in enumerate(results_of(self._driver, state)):
            if state.own_reasons[i] is None and result.generations == state.generation:
                runs[i] = runs[i]._replace(is_dismissed=self._asks_to_stop(result))
                note(state.replace(runs=tuple(runs)))
        state = state.replace(runs=tuple(runs))

        if surroundings is not None and self._on_any(surroundings != self._surroundings()):
            old_code = self._code
            self._code = host_code.digest(self._python.problem)
            if self._on_any(old_code != self._code):
                state = doubts.doubt_old_values(self._driver, state, is_code_edited=False)
            state = doubts.rescore_winners(self._driver, state, since="before the callback")
        if state.is_live:
            self.refuse_edits(may_postpone=True)
        return state

    def call_with_last(self, results: Sequence[Result]) -> None:
        """Show the callback the final results, unless it, or the user, has stopped the run."""
        if self._callback is None:
            return
        for result in results:
            if result.stop_reason not in ("callback", "interrupted") and not lack_of_winner(result):
                promotion.call_users(self._callback, result)

    def refuse_edits(self, may_postpone: bool = False, only_warns: bool = False) -> None:
        """Raise `ProblemEdited` if what the run has compiled is no longer the user's problem."""
        if self._callback is None:
            return
        if not any(self._python.processes.gather(lambda: self._edits.found(may_postpone))):
            return
        message = (
            "A callback has changed the problem, or something that it reads, but a run scores "
            "all its members on the objective that it began with. For a curriculum, write "
            "update_stats, or call evolve again with init=."
        )
        if not only_warns:
            raise ProblemEdited(message)
        warn(message)

    def _asks_to_stop(self, result: Result) -> bool:
        callback = self._callback
        assert callback is not None

        def answer() -> bool:
            with promotion.users_precision():
                return bool(promotion.call_users(callback, result))

        return any(self._python.processes.gather(answer))

    def _surroundings(self) -> object:
        """Return a quick summary of what live code can read, or None for a compiled problem."""
        return None if self._code is None else edits.reachable(self._python.problem)

    def _on_any(self, condition: bool) -> bool:
        """Whether the condition holds on any of the run's processes."""
        return any(self._python.processes.gather(lambda: condition))
