"""Tracks the watermark, the clock and the partitions of one log, and reports their changes as steps."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, nulls_of, numbers_of
from engine._arrow.types import Array
from engine._errors import JobError
from engine._kernels.base.columns import Column
from engine._kernels.watermarks.generators import Delayed, Generator, Given, TrailingClock
from engine._kernels.watermarks.partitions import Partitions
from engine._kernels.watermarks.scanner import Scanner
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._plan.values import Values
from engine._run.counts import past_limit
from engine._run.generators import create_generator, given_to
from engine._run.prepare import Prepared
from engine._run.steps import Steps
from engine._sources.contract import BATCH_ROWS, PARTITION, SourceEvents
from engine._spec.options import Options
from engine._spec.watermarks import Hindsight, Strategy

_WORDS = ("proposal", "rows", "last_clock", "retired")
_STATELESS = (Generator, Delayed, Given, TrailingClock)
_MOST_COPIED_PARTITIONS = 1 << 10


def follows_topic(job: Options) -> bool:
    """Whether the job's partitions are those of a Kafka topic."""
    return job.partition == PARTITION and PARTITION not in job.columns


class SavedTime(NamedTuple):
    numbers: dict[str, int]
    partitions: pa.RecordBatch


class PartitionStates(NamedTuple):
    """The state of all partitions, as arrays that are indexed by partition number."""

    marks: Int64s
    """The partitions' watermarks."""
    rows: Int64s
    last_clocks: Int64s
    idle: NDArray[np.bool_]


