"""The protocol that delivers each committed row to a sink exactly once.

    stage  ->  check  ->  commit the manifest  ->  ask the sink  ->  publish  ->  note the answer in the manifest

The staged files are a write-ahead log. A sink sees only rows that the manifest has committed, and stores the
checkpoint's number in the same transaction as the rows. After any failure, that number says whether the rows arrived.
The run waits for each delivery, so at most one checkpoint's rows are ever pending.
"""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic, sleep

import pyarrow as pa

from engine._errors import AFRESH, JobError, StateError, warn
from engine._spec.redaction import without_secrets
from engine._write.manifest import Delivery, Manifest
from engine._write.sink import BuiltInSink, CheckpointNumber, Layout, Sink, defines, name_of
from engine._write.tables import Staged, mapped_rows
from engine._write.watching import SinkStatus, sink_watcher

FIRST_PATIENCE, PATIENCE = 30.0, 600.0
"""The seconds for which a sink may be away: before it has ever answered this run, and afterwards."""
FIRST_WAIT, _LONGEST_WAIT, _WARNING_SECONDS, _SIGNAL_SECONDS = 0.05, 5.0, 60.0, 0.1
_LASTING = PermissionError, FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError
_AFRESH = f"{AFRESH}, with an empty table"


class _Channel:
    """Carries out the protocol for one table and its sink."""

    def __init__(self, sink: Sink, on_wait: Callable[[], None], *, follows: bool) -> None:
        self.sink, self._on_wait, self._follows = sink, on_wait, follows
        self.run, self.status = secrets.token_hex(8), SinkStatus()
        self.is_known = False
        """Whether the sink has answered, or the run has committed. Until then, silence may mean a wrong address."""

    def patiently(self, action: Callable[[], None]) -> None:
        """Repeat an action on the sink until the sink answers. A run that follows never gives up on a known sink."""
        status, name, wait = self.status, name_of(self.sink), FIRST_WAIT
        status.busy_since = began = monotonic()
        failed_at, warned_at = None, float("-inf")
        try:
            while True:
                try:
                    action()
                    status.is_away = False
                    return
                except OSError as error:
                    if isinstance(error, _LASTING):
                        raise
                    cause = without_secrets(error).rstrip(".") or type(error).__name__
                status.failures, status.is_away, now = status.failures + 1, True, monotonic()
                failed_at = now if failed_at is None else failed_at
                patience = FIRST_PATIENCE if not self.is_known else float("inf") if self._follows else PATIENCE
                if now - failed_at >= patience:
                    raise StateError(
                        f"The run gave up on {name} after {now - failed_at:.0f} s: {cause}. Check its address and that "
                        "it is running. With a checkpoint nothing is lost, and the same call goes on."
                    )
                if now - warned_at >= _WARNING_SECONDS:
                    warn(f"The run waits for {name}, and will try again: {cause}.", again=True)
                    warned_at = now
                while monotonic() < now + wait:
                    self._on_wait()
                    sleep(min(wait, _SIGNAL_SECONDS))
                wait = min(2 * wait, _LONGEST_WAIT)
        finally:
            status.busy_seconds, status.busy_since = status.busy_seconds + monotonic() - began, None

    def deliver(self, delivery: Delivery, rows: pa.Table | None) -> None:
        """Bring the sink to the state that `delivery` describes. Whatever an earlier attempt did, this is safe."""
        sink, run, pending, acknowledged = self.sink, delivery.run, delivery.pending, delivery.acknowledged
        held = self._held(run)
        if held is not None and pending is not None and held.is_same(pending):
            if isinstance(sink, BuiltInSink):
                sink.note_written()
            return
        if delivery.discarded is not None:
            if held is not None and not (acknowledged <= held < delivery.discarded):
                self._expect(held, delivery.discarded)
            sink.rewind(run, acknowledged)
            held = self._held(run)
        if held is not None:
            self._expect(held, acknowledged)
        if pending is not None:
            assert rows is not None
            sink.publish(run, CheckpointNumber(pending, pending.stamp, acknowledged), rows)

    def _held(self, run: str) -> CheckpointNumber | None:
        """Ask the sink for its latest checkpoint, which is 0 if it has none. Return None if it cannot tell."""
        if not defines(self.sink, "committed"):
            return None
        held, self.is_known = CheckpointNumber.of(self.sink.committed(run)), True
        return held

    def _expect(self, held: CheckpointNumber, expected: CheckpointNumber) -> None:
        if held < expected:
            has = f"only checkpoint {held}" if held else "nothing"
            raise StateError(
                f"Rows are missing from {name_of(self.sink)}: it had acknowledged checkpoint {expected} of this run, "
                f"and now holds {has} of it. It has lost them, or it is another table. Name the table that goes with "
                f"the checkpoint, restore it, or {_AFRESH}."
            )
        if not held.is_same(expected):
            raise StateError(
                f"A later state of this run is in {name_of(self.sink)}: it holds a checkpoint {held} that this "
                "checkpoint folder did not make. Either a second copy of the run writes there, or the folder was "
                f"restored from a backup. Go on from the folder that wrote last, or {_AFRESH}."
            )


