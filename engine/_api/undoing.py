"""A session that can take a call back, for a flow in which a user's function may fail after state has changed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from engine._api.session import Session
from engine._errors import InputError
from engine._exec.backends import LocalBackend
from engine._exec.executor import Arrival
from engine._graph.query import Account, Outcome, RunState

_LEAST_BYTES_OF_A_CALL = 1 << 18
"""A call counts for at least this much, which bounds the calls that must be repeated."""


class UndoingSession(Session[Outcome, Account]):
    """Keeps a copy of an earlier state, and the calls since. To undo a call, it loads that and repeats the others.

    It takes a new copy once those calls outweigh the state, so a row costs a constant amount more.
    """

    _copy: RunState | None = None
    _calls: list[Sequence[Arrival]]
    _bytes_since = 0
    _must_go_back = False

    def _results_of(self, arrivals: Sequence[Arrival]) -> Outcome:
        executor, copy = self.executor, self._copy
        if copy is None or copy.graph is not executor.graph or self._bytes_since >= self._state_bytes():
            state = executor.dump()
            tables = {name: list(batches) for name, batches in state.tables.items()}
            self._copy = replace(state, logs=[log.copy() for log in state.logs], tables=tables)
            self._calls, self._bytes_since = [], 0
        stats = executor.stats
        try:
            result = super()._results_of(arrivals)
        except InputError:
            self._must_go_back = True
            # For now the function may fail on earlier rows too, as while a server is away. The next call tries again.
            with suppress(InputError):
                self._go_back(stats)
            raise
        self._calls.append(arrivals)
        self._bytes_since += max(sum(each.nbytes for each in arrivals), _LEAST_BYTES_OF_A_CALL)
        return result

    def _state_bytes(self) -> int:
        pipeline = self.executor.pipeline
        backlogs = (each.backlog for each in pipeline.backends if isinstance(each, LocalBackend))
        return pipeline.size.state_bytes + sum(each.buckets.saved_bytes for each in backlogs if each is not None)

    def _go_back(self, stats: Account) -> None:
        """Bring back the state that had these stats."""
        assert self._copy is not None
        try:
            self.executor.take_over(replace(self._copy, logs=[log.copy() for log in self._copy.logs]))
            self.executor.emitted = self._copy.emitted
            for arrivals in self._calls:
                super()._results_of([Arrival(each.log, each.item) for each in arrivals])
            self._must_go_back = False
        finally:
            self.executor.stats = stats

    def _is_undone(self, error: BaseException) -> bool:
        return isinstance(error, InputError)

    def _check_usable(self) -> None:
        super()._check_usable()
        if self._must_go_back:
            self._go_back(self.executor.stats)
