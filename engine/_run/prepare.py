"""All that happens to a row before it meets any state: columns, `where`, times and their checks.

It changes nothing, so any thread can do it for any batch, and a batch that fails here leaves a stream as it was.
The exception is `ambiguous="infer"`, for which one `Preparer` must see every batch in order.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from engine import _core
from engine._arrow.arrays import Int64s, int64_array, is_true, nulls_of
from engine._arrow.bad_cells import BadCells
from engine._arrow.rows import empty_batch, row_bytes, take
from engine._arrow.types import INT64, Array
from engine._arrow.weights import varying_bytes
from engine._errors import InputError
from engine._kernels.base.gather import gather
from engine._plan.calendar import Edges
from engine._plan.inputs import Carrier, raw_getter, typed_getter, value_getter
from engine._plan.plan import Plan
from engine._plan.text_plan import value_name
from engine._plan.timing import END, gap_column, time_columns
from engine._run.checks import Times, Validation, all_pass, kept_by, only_filtered, time_limits, validate
from engine._run.plain import PlainReader
from engine._run.repeats import ClockChangeState, empty_clock_changes, infer_passes
from engine._sources.contract import TOMBSTONE, Chunk, rows_that_fit
from engine._times.meanings import read_values

SAMPLE_ROWS = 128


@dataclass(slots=True)
class Prepared:
    """A chunk, with the rows that passed as the kernels take them."""

    chunk: Chunk
    carried: Any
    times: Times
    """The times of the rows that passed. The next four fields also cover only those rows."""
    keys: list[Array]
    lanes: list[Array]
    partitions: Array | None
    edges: Edges | None
    validation: Validation | None
    """The outcome of the checks, or None if every row passed."""
    clock_changes: ClockChangeState | None = None
    """The state of `ambiguous="infer"` after these rows."""
    rows: pa.RecordBatch | None = None
    """All of the chunk's rows, with the computed columns."""
    batch: _core.Batch = field(init=False)
    # The rest is filled in on the way to the scan, by whoever has a use for it.
    part: int = 0
    """The number of its piece in this reading of the log."""
    fraction: float | None = None
    """How much of the log lies before that piece."""
    lowest_after: int = END
    """The lowest time in all later batches: see `Outlook`."""
    given: Array | None = None
    """See `Time.given`."""
    ahead: _core.ScanAhead | None = None
    """See `Time.scan_ahead`."""
    made_bytes: int = 0
    """The bytes for each row that its computed columns and lanes take, if they were measured."""

    def __post_init__(self) -> None:
        events, arrivals, _, gaps = self.times
        try:
            self.batch = _core.Batch(events, self.keys, self.lanes, arrivals, self.partitions, gaps, self.edges)
        except ValueError as error:
            raise InputError(f"A column of the batch is damaged: {error}. Check how it was built.") from None

    @property
    def nbytes(self) -> int:
        return (row_bytes(self.chunk.batch) + self.made_bytes) * self.chunk.batch.num_rows

    def passed_values(self, name: str) -> Array:
        """Return a column, which may be a computed one, for the rows that passed."""
        assert self.rows is not None
        values, passed = self.rows[name], None if self.validation is None else self.validation.passed
        return values if passed is None else take(values, int64_array(passed))

    def in_chunk(self, positions: Int64s) -> Int64s:
        """Convert positions among the rows that passed to positions in the chunk."""
        return (
            positions
            if self.validation is None or self.validation.passed is None
            else self.validation.passed[positions]
        )


class _Binding:
    """Where the plan's columns are in batches of one schema."""

    def __init__(self, plan: Plan, raw: pa.Schema, schema: pa.Schema) -> None:
        job = plan.job
        self.raw, self.computed = raw, schema
        self.times = {role: raw_getter(schema, name) for role, name in time_columns(job).items()}
        self.aggregated_times = {role: name for role, name in time_columns(job).items() if name in plan.text.timed}
        gap = gap_column(job)
        self.gap = None if gap is None else typed_getter(schema, gap, plan.types[gap])
        self.texts = {name: raw_getter(schema, name) for name in plan.text.converted}
        self.values = {name: value_getter(schema, name, values) for name, values in plan.values.items()}
        self.carrier = Carrier(raw, plan.carried)


def _taken(array: Array, positions: Int64s) -> Array:
    """Return the values at these positions. A dictionary stays one, as its keys then need no hashing."""
    gathered = None if isinstance(array, pa.DictionaryArray) else gather(array, positions)
    return take(array, int64_array(positions)) if gathered is None else gathered


def _without_tombstones(rows: int, wanted: Array | None, broken: dict[int, str]) -> tuple[Array | None, dict[int, str]]:
    """Move Kafka's tombstones from the `broken` rows to those that are filtered, as if by `where`."""
    if TOMBSTONE not in broken.values():
        return wanted, broken
    kept = np.ones(rows, np.bool_) if wanted is None else is_true(wanted).copy()
    kept[[row for row, reason in broken.items() if reason == TOMBSTONE]] = False
    return pa.array(kept), {row: reason for row, reason in broken.items() if reason != TOMBSTONE}


def made_bytes(plan: Plan, chunk: Chunk) -> int:
    """Measure the bytes that a row gains, with its text decoded, on a sample that is the same on every reading."""
    rules, made = plan.rules, 8.0 * len(plan.lanes)
    if rules.computes:
        sample = chunk.take(np.sort(np.random.default_rng(0).integers(chunk.batch.num_rows, size=SAMPLE_ROWS)))
        with suppress(InputError):  # The fault is reported in its turn, after the rows before it.
            computed, given = rules.computed(sample.batch, sample.bad_cells).batch, set(sample.batch.schema.names)
            for name, column in zip(computed.schema.names, computed.columns, strict=True):
                if name not in given or name in rules.shadowing:
                    sizes = varying_bytes(column)
                    made += 8 if sizes is None else 8 + sizes.mean()
    return int(made)