class Deliveries:
    """The sinks of one call of `write`, by the names of their tables."""

    def __init__(self, sinks: Mapping[str, Sink], staging: Path, *, follows: bool) -> None:
        self.on_wait: Callable[[], None] = lambda: None
        """The run calls this often while it waits for a sink, so that a signal can end the wait."""
        self._channels = {
            table: _Channel(sink, lambda: self.on_wait(), follows=follows) for table, sink in sinks.items()
        }
        self._staging, self._opened = staging, ExitStack()

    def check_same_tables(self, last: Manifest, committed: Manifest, *, upgrade: bool) -> bool:
        """Raise unless a run can go on from `last` with these sinks. Return whether other tables have sinks now."""
        runs = [{table: each.run for table, each in manifest.deliveries.items()} for manifest in (last, committed)]
        if runs[0] != runs[1]:
            raise JobError("rewind_to (--rewind-to) cannot go back past a change of the tables that have sinks.")
        dropped, added = sorted(runs[0].keys() - self._channels), sorted(self._channels.keys() - runs[0])
        if dropped and (last is not committed or not committed.deliveries[dropped[0]].is_done or not upgrade):
            cure = "Give that sink again in to (--to)."
            if last is committed and committed.deliveries[dropped[0]].is_done:
                cure += " To write later rows to the output folder instead, add upgrade=True (--upgrade)."
            raise StateError(f"This run delivers its table {dropped[0]!r} to a sink, and this call has none. {cure}")
        if added and (not upgrade or last.status == "finished"):
            later = (
                "To deliver only its later rows, add upgrade=True (--upgrade). " if last.status != "finished" else ""
            )
            raise StateError(
                f"This run has written its table {added[0]!r} to the output folder, and not to a sink. "
                f"{later}To deliver all of its rows, {AFRESH}."
            )
        return bool(dropped or added)

    def open(self, layout_of: Callable[[str, bool], Layout], committed: Manifest | None) -> None:
        """Open each sink. `layout_of` takes a table's name, and whether the run is new to its sink."""
        if self._channels and (watcher := sink_watcher.get()) is not None:
            watcher({table: channel.status for table, channel in self._channels.items()})
        for table, channel in self._channels.items():
            known = None if committed is None else committed.deliveries.get(table)
            channel.is_known = known is not None
            self._opened.callback(channel.sink.close)
            is_new = known is None or not (known.acknowledged or known.pending)
            if known is not None and isinstance(channel.sink, BuiltInSink):
                # A first delivery that is still pending may have been refused, and gives no right to alter the table.
                is_new = not (known.acknowledged or known.discarded)
            channel.patiently(partial(channel.sink.open, layout_of(table, is_new)))
            if known is None or known.is_done:
                channel.patiently(partial(channel.deliver, known or Delivery(channel.run), None))

    def close(self) -> None:
        self._opened.close()

    def check(self, table: str, rows: pa.Table) -> None:
        if (channel := self._channels.get(table)) is not None:
            channel.patiently(partial(channel.sink.check, rows))

    def check_rewind(self, last: Manifest) -> None:
        """Raise unless every sink can go back to the commit `last`."""
        for table, delivery in last.deliveries.items():
            channel = self._channels[table]
            channel.patiently(partial(channel.sink.check_rewind, delivery.run, delivery.latest))

    def planned(
        self, staged: Staged, number: int, last: Manifest | None, committed: Manifest | None
    ) -> dict[str, Delivery]:
        """Check the staged rows, and return the deliveries that the commit `number` after `last` must make."""
        if last is not committed:
            assert last is not None
            self.check_rewind(last)  # A table may have been compacted since the call began.
        deliveries = {}
        for table, channel in self._channels.items():
            earlier, latest = (
                (manifest.deliveries if manifest else {}).get(table, Delivery(channel.run))
                for manifest in (last, committed)
            )
            if paths := staged.get(table, []):
                self.check(table, mapped_rows(paths))
            deliveries[table] = Delivery(
                earlier.run,
                acknowledged=earlier.latest,
                discarded=None if latest.latest.is_same(earlier.latest) else latest.latest,
                pending=CheckpointNumber(number, 1 + secrets.randbits(62)) if paths else None,
                files={path.name: path.stat().st_size for path in paths},
            )
        return deliveries

    def deliver(self, manifest: Manifest) -> Iterator[tuple[str, Delivery]]:
        """Make a commit's deliveries, and yield each table with what its sink has then acknowledged."""
        due = {table: each for table, each in manifest.deliveries.items() if not each.is_done}
        rows = {table: mapped_rows(self.paths_of(each)) for table, each in due.items() if each.files}
        for table, own in rows.items():
            self._channels[table].status.pending_rows = len(own)
        for table, delivery in due.items():
            channel, status = self._channels[table], self._channels[table].status
            channel.is_known = True
            channel.patiently(partial(channel.deliver, delivery, rows.pop(table, None)))
            status.delivered_rows, status.pending_rows = status.delivered_rows + status.pending_rows, 0
            yield table, Delivery(delivery.run, delivery.latest)

    def paths_of(self, delivery: Delivery) -> list[Path]:
        return [self._staging / name for name in delivery.files]

    def first_missing(self, manifest: Manifest) -> Path | None:
        """Return a file that this commit has yet to deliver and that is gone or has changed, if there is one."""
        sizes = {
            self._staging / name: size for each in manifest.deliveries.values() for name, size in each.files.items()
        }
        return next((path for path, size in sizes.items() if not path.exists() or path.stat().st_size != size), None)
