"""The state of one stream, and the three stages that every batch goes through once it is prepared.

    scan  ->  apply, once for each shard  ->  collect

Each stage must see the batches in order, but the stages and the shards may run on different threads at once.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, text_array
from engine._arrow.rows import join_tables
from engine._errors import InputError, StateError
from engine._plan.inputs import take_carried
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._run.generators import inform
from engine._run.numbering import Numbering
from engine._run.prepare import Prepared, Preparer, Shuffled
from engine._run.resources import Resources
from engine._run.results import Result, Stats, stats_of
from engine._run.shard import Outcome, Shard, keys_of
from engine._run.time import Timekeeper
from engine._sources.contract import Chunk

SPLIT_AT_GROUPS = 1 << 15
"""Routing rows to shards pays once the state has outgrown the cache, or when there are threads to spare."""
_SPLIT_AT_ROWS, _SPARE_THREADS = 1 << 20, 4
_LEAST_ROWS_FOR_THREADS = 1 << 13
_NO_STEPS = np.empty((0, 3), np.int64)


class Stopped(Exception):
    """Unwinds a worker thread whose run has ended."""


@dataclass(slots=True)
class Work:
    """A scanned batch, or a move of time with no rows."""

    prepared: Prepared | None
    steps: Int64s
    first_row: int
    numbers: dict[str, Any]
    """The part of the stats that the scan knows."""


class Runtime:
    def __init__(self, plan: Plan, resources: Resources) -> None:
        self.plan, self.resources = plan, resources
        self.timekeeper = Timekeeper(plan)
        self.counts = dict.fromkeys(("rows", "rejected", "filtered", "ignored_marks"), 0)
        self.emitted = 0
        self.reading_seconds = self.computing_seconds = 0.0
        """Wall time, summed over threads. It is for metrics alone: no result may depend on it."""
        self.stopping = False
        self.file_start: tuple[str | None, int] = (None, 0)
        self._preparer, self._numbering = Preparer(plan), Numbering(plan.job)
        self.shards = [self.new_shard()]
        self.stats = Stats()
        self.refresh()

    def new_shard(self) -> Shard:
        scanner = self.timekeeper.scanner
        return Shard(self.plan, scanner.watermark, scanner.clock, self._interrupt)

    def _interrupt(self, operator: object) -> None:
        if self.stopping:
            raise Stopped

    def close(self) -> None:
        """Let go of the state now: the shards and the runtime refer to each other."""
        self.shards = []

    def refresh(self) -> None:
        """Bring `stats` up to date after the state has been set from outside."""
        self.process(self._work(None, _NO_STEPS))

    def prepare(self, chunk: Chunk) -> list[Prepared]:
        parts = self._preparer.prepare(chunk)
        for prepared in parts:
            inform(self.plan, prepared)
            self._numbering.number(prepared.batch)
            self._route(prepared)
        return parts

    def _route(self, prepared: Prepared) -> None:
        shards = len(self.shards)
        if shards > 1 and (prepared.routes is None or len(prepared.routes) != shards):
            prepared.routes = _core.route(prepared.batch, shards)

    def check(self, prepared: Prepared, rows_ahead: int = 0) -> None:
        """Raise for an invalid row. `rows_ahead` come before this batch, and have not been scanned."""
        if prepared.fault is None:
            return
        (position, cause), chunk = prepared.fault, prepared.chunk
        row, file, within = self.counts["rows"] + rows_ahead + position, chunk.file, ""
        if isinstance(chunk, Shuffled):
            row = row if chunk.numbers is None else int(chunk.numbers[position])
            file = None if chunk.files is None else chunk.files[position].as_py()
        elif file is not None:
            in_file = row - self.file_start[1] if file == self.file_start[0] else position
            within = "" if in_file == row else f", which is row {in_file}"
        place = f"row {row}" if file is None else f"row {row}{within} of {file}"
        raise InputError(
            f"In {place} (counting from 0), {cause.rstrip('.')}. "
            "To set such rows aside and go on, use on_invalid='reject' (--on-invalid reject)."
        )

    def scan(self, prepared: Prepared) -> Work:
        chunk, verdict, counts, scanner = prepared.chunk, prepared.verdict, self.counts, self.timekeeper.scanner
        first_row = counts["rows"]
        if verdict is not None:
            self.check(prepared)
            counts["rejected"] += len(verdict.rejected)
            counts["filtered"] += verdict.filtered
            counts["ignored_marks"] += verdict.ignored_marks
        if chunk.file != self.file_start[0]:
            self.file_start = chunk.file, first_row
        counts["rows"] += chunk.batch.num_rows
        self._route(prepared)
        began = perf_counter()
        with self.timekeeper.lock:
            steps = _core.scan(scanner, prepared.batch)
        spent = perf_counter() - began
        self.computing_seconds += spent
        if isinstance(chunk, Shuffled) and chunk.finished is not None:
            after = scanner.retire(chunk.finished) + np.array([prepared.batch.rows, 0, 0])
            steps = np.concatenate([steps, after])
        return self._work(prepared, steps, first_row)

    def _work(self, prepared: Prepared | None, steps: Int64s, first_row: int = 0) -> Work:
        scanner, timing = self.timekeeper.scanner, self.plan.timing
        lag, rate, spread = scanner.vitals()
        numbers = {
            **self.counts,
            "out_of_order": scanner.out_of_order,
            "arrival_backwards": scanner.arrival_backwards,
            "state_bytes": scanner.state_bytes,
            "watermark": timing.datetime(scanner.watermark),
            "clock": timing.datetime(scanner.clock),
            "held_by": self.timekeeper.held_by(),
            "watermark_lag": lag,
            "watermark_rate": rate,
            "partition_spread": spread,
        }
        return Work(prepared, steps, first_row, numbers)

    def move_watermark(self, watermark: int = END) -> Work:
        return self._work(None, self.timekeeper.scanner.advance_watermark(watermark))

    def move_clock(self, clock: int) -> Work:
        return self._work(None, self.timekeeper.scanner.advance_clock(min(clock, END - 1)))

    def apply(self, work: Work, shard: int) -> Outcome:
        prepared, began = work.prepared, perf_counter()
        batch, routes = (None, None) if prepared is None else (prepared.batch, prepared.routes)
        outcome = self.shards[shard].apply(batch, work.steps, routes[shard] if routes else None)
        spent = perf_counter() - began
        self.computing_seconds += spent
        return outcome

    def collect(self, work: Work, outcomes: Sequence[Outcome]) -> Result:
        plan, numbers, prepared = self.plan, work.numbers, work.prepared
        windows, late_rows, *counts = zip(*outcomes, strict=True)
        late, unassigned, partly_late, open_windows, state_bytes = map(sum, counts)
        tables = [table for table in windows if table is not None]
        fired = join_tables(tables) if tables else plan.no_windows
        self.emitted += fired.num_rows
        numbers["accepted"] = numbers["rows"] - numbers["rejected"] - numbers["filtered"] - late - unassigned
        numbers.update(
            late=late, unassigned=unassigned, partly_late=partly_late, open_windows=open_windows, emitted=self.emitted
        )
        numbers["late_share"] = late / (numbers["rows"] - numbers["filtered"]) if late else 0.0
        numbers["state_bytes"] += state_bytes
        self.stats = stats_of(numbers)
        limit = self.resources.memory_limit
        if limit is not None and numbers["state_bytes"] > limit:
            raise self.too_large(limit, numbers["state_bytes"] - state_bytes)
        late_table, rejected = plan.no_late, plan.no_rejected
        if prepared is not None:
            pairs = [np.frombuffer(each, np.int64).reshape(-1, 2) for each in late_rows if each is not None]
            if pairs:
                late_table = self._late(work, prepared, pairs)
            rejected = self.rejected(work, prepared)
        return Result(fired, late_table, rejected, self.stats)

    def rejected(self, work: Work, prepared: Prepared) -> pa.Table:
        if prepared.verdict is None or not len(prepared.verdict.rejected):
            return self.plan.no_rejected
        columns = self.origins(work, prepared, prepared.verdict.rejected)
        return pa.Table.from_arrays([*columns, prepared.verdict.reasons], schema=self.plan.rejected_schema)

    def _late(self, work: Work, prepared: Prepared, parts: list[Int64s]) -> pa.Table:
        pairs = parts[0]
        if len(parts) > 1:
            pairs = np.concatenate(parts)
            pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
        positions, watermarks = pairs.T.copy()
        if prepared.verdict is not None and prepared.verdict.passed is not None:
            positions = prepared.verdict.passed[positions]
        columns = self.origins(work, prepared, positions)
        columns.append(int64_array(watermarks, self.plan.timing.type))
        return pa.Table.from_arrays(columns, schema=self.plan.late_schema)

    def origins(self, work: Work, prepared: Prepared, positions: Int64s) -> list[pa.Array]:
        """The rows as they came, with `_row` and `_file`."""
        chunk, picks = prepared.chunk, int64_array(positions)
        numbers, files = (chunk.numbers, chunk.files) if isinstance(chunk, Shuffled) else (None, None)
        columns = take_carried(prepared.carried, picks, self.plan.carried)
        columns.append(int64_array(positions + work.first_row if numbers is None else numbers[positions]))
        if files is not None:
            columns.append(files.take(picks).cast(pa.string()))
        elif self.plan.from_files:
            columns.append(text_array(str(chunk.file)).take(int64_array(np.zeros_like(positions))))
        return columns

    def process(self, work: Work, executor: Executor | None = None) -> Result:
        """Apply and collect on this thread, with the executor's help where that pays."""
        shards = range(len(self.shards))
        if len(shards) == 1:
            return self.collect(work, [self.apply(work, 0)])
        rows = self.stats.open_windows if work.prepared is None else work.prepared.batch.rows
        if executor is None or rows < _LEAST_ROWS_FOR_THREADS:
            return self.collect(work, [self.apply(work, shard) for shard in shards])
        others = [executor.submit(self.apply, work, shard) for shard in shards[1:]]
        return self.collect(work, [self.apply(work, 0), *(each.result() for each in others)])

    @property
    def wants_split(self) -> bool:
        threads = self.resources.threads
        if threads == 1 or len(self.shards) > 1 or not self.plan.keys:
            return False
        stats = self.stats
        return stats.open_windows >= SPLIT_AT_GROUPS or (threads >= _SPARE_THREADS and stats.rows >= _SPLIT_AT_ROWS)

    def split(self) -> None:
        """Share the state among a shard for each thread. Every scanned batch must have been collected."""
        old = self.shards[0]
        shards = [self.new_shard() for _ in range(min(self.resources.threads, _core.KEY_GROUPS))]
        for count in ("late", "unassigned", "partly_late"):
            setattr(shards[0].operator, count, getattr(old.operator, count))
        self.shards = shards
        self.load([old.dump()])

    def split_for(self, groups: int) -> None:
        """Split before a state of this size is loaded, which saves moving it."""
        if groups >= SPLIT_AT_GROUPS and self.resources.threads > 1 and self.plan.keys:
            self.split()

    def load(self, states: Iterable[pa.RecordBatch]) -> None:
        """Merge dumps into the shards that own their keys."""
        for state in states:
            if len(self.shards) == 1:
                self.shards[0].load(state)
                continue
            for shard, rows in zip(self.shards, _core.route(keys_of(state, self.plan), len(self.shards)), strict=True):
                shard.load(state.take(rows))

    def too_large(self, limit: int, partition_bytes: int) -> StateError:
        stats, job = self.stats, self.plan.job
        by_store = [shard.bytes_by_store() for shard in self.shards]
        causes = {
            f"{stats.open_windows:,} open windows. A watermark that moves closes them: try bounded(...) or "
            "hindsight(), a shorter allowed_lateness, or idle_after for silent partitions": stats.state_bytes
            - partition_bytes
        }
        causes[f"{self.timekeeper.scanner.partitions.count:,} partitions. Partition by a coarser column"] = (
            partition_bytes
        )
        for name, measure in self.plan.measures.items():
            lane, store = measure.lane, measure.store
            if lane is not None and store is not None and self.plan.lanes[lane].stores[store].items is not None:
                # It is named when it is more than half of the whole.
                causes[
                    f"the values that {name!r}, {job.aggregates[name]}, keeps for {stats.open_windows:,} open windows. "
                    "Use shorter windows, a watermark that moves, or an approximate aggregate"
                ] = 2 * sum(sizes[lane, store] for sizes in by_store)
        return StateError(
            f"The state has grown to {stats.state_bytes:,} bytes, past the memory_limit of {limit:,}. "
            f"Most of it is {max(causes, key=causes.__getitem__)}; or raise the limit."
        )
