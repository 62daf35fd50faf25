"""A job fitted to the types of one log."""

import contextlib
from typing import Any, Self

import pyarrow as pa

from engine._arrow.columns import column_type, find_column, read_column
from engine._arrow.rows import empty_batch, plain
from engine._arrow.types import FLOAT64, INT64, Array, logical_type, timestamp_type
from engine._errors import InputError, JobError
from engine._plan.custom import is_custom, plan_custom
from engine._plan.inputs import carried_fields, named_columns, needs_of, spelling_of, value_columns, with_computed
from engine._plan.measures import NUMERIC, SKETCH_HASH, Measure, plan_measure
from engine._plan.stores import Lanes
from engine._plan.timing import Timing, gap_column, time_columns
from engine._plan.values import Values
from engine._sources.schemas import needed_positions
from engine._spec.aggregates import Min
from engine._spec.expressions import Expression
from engine._spec.options import Options, windows_alone
from engine._spec.windows import Cumulative, Sliding
from engine._times import TimeReader

_CUSTOM_STATES_AT_ONCE = 1 << 22


class Plan:
    """It is shared by threads, and does not change once `timing.decided` is true."""

    def __init__(
        self,
        job: Options,
        schema: pa.Schema,
        sample: pa.RecordBatch | None = None,
        *,
        from_files: bool = False,
        readers: dict[str, TimeReader] | None = None,
        sketch_hash: int = SKETCH_HASH,
    ) -> None:
        self.job, self.schema, self.from_files, self.sketch_hash = job, schema, from_files, sketch_hash
        read = set(needed_positions(schema, needs_of(job)))
        self.unused = frozenset(name for position, name in enumerate(schema.names) if position not in read)
        """The log's columns that this job does not read."""
        sample = with_computed(job, empty_batch(schema) if sample is None else sample)
        summed = {each.column for each in job.aggregates.values() if isinstance(each, NUMERIC)}
        computed = sample.schema
        self.types = {name: self._type_of(name, computed, name in summed) for name in named_columns(job)}
        if job.where is not None:
            _check_condition("where", job.where, job.where.evaluate(sample[:0]))
        readers = readers or {role: self._reader(name, sample) for role, name in time_columns(job).items()}
        self.timing = Timing(job, readers, self.types.get(gap_column(job) or ""))
        self.values = {name: Values(self.types[name]) for name in value_columns(job)}
        for name in (*job.key, *([job.partition] if job.partition else [])):
            if not self.values[name].supported:
                raise InputError(
                    f"The column {name!r} has the type {self.types[name]}, which cannot be a key or a partition. "
                    "Name a column of numbers, strings or times, or a field of this one."
                )
        self.keys = [self.values[name] for name in job.key]
        self.partition = Values(pa.string()) if job.align is not None else self.values.get(job.partition or "")
        lanes = Lanes()
        self.measures = {name: self._measure(name, lanes) for name in job.aggregates}
        self.lanes = lanes.all
        self.carried = carried_fields(job, schema)
        self.most_rows = self._most_rows()
        self.settle()
        if job.having is not None:
            self._check_having(job.having)

    @classmethod
    def blank(cls, job: Options, *, zoned: bool = False) -> Self:
        """For a log that has shown no types. Its tables have the right names, and can hold no rows."""
        types: dict[str, pa.DataType] = dict.fromkeys([*needs_of(job).columns, *job.columns], pa.null())
        if zoned:
            types[job.time] = pa.timestamp("us", "UTC")
        known = None
        if job.partition not in (None, job.time) and isinstance(job.known_partitions, tuple):
            with contextlib.suppress(pa.ArrowException, OverflowError):
                types[str(job.partition)], known = pa.array(job.known_partitions).type, job.known_partitions
        aggregates = {name: Min(str(each.column)) if is_custom(each) else each for name, each in job.aggregates.items()}
        return cls(
            windows_alone(job).replace(columns=None, where=None, known_partitions=known, aggregates=aggregates),
            pa.schema(types),
        )

    def for_time_alone(self) -> "Plan":
        """Without keys and aggregates. It has the same watermarks, reads less, and shares the readers of times."""
        job = self.job
        filtered_by = () if job.where is None else job.where.columns
        used = {*time_columns(job).values(), gap_column(job), job.partition}
        used.update(job.columns if filtered_by is None else filtered_by)
        columns = {name: expression for name, expression in job.columns.items() if name in used}
        job = windows_alone(job).replace(key=None, aggregates=None, keep=None, columns=columns)
        return Plan(job, self.schema, from_files=self.from_files, readers=self.timing.readers)

    def having(self, windows: pa.RecordBatch) -> Array:
        """The condition's value for each result. It sees only what a withdrawal repeats."""
        assert self.job.having is not None
        repeated = windows.select(range(len(self.keys) + 2 + len(self.measures)))
        return plain(self.job.having.evaluate(repeated, spelling_of(self.job)))

    def _check_having(self, condition: Expression) -> None:
        schema, timing = self.windows_schema, self.timing
        try:
            _check_condition("having", condition, self.having(empty_batch(schema)))
        except InputError:
            if self.decided:
                raise
            # Text may yet show that its times have offsets.
            for position in (len(self.keys), len(self.keys) + 1):
                schema = schema.set(
                    position, schema.field(position).with_type(timestamp_type(timing.bound_unit, "UTC"))
                )
            _check_condition("having", condition, self.having(empty_batch(schema)))

    def _type_of(self, name: str, computed: pa.Schema, summed: bool) -> pa.DataType:
        # The source's schema is the logical one: a sample may encode a column otherwise.
        schema = computed if name in self.job.columns else self.schema
        type = column_type(schema, find_column(schema, name))
        return FLOAT64 if summed and pa.types.is_null(type) else type

    def _reader(self, name: str, sample: pa.RecordBatch) -> TimeReader:
        job, column = self.job, read_column(sample, find_column(sample.schema, name))
        settings: dict[str, Any] = {
            option: getattr(job, option) for option in ("time_unit", "time_format", "time_zone")
        }
        return TimeReader(name, logical_type(self.types[name]), column if len(column) else None, **settings)

    def _measure(self, name: str, lanes: Lanes) -> Measure:
        aggregate = self.job.aggregates[name]
        values = self.values.get(aggregate.column or "")
        if values is not None and is_custom(aggregate):
            return plan_custom(name, aggregate, values, self.timing.unit, lanes)
        return plan_measure(aggregate, values, lanes, self.sketch_hash)

    def _most_rows(self) -> int | None:
        """Users' states are combined between batches, and each window that fires before then copies its rows'."""
        window = self.job.window
        if not any(map(is_custom, self.job.aggregates.values())):
            return None
        overlap = 1
        if isinstance(window, Sliding | Cumulative):
            overlap = window.size.nanos // (window.slide if isinstance(window, Sliding) else window.step).nanos
        if self.job.emit != "final":
            overlap += 1 << 11  # Every row may fire its window again.
        return max(_CUSTOM_STATES_AT_ONCE // max(overlap, 1), 256)

    def settle(self) -> None:
        """Work out the schemas, which depend on the zone of the times."""
        job, timing = self.job, self.timing
        timing.settle()
        self.decided = timing.decided
        fields = [(name, values.type) for name, values in zip(job.key, self.keys, strict=True)]
        fields += [("window_start", timing.bound_type), ("window_end", timing.bound_type)]
        fields += [(name, measure.type) for name, measure in self.measures.items()]
        if job.emit != "final":
            fields += [("_firing", pa.string()), ("_watermark", timing.type), ("_fired_at", timing.type)]
        if job.emit == "changelog":
            fields.append(("_diff", pa.int8()))
        origin = [*self.carried, pa.field("_row", INT64), *([pa.field("_file", pa.string())] * self.from_files)]
        self.windows_schema = pa.schema(fields)
        self.late_schema = pa.schema([*origin, pa.field("_watermark", timing.type)])
        self.rejected_schema = pa.schema([*origin, pa.field("_reason", pa.string())])
        self.no_windows, self.no_late, self.no_rejected = (
            pa.Table.from_batches([], schema)
            for schema in (self.windows_schema, self.late_schema, self.rejected_schema)
        )


def _check_condition(option: str, condition: Expression, values: Array) -> None:
    type = logical_type(values.type)
    if not pa.types.is_boolean(type) and not pa.types.is_null(type):
        raise JobError(f"{option} must be true or false, but {str(condition)!r} gives {type}. Compare it.")