def rows_to_prepare(made: int, most: int) -> int:
    """Return how many rows to prepare at once, if each gains so many bytes.

    They may gain twice the bytes of a batch, as each batch costs a call for each expression. A cut is a power of two,
    so that two passes over a log share their stops even if they compute different columns.
    """
    rows = rows_that_fit(made / 2, most)
    return most if rows == most else 1 << (rows.bit_length() - 1)


class Preparer:
    def __init__(
        self,
        plan: Plan,
        clock_changes: ClockChangeState | None = None,
        most_rows: int | None = None,
        *,
        has_limit: bool = False,
    ) -> None:
        """If the run `has_limit` on its memory, batches are cut by the bytes that preparing them makes."""
        self._most_rows, self._has_limit = most_rows or plan.most_rows, has_limit
        self.plan, self.clock_changes = plan, empty_clock_changes(plan) if clock_changes is None else clock_changes
        self._binding: _Binding | None = None
        self._no_rows: Prepared | None = None

    def plain_reader(self, schema: pa.Schema) -> PlainReader | None:
        """Return a shortcut for more batches like the last one, if that had this schema and there can be one."""
        binding = self._binding
        if binding is None or not schema.equals(binding.raw) or self._most_rows is not None:
            return None
        return PlainReader.of(self.plan, schema, binding.computed)

    def prepare(self, chunk: Chunk) -> Iterator[Prepared]:
        if chunk.unread is not None:
            yield self._all_filtered(chunk, chunk.unread)
            return
        most, made = self._most_rows, 0
        if self._has_limit and (rows := chunk.batch.num_rows) > SAMPLE_ROWS:
            made = made_bytes(self.plan, chunk)
            most = rows_to_prepare(made, most or rows)
        for each in chunk.cut(most):
            prepared = self._prepare(each)
            prepared.made_bytes = made
            yield prepared

    def _all_filtered(self, chunk: Chunk, schema: pa.Schema) -> Prepared:
        if self._no_rows is None:
            self._no_rows = self._prepare(Chunk(empty_batch(schema)))
        validation = only_filtered(len(chunk.batch), np.empty(0, np.intp))
        return replace(self._no_rows, chunk=chunk, validation=validation, clock_changes=self.clock_changes)

    def _prepare(self, chunk: Chunk) -> Prepared:
        plan, job = self.plan, self.plan.job
        rows = plan.rules.computed(chunk.batch, chunk.bad_cells)
        batch, binding, schema = rows.batch, self._binding, chunk.batch.schema
        if (
            binding is None
            or not schema.equals(binding.raw)
            or (plan.rules.computes and batch.schema != binding.computed)
        ):
            binding = self._binding = _Binding(plan, schema, batch.schema)
        raw, ticks = {}, {}
        for role, get in binding.times.items():
            raw[role] = get(batch)
            ticks[role] = plan.timing.readers[role].read(raw[role], plan.timing.unit)
        if not plan.decided:
            plan.fix_zone()
        columns = {name: get(batch) for name, get in binding.values.items()}
        partitions = columns.get(job.partition) if job.partition else None
        if job.align is not None:
            partitions = chunk.files
        bad_cells: list[BadCells] = []
        for name, meaning in plan.text.converted.items():
            spelling = plan.spelling.under(plan.spelling.type_of(name).rules)
            values, bad = read_values(name, binding.texts[name](batch), meaning, spelling)
            columns[value_name(name)] = nulls_of(len(values), INT64) if meaning == "undecided" else values
            bad_cells += bad
        wanted, broken = plan.rules.wanted(rows, bad_cells)
        if chunk.broken:
            wanted, broken = _without_tombstones(len(batch), wanted, {**broken, **chunk.broken})
        if self.clock_changes is not None:
            ticks, self.clock_changes = infer_passes(plan, self.clock_changes, raw, ticks, partitions, wanted)
        for role, name in binding.aggregated_times.items():
            columns[value_name(name)] = ticks[role]
        if binding.gap is None and not broken and all_pass(time_limits(plan), ticks):
            times = Times(ticks["time"], ticks.get("arrival"))
            validation = None if wanted is None else only_filtered(len(batch), kept_by(wanted))
            if validation is not None and validation.passed is not None:
                times = Times._make(None if each is None else _taken(each, validation.passed) for each in times)
        else:
            if binding.gap is not None:
                as_read = columns.get(value_name(gap_column(job) or ""))
                raw["gap"] = binding.gap(batch) if as_read is None else as_read
            times, validation = validate(plan, raw, ticks, wanted, broken)
        if validation is not None and (passed := validation.passed) is not None:
            columns = {name: _taken(array, passed) for name, array in columns.items()}
            if partitions is not None:
                partitions = columns[job.partition] if job.partition else _taken(partitions, passed)
        return Prepared(
            chunk,
            binding.carrier.columns(chunk.batch),
            times,
            [columns[name] for name in job.key],
            [
                lane.convert(*map(columns.get, lane.columns), times.events)
                if lane.convert
                else columns[lane.columns[0]]
                for lane in plan.lanes
            ],
            partitions,
            plan.timing.edges(times.events),
            validation,
            self.clock_changes,
            batch,
        )