class Time:
    """Generates a log's watermark. `strategy` replaces the job's own, and `wrap` lets a caller observe it."""

    def __init__(
        self, plan: Plan, strategy: Strategy | None = None, wrap: Callable[[Generator], Generator] = lambda same: same
    ) -> None:
        job = plan.job
        self._plan, self._strategy, self._wrap = plan, strategy or job.watermark, wrap
        self.lock = threading.RLock()
        """Held by a scan, which may move the partitions in memory. Another thread holds it to read a whole state."""
        self._scanner = self._new_scanner()
        self._waited = 0
        """The nanoseconds of waiting that do not yet make a tick."""
        self.watermark_before_end = UNSET
        """Once the log has ended, the watermark that it had until then. A dump has that one."""
        self._last_named: tuple[int, Any] = (-1, None)
        if isinstance(job.known_partitions, tuple) and plan.partition is not None:
            self.declare(self._typed_partitions(job.known_partitions, plan.partition.type))

    @property
    def _name_types(self) -> list[Values]:
        return [] if self._plan.partition is None else [self._plan.partition]

    @property
    def _max_hold(self) -> int:
        """The job's `max_hold` in ticks. It is 0 under `hindsight()`, whose proposals hold for all partitions."""
        return 0 if isinstance(self._strategy, Hindsight) else self._plan.timing.span(self._plan.job.max_hold, END)

    def _new_generator(self) -> Generator:
        return self._wrap(create_generator(self._strategy, self._plan))

    def _new_scanner(self) -> Scanner:
        plan, job, span = self._plan, self._plan.job, self._plan.timing.span
        return Scanner(
            self._new_generator(),
            Partitions([each.size for each in self._name_types] or None, span(job.idle_after, END)),
            span(job.watermark_interval),
            self._max_hold,
            job.confirm_rows,
            plan.shows_steps,
            10**9 // plan.timing.tick,
        )

    def _typed_partitions(self, values: tuple[Any, ...], type: pa.DataType) -> Array:
        """Cast `known_partitions` to the column's type, since flags and TOML give only text and numbers."""
        try:
            if pa.types.is_integer(type) and all(value.__class__ is int for value in values):
                return int64_array(np.array(values, np.int64)).cast(type)
            return pa.concat_arrays([pa.array(values).cast(type)])  # type: ignore[no-any-return]
        except (pa.ArrowException, OverflowError):
            pass
        arrays = []
        for value in values:
            try:
                arrays.append(pa.array([value], None if isinstance(value, str | float) else type).cast(type))
            except (pa.ArrowException, OverflowError):
                raise JobError(
                    f"known_partitions lists {value!r}, which the column {self._plan.job.partition!r} of type {type} "
                    "cannot hold. List values of that column."
                ) from None
        return pa.concat_arrays(arrays)

    def declare(self, names: Array | None) -> None:
        """Let these partitions hold the watermark back before their first row."""
        values = self._plan.partition
        if names is not None and values is not None and len(names):
            for start in range(0, len(names), BATCH_ROWS):
                some = names[start : start + BATCH_ROWS]
                self._scanner.partitions.declare(
                    (Column(some if values.reads_in_place(some.type) else values.adapt(some)),)
                )
                self._make_room()

    def keep_within(self, limit: int) -> None:
        """Limit the partitions' state to this many bytes. A new partition is refused before it takes the memory."""
        with self.lock:
            self._scanner.most_bytes = limit
            self._make_room()

    def _make_room(self) -> None:
        try:
            if self._scanner.most_bytes != END:
                self._scanner.make_room()
        except OverflowError as error:
            raise self._past_limit(error) from None

    def _past_limit(self, error: OverflowError) -> Exception:
        if self._scanner.most_bytes == END or type(needed := error.args[0]) is not int:
            return error
        return past_limit(needed, self._scanner.most_bytes, self.cause_of_size, spills=True)

    @property
    def cause_of_size(self) -> str:
        fewer = ", or lower confirm_rows" if self._plan.job.confirm_rows > 1 else ""
        return f"{self.partition_count:,} partitions. Partition by a coarser column{fewer}"

    def leave_out_unseen_steps(self) -> None:
        """Omit the steps that cannot change the job's results. Only the job's stages may then read the steps."""
        if (lines := self._plan.timing.grain()) is not None:
            self._scanner.set_grain(*lines)

    def leave_out_clock_steps(self) -> None:
        """Omit the steps that move only the clock."""
        self._scanner.records_clock = False

    def leave_out_steps_between_lines(self) -> None:
        """Omit more steps, losing late rows' watermarks, disorder and state. Multiples of `EXACT_ROWS` stay exact."""
        if not self._scanner.generator.whole_batches:
            self.leave_out_unseen_steps()
            self._scanner.only_lines = True

    def given(self, prepared: Prepared) -> Array | None:
        """Return the strategy's input for each row, besides its times. Any thread may call this ahead of the scan."""
        return given_to(self._strategy, self._plan, prepared)

    def scan_ahead(self, prepared: Prepared, head: int) -> _core.ScanAhead | None:
        """Scan a batch before its turn, on any thread, if the watermark's state is small and made of maxima alone.

        `scan` then takes only the first `head` rows, provided that the guess turns out to be right.
        """
        scanner = self._scanner
        if type(scanner.generator) not in _STATELESS or scanner.by_key or self._plan.job.confirm_rows > 1:
            return None
        with self.lock:
            if self.partition_count > _MOST_COPIED_PARTITIONS:
                return None
            ahead = _core.ScanAhead(scanner, max(head, scanner.clock == UNSET))  # The first row sets the clock.
        return ahead if ahead.scan(prepared.batch, prepared.given) else None

    def scan(self, prepared: Prepared, given: Array | None) -> Steps:
        with self.lock:
            before = None if prepared.chunk.news is None else self._apply_source_events(prepared.chunk.news)
            try:
                if prepared.ahead is None:
                    steps = self._scan_rows(prepared.batch, given)
                else:
                    steps = prepared.ahead.confirm(self._scanner, prepared.batch, given)
            except OverflowError as error:
                raise self._past_limit(error) from None
            steps = steps if before is None else np.concatenate([*before, steps])
            if prepared.chunk.finished is None:
                return steps
            after = self._scanner.retire(prepared.chunk.finished)
        return np.concatenate([steps, after + np.array([prepared.batch.rows, 0, 0])])

    def scan_plain(self, batch: _core.Batch) -> tuple[Steps, tuple[int, int], dict[str, Any]]:
        """Do `scan`, `take_disorder` and `status` for rows that come with nothing else, under no memory limit."""
        with self.lock:
            return self._scan_rows(batch, None), self._scanner.take_disorder(), self.status()

    def _scan_rows(self, batch: _core.Batch, given: Array | None) -> Steps:
        return _core.scan(self._scanner, batch, given)

    def _apply_source_events(self, news: SourceEvents) -> list[Steps]:
        job, steps = self._plan.job, list[Steps]()
        if follows_topic(job) and job.known_partitions is None:
            self.declare(pa.array(news.begun, pa.int32()))
        steps += map(self._scanner.retire, self.numbers_ended(news))
        if news.waited and self.clock != UNSET:
            ticks, self._waited = divmod(self._waited + news.waited, self._plan.timing.tick)
            steps.append(self.advance_clock(self.clock + ticks))
        return steps

    def numbers_ended(self, news: SourceEvents | None) -> list[int]:
        if news is None or not news.ended or not follows_topic(self._plan.job):
            return []
        return [number for number, name in enumerate(self.names().to_pylist()) if name in news.ended]

    def take_disorder(self) -> tuple[int, int]:
        """Return the counts `out_of_order` and `arrival_backwards` since the last call."""
        return self._scanner.take_disorder()

    def advance_watermark(self, watermark: int) -> Steps:
        if watermark == END and self.watermark != END:
            self.watermark_before_end = self.watermark
        return self._scanner.advance_watermark(watermark)

    def advance_clock(self, clock: int) -> Steps:
        return self._scanner.advance_clock(min(clock, END - 1))

    @property
    def watermark(self) -> int:
        return self._scanner.watermark

    @property
    def clock(self) -> int:
        return self._scanner.clock

    @property
    def first_clock(self) -> int:
        return self._scanner.first_clock

    @property
    def holder(self) -> int:
        """The number of the partition that holds the watermark back, or -1."""
        return self._scanner.holder

    @property
    def partition_count(self) -> int:
        return self._scanner.partitions.count

    def status(self) -> dict[str, Any]:
        """Return the fields of `Stats` that concern time and partitions."""
        scanner, timing = self._scanner, self._plan.timing
        lag, rate, spread = scanner.vitals()
        return {
            "state_bytes": scanner.state_bytes,
            "watermark": timing.datetime(scanner.watermark),
            "clock": timing.datetime(scanner.clock),
            "held_by": None if self._plan.partition is None else self.held_by(),
            "watermark_lag": lag,
            "watermark_rate": rate,
            "partition_spread": spread,
        }

    def names(self, start: int = 0, stop: int | None = None) -> Array:
        stop = self.partition_count if stop is None else stop
        with self.lock:
            return self._names_as(self._name_types, start, stop) if self._name_types else nulls_of(stop - start)

    def _names_as(self, types: list[Values], start: int, stop: int) -> Array:
        cells = self._scanner.partitions.take_names(start, stop)
        columns = [values.whole_from_cells(each) for values, each in zip(types, cells, strict=True)]
        return columns[0] if len(columns) == 1 else pa.StructArray.from_arrays(columns, list(self._plan.job.key))

    def _name_columns(self, names: Any) -> list[Array]:
        return [names] if len(self._name_types) == 1 else list(names.flatten())

    def name(self, number: int) -> Any:
        name = self.names(number, number + 1)[0]
        try:
            return name.as_py()
        except (OverflowError, ValueError):  # A time that `datetime` cannot hold.
            return name

    def held_by(self) -> Any:
        if self._plan.partition is None or self.watermark == END or (number := self.holder) < 0:
            return None
        if self._last_named[0] != number:
            self._last_named = number, self.name(number)
        return self._last_named[1]

    def partitions(self) -> PartitionStates:
        scanner, idle_after = self._scanner, self._plan.job.idle_after
        proposals, rows, last_clocks, retired = scanner.partitions.save().T.copy()
        idle = retired != 0
        if idle_after is not None and self.clock != UNSET:
            silence = (self.clock - np.maximum(last_clocks, self.first_clock)).view(np.uint64)
            idle |= silence > self._plan.timing.span(idle_after)
        return PartitionStates(np.minimum(proposals, scanner.ceiling), rows, last_clocks, idle)

    def table(self) -> pa.Table:
        timestamps, (marks, rows, last_clocks, idle) = self._plan.timing.timestamps, self.partitions()
        columns = [self.names(), timestamps(marks), rows, timestamps(last_clocks), idle]
        return pa.table(dict(zip(("partition", "watermark", "rows", "last_arrival", "idle"), columns, strict=True)))

    def dump(self) -> SavedTime:
        scanner = self._scanner
        numbers, recent = scanner.save()
        if self.watermark == END:
            numbers["watermark"] = self.watermark_before_end
        columns: dict[str, Any] = {}
        if self._name_types:
            columns["name"] = self._names_as([each.as_saved() for each in self._name_types], 0, self.partition_count)
        columns.update(zip(_WORDS, map(int64_array, scanner.partitions.save().T), strict=True))
        if recent is not None:
            columns["recent"] = pa.FixedSizeListArray.from_arrays(int64_array(recent.ravel()), recent.shape[1])
        if (strategy := scanner.generator.save(self.partition_count)) is not None:
            columns["strategy"] = strategy
        return SavedTime(numbers, pa.record_batch(columns))

    def declare_saved(self, partitions: pa.RecordBatch) -> None:
        if "name" in partitions.schema.names and partitions.num_rows:
            self._scanner.partitions.declare(tuple(map(Column, self._name_columns(partitions["name"]))))

    def load(self, saved: SavedTime) -> Self:
        """Load saved state into a new `Time`. Raise ValueError for state that no run can have left."""
        scanner, table, names = self._scanner, saved.partitions, saved.partitions.schema.names
        self.declare_saved(table)
        scanner.partitions.load(np.stack([numbers_of(table[name], np.int64) for name in _WORDS], axis=1))
        recent = None
        if "recent" in names:
            recent = numbers_of(table["recent"].flatten(), np.int64).reshape(-1, self._plan.job.confirm_rows + 2)  # type: ignore[attr-defined]
        scanner.load(saved.numbers, recent)
        scanner.generator.load(table["strategy"] if "strategy" in names else None)
        return self
