"""A job's stages for one bucket."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import numbers_of
from engine._arrow.blocks import SavedBlock
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._run.counts import EMPTY, NOTHING, Counts, Size
from engine._run.portable import batch_of, in_batches
from engine._run.spill.buckets import SectionRows, Tenant, give_back_memory, sections_of
from engine._run.spill.folder import Scratch
from engine._run.spill.shelves import DedupeShelf, WindowShelf
from engine._run.stages.contract import NO_LOSSES, Dumps, KeyedRows
from engine._run.stages.shard import Output, Shard, too_large
from engine._run.steps import CLOCK, POSITION, WATERMARK, Steps, step_to

ROWS = "rows"
NOTES = ("position", "watermark", "clock", "suspect")
"""The columns that a row may have besides those of `columns_of`: see `Episode`."""
_FEW_WINDOWS = 1 << 10


@dataclass
class Episode:
    """Consecutive rows of the log, which were put off together.

    A bucket needs few of their steps. Each row notes the one in force, and `steps` are those that all must see.
    """

    steps: Steps
    """The last is that at its end."""
    suspects: SavedBlock | None
    """The rows that may be late, as `late` would show them. Each notes its number there."""
    is_late: NDArray[np.bool_]
    for_tail: Steps


class Settled(NamedTuple):
    """What one tenant gives. Only its last tells the size."""

    tenant: int
    windows: pa.Table | None = None
    counts: Counts = NOTHING
    size: Size = EMPTY


class ShardTenant(Tenant[Episode, Settled]):
    def __init__(
        self, number: int, plan: Plan, reached: tuple[int, int], scratch: Scratch, room: int, limit: int
    ) -> None:
        self._number, self._plan, self._room, self._limit = number, plan, room, limit
        self._shard = Shard(plan, *reached)
        self._windows, self._remembered = WindowShelf(scratch, room), DedupeShelf(scratch, room)
        self._shelved_windows = self._unshelved_bytes = 0
        self._is_crowded = False

    @property
    def state_bytes(self) -> int:
        return self._shard.size.state_bytes

    def load(self, section: str, state: pa.RecordBatch) -> None:
        if section == "dedupe" and self._is_crowded:
            self._remembered.shelve(state)
        else:
            self._shard.load({section: [state]})

    def take(self, passage: Episode, rows: Mapping[str, pa.RecordBatch]) -> Iterator[Settled]:
        noted, own = rows.get(ROWS), None
        if noted is not None:
            own = noted.drop_columns([name for name in NOTES if name in noted.schema.names])
        self._recall_duplicates(own)
        for start, some, steps in in_batches(self._plan, own, _steps_for(noted, passage.steps)):
            for output in self._outputs(some, steps):
                if (late := output.losses.late) is not None:
                    assert noted is not None
                    passage.is_late[numbers_of(noted["suspect"], np.int64)[start + late.positions]] = True
                if output.windows is not None or not output.last or output.losses is not NO_LOSSES:
                    yield Settled(self._number, output.windows, output.losses.counts)

    def _recall_duplicates(self, rows: pa.RecordBatch | None) -> None:
        plan = self._plan
        if rows is not None and plan.job.dedupe:
            width = 1 + len(plan.keys)
            columns = (*rows.columns[1:width], *(rows.column(width + lane) for lane in plan.dedupe_lanes))
            forgotten = int(plan.timing.expiry(self._shard.reached[0])) - plan.timing.dedupe_span()
            self._shard.load({"dedupe": self._remembered.recall(columns, rows.num_rows, forgotten)})

    def _outputs(self, rows: pa.RecordBatch | None, steps: Steps) -> Iterator[Output]:
        """A step that would pass something on the shelf is taken in several."""
        timing, batch, done = self._plan.timing, None if rows is None else batch_of(self._plan, rows), 0

        def rows_up_to(stop: int) -> KeyedRows | None:
            if batch is None or stop == done:
                return None
            return KeyedRows(batch, None if stop - done == batch.rows else np.arange(done, stop, dtype=np.int32))

        while (needed_at := self._windows.needed_at) != END:
            if (passing := int(np.searchsorted(timing.horizon(steps[:, WATERMARK]), needed_at))) == len(steps):
                break
            position, watermark, clock = steps[passing].tolist()
            yield from self._shard.outputs(rows_up_to(position), steps[:passing])
            steps, done = steps[passing:], position
            short = min(needed_at - 1 + timing.lateness * (self._plan.job.emit == "final"), END - 1)
            if short > self._shard.reached[0]:
                yield from (self._as_of(watermark, each) for each in self._shard.outputs(None, step_to(short, clock)))
            self._rebuild(self._shard.dump(), self._windows.recall())
        yield from self._shard.outputs(rows_up_to(0 if batch is None else batch.rows), steps)

    def _as_of(self, watermark: int, output: Output) -> Output:
        if (windows := output.windows) is not None and self._plan.job.emit != "final":
            shown = self._plan.timing.timestamps(np.full(windows.num_rows, watermark))
            output.windows = windows.set_column(windows.schema.get_field_index("_watermark"), "_watermark", shown)
        return output

    def _rebuild(self, state: Dumps, older: Iterable[pa.RecordBatch] = ()) -> None:
        self._shard = Shard(self._plan, *self._shard.reached)
        give_back_memory()
        self._shard.load({"windows": older})
        self._shard.load(state)

    def make_room(self) -> None:
        if 2 * self.state_bytes < 3 * self._unshelved_bytes:
            return
        state, horizon = self._shard.dump(), int(self._plan.timing.horizon(self._shard.reached[0]))
        for remembered in state.pop("dedupe", ()):
            self._remembered.shelve(remembered)
        if self._plan.job.early is None and not self._plan.is_by_key:
            state["windows"] = [self._windows.shelve(each, horizon) for each in state["windows"]]
        self._rebuild(state)
        self._is_crowded, size = True, self._shard.size
        self._unshelved_bytes = size.state_bytes
        if size.state_bytes > self._limit and size.open_windows > _FEW_WINDOWS:
            cause = "the windows of one key, which early or late firings may change. Fire less, or use a finer key"
            raise too_large(size, self._limit, [], {cause: size.state_bytes}, spills=True)

    def dump(self) -> Iterator[SectionRows]:
        yield from (("dedupe", each) for each in self._remembered.dump())
        for each in self._windows.dump():
            self._shelved_windows += each.num_rows
            yield "windows", each
        yield from sections_of(self._shard.dump())

    def summary(self) -> Settled:
        size = self._shard.size + Size(self._shelved_windows, 0)
        return Settled(self._number, size=size)


def _steps_for(rows: pa.RecordBatch | None, shared: Steps) -> Steps:
    """With positions that count in these rows."""
    shared = shared.copy()
    if rows is None or "watermark" not in rows.schema.names:
        shared[:, POSITION] = 0 if rows is None else rows.num_rows
        return shared
    watermarks = numbers_of(rows["watermark"], np.int64)
    changes = np.append(True, watermarks[1:] != watermarks[:-1])[: len(watermarks)]
    if "position" not in rows.schema.names:
        # Final results show no clock, and the steps that all must see come after the rows.
        shared[:, POSITION], at = rows.num_rows, np.flatnonzero(changes)
        return np.concatenate([np.column_stack([at, watermarks[at], np.full(len(at), shared[0, CLOCK])]), shared])
    clocks = numbers_of(rows["clock"], np.int64)
    changes[1:] |= clocks[1:] != clocks[:-1]
    shared[:, POSITION] = np.searchsorted(numbers_of(rows["position"], np.int64), shared[:, POSITION])
    at = np.flatnonzero(changes)
    steps = np.concatenate([shared, np.column_stack([at, watermarks[at], clocks[at]])])
    return steps[np.argsort(steps[:, POSITION], kind="stable")]
