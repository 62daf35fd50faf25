"""The one loop that decides when to commit, wherever the rows are worked on."""

import logging
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from time import monotonic
from typing import Any, Protocol

from engine._exec.executor import Executor
from engine._graph.query import Account
from engine._run.program import Phase
from engine._run.unattended import warn_of_late_rows
from engine._write.call import Call
from engine._write.signals import HeldSignals
from engine._write.tables import Staged

DEFAULT_ROWS, DEFAULT_ROWS_PER_WINDOW = 25_000_000, 100
_RESULTS_SECONDS, _ROWS_SECONDS, _COSTS_BETWEEN = 0.25, 10.0, 3
"""While following: how long results wait to be published, and rows to be saved, unless checkpoints are slow."""
_QUIET_SECONDS = 1.0
_COSTS_BY_DEFAULT = 50
"""Otherwise a run goes on for this many times as long as its last checkpoint took."""
_BURST_COMMITS = 20
"""A run that follows may get this many commits ahead of the pace that the sink of its results asks for."""
LOGGER = logging.getLogger("floodmark")


class Writer(Protocol):
    """Works through what a `Call` has left to read, and stages the output."""

    executor: Executor[Any, Any]

    def run(self, is_due: Callable[[int], bool]) -> Generator[Phase, None, None]:
        """Take the rows, and tell the cursors. Wherever a pause is possible, ask `is_due` with the rows so far."""

    def take_staged(self) -> Staged: ...

    def close(self) -> None: ...


class _Spacing:
    """Decides when the next checkpoint is due."""

    def __init__(self, call: Call[Any], writer: Writer) -> None:
        self._call, self._writer = call, writer
        self._rows_seen, self._quiet_since = -1, 0.0
        sink = call.request.sinks.get(call.query.output_name)
        self._pace, self._paced_until = 0.0 if sink is None else sink.commit_seconds, float("-inf")
        self._last = writer.executor.stats
        self.restart(0)

    def restart(self, seconds_spent: float) -> None:
        if self._writer.executor.stats.emitted > self._last.emitted:
            self._paced_until = max(self._paced_until, monotonic()) + self._pace
        self._last, self._since, self._cost = self._writer.executor.stats, monotonic(), seconds_spent

    def _has_caught_up(self, rows: int) -> bool:
        """Whether a run that follows has read more rows than its rewind discards, or all that the source has."""
        if rows != self._rows_seen:
            self._rows_seen, self._quiet_since = rows, monotonic()
        discarded = self._call.folder.committed
        assert discarded is not None
        return rows > sum(map(discarded.rows_of, discarded.places)) or monotonic() - self._quiet_since >= _QUIET_SECONDS

    def _has_read(self, rows: int) -> bool:
        cursors = (each.cursor for each in self._call.inputs)
        return rows > self._last.rows or any(cursor is not None and cursor.has_moved for cursor in cursors)

    def is_due(self, rows: int) -> bool:
        request, stats, seconds = self._call.request, self._writer.executor.stats, monotonic() - self._since
        if self._call.folder.is_rewinding:
            return self._has_caught_up(rows)
        has_results = stats.emitted > self._last.emitted
        if request.checkpoint_seconds is not None:
            return seconds >= request.checkpoint_seconds and (has_results or self._has_read(rows))
        is_wanted = (has_results and seconds >= _RESULTS_SECONDS) or (seconds >= _ROWS_SECONDS and self._has_read(rows))
        if has_results and self._paced_until - monotonic() > (_BURST_COMMITS - 1) * self._pace:
            is_wanted = False
        if self._call.follows and is_wanted and seconds >= _COSTS_BETWEEN * self._cost:
            return True
        # A checkpoint's cost follows the size of the state, and so does the default spacing.
        every = request.checkpoint_every or max(DEFAULT_ROWS, DEFAULT_ROWS_PER_WINDOW * stats.open_windows)
        is_affordable = request.checkpoint_every is not None or seconds >= _COSTS_BY_DEFAULT * self._cost
        return rows - self._last.rows >= every and is_affordable


def carry_out(call: Call[Account], writer: Writer) -> Account:
    # A rewind discards state and output, so it waits until its call has succeeded, unless that call has no end.
    # Checkpoints on the way would save nothing: the same call goes back to the same place.
    checkpointing = call.request.checkpoint is not None and (call.follows or not call.folder.is_rewinding)
    spacing = _Spacing(call, writer)

    def is_due(rows: int) -> bool:
        return checkpointing and (signals.pending is not None or spacing.is_due(rows))

    with HeldSignals(active=checkpointing) as signals, closing(writer), closing(writer.run(is_due)) as phases:
        call.folder.deliveries.on_wait = partial(signals.deliver, "The same call goes on from the last checkpoint.")
        has_decided = any(each.cursor is not None and each.cursor.has_decided for each in call.inputs)
        # An upgrade or a rewind must not take effect before the call has read a row.
        if has_decided and not (call.folder.is_rewinding or call.folder.has_changed):
            commit(call, writer, end=False)
        for phase in phases:
            if phase is Phase.PAUSED:
                began = monotonic()
                commit(call, writer, end=False)
                spacing.restart(monotonic() - began)
                signals.deliver()
            elif phase is Phase.MIDWAY:
                signals.stop_holding_ctrl_c()
        commit(call, writer, end=True)
        signals.deliver()
    call.query.warn_of_each_log(stats := call.stats_with_this_call(writer.executor.stats), warn_of_late_rows)
    return stats


def commit(call: Call[Account], writer: Writer, *, end: bool) -> None:
    with call.folder.writing():
        staged, state = writer.take_staged(), writer.executor.dump(with_tables=call.request.checkpoint is not None)
    call.commit(staged, writer.executor.stats, state, end=end)
    if call.request.checkpoint is not None and (last := call.folder.last) is not None:
        facts = {
            "number": last.number,
            "status": last.status,
            "rows": writer.executor.stats.rows,
            "emitted": writer.executor.stats.emitted,
        }
        LOGGER.info("Checkpoint %d is committed.", last.number, extra={"checkpoint": facts})
