"""A job fitted to the types of one log."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import pyarrow as pa

from engine._arrow.columns import column_type, find_column, read_column
from engine._arrow.rows import empty_batch, plain
from engine._arrow.types import FLOAT64, INT64, Array, ChunkedArray, logical_type, narrowed, timestamp_type
from engine._errors import InputError, JobError
from engine._plan.conventions import Conventions
from engine._plan.custom import is_custom, plan_custom
from engine._plan.inputs import carried_fields, named_columns, needs_of, value_columns
from engine._plan.measures import NUMERIC, Measure, plan_measure
from engine._plan.rows import RowRules
from engine._plan.stores import Lanes
from engine._plan.text_values import date_order, meanings_of, operands_of, takes_values, type_of, value_name
from engine._plan.timing import Timing, gap_column, time_columns
from engine._plan.values import Values
from engine._sources.schemas import needed_positions
from engine._spec.aggregates import Min
from engine._spec.expressions import Expression
from engine._spec.options import Options, windows_alone
from engine._spec.windows import Cumulative, Sliding
from engine._times import TimeReader

_CUSTOM_STATES_AT_ONCE = 1 << 22


class Learned(NamedTuple):
    """What a plan has learned from its log. Plans that are given the same one share its readers."""

    readers: dict[str, TimeReader]
    conventions: Conventions

    def to_json(self) -> dict[str, Any]:
        times = {role: reader.to_json() for role, reader in self.readers.items()}
        return {"times": times, "conventions": self.conventions.to_json()}

    @classmethod
    def from_json(cls, job: Options, saved: Mapping[str, Any]) -> Self:
        conventions, times = Conventions.from_json(saved["conventions"]), saved["times"]
        spelling = conventions.spelling(job)
        readers = {role: TimeReader.from_json(name, times[role], spelling) for role, name in time_columns(job).items()}
        return cls(readers, conventions)


class Plan:
    """It is shared by threads, and does not change once `timing.decided` is true."""

    def __init__(
        self,
        job: Options,
        schema: pa.Schema,
        sample: pa.RecordBatch | None = None,
        *,
        from_files: bool = False,
        learned: Learned | None = None,
        declared_text: frozenset[str] = frozenset(),
        whole: Callable[[], Iterable[pa.RecordBatch]] | None = None,
    ) -> None:
        """What has not been `learned` already is learned from `sample` and, if that cannot tell, the `whole` log."""
        self.job, self.schema, self.from_files = job, schema, from_files
        read = set(needed_positions(schema, needs_of(job)))
        self.unused = frozenset(name for position, name in enumerate(schema.names) if position not in read)
        """The log's columns that this job does not read."""
        first = empty_batch(schema) if sample is None else sample

        def batches() -> Iterator[pa.RecordBatch]:
            yield first
            yield from () if whole is None else whole()

        conventions = Conventions(date_order=date_order(job, batches)) if learned is None else learned.conventions
        if learned is None:
            conventions = replace(conventions, operands=operands_of(job, batches, conventions.spelling(job)))
        self.spelling = conventions.spelling(job)
        self.rules = RowRules(job, schema, self.spelling)
        sample = self.rules.computed(first).batch
        summed = {each.column for each in job.aggregates.values() if isinstance(each, NUMERIC)}
        computed = sample.schema
        self.types = {name: self._type_of(name, computed, name in summed) for name in named_columns(job)}
        if job.where is not None:
            _check_condition("where", job.where, job.where.evaluate(sample[:0], self.spelling))
        if learned is None:
            readers = {role: self._reader(name, sample) for role, name in time_columns(job).items()}
            meanings = meanings_of(job, batches, self.rules, declared_text)
            learned = Learned(
                readers, replace(conventions, meanings=meanings, narrows_decimals=_fits_narrowed(sample, self.types))
            )
        self.conventions = learned.conventions
        self.meanings = {name: each for name, each in self.conventions.meanings.items() if name in self.types}
        gap = gap_column(job) or ""
        gap_type = type_of("duration", self.spelling) if self.meanings.get(gap) == "duration" else self.types.get(gap)
        self.timing = Timing(job, learned.readers, gap_type)
        self.values = {name: Values(self.types[name]) for name in value_columns(job)}
        for name in (*job.key, *([job.partition] if job.partition else [])):
            if not self.values[name].supported:
                raise InputError(
                    f"The column {name!r} has the type {self.types[name]}, which cannot be a key or a partition. "
                    "Name a column of numbers, strings or times, or a field of this one."
                )
        self.keys = [self.values[name] for name in job.key]
        self.partition = Values(pa.string()) if job.align is not None else self.values.get(job.partition or "")
        self._plan_measures()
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

    @property
    def learned(self) -> Learned:
        return Learned(self.timing.readers, self.conventions)

    def for_time_alone(self) -> "Plan":
        """Without keys and aggregates. It has the same watermarks, reads less, and shares the readers of times."""
        job = self.job
        if self.rules.mixed or (job.on_invalid != "raise" and (job.columns or job.where or self.meanings)):
            return self  # Which rows count depends on the other columns.
        filtered_by = () if job.where is None else job.where.columns
        used = {*time_columns(job).values(), gap_column(job), job.partition}
        used.update(job.columns if filtered_by is None else filtered_by)
        columns = {name: expression for name, expression in job.columns.items() if name in used}
        job = windows_alone(job).replace(key=None, aggregates=None, keep=None, columns=columns)
        return Plan(job, self.schema, from_files=self.from_files, learned=self.learned)

    def windows_table(self, columns: Sequence[Array | ChunkedArray]) -> pa.Table:
        """With `windows_schema`, unless a decimal needs over 38 digits."""
        table = pa.Table.from_arrays(columns, schema=self._wide_schema)
        if self.windows_schema is not self._wide_schema:
            with contextlib.suppress(pa.ArrowInvalid):
                # Arrow checks the digits only after it has cut a value to the narrower width.
                return table.cast(narrowed(self._wide_schema, pa.decimal256)).cast(self.windows_schema)
        return table

    def having(self, windows: pa.RecordBatch) -> Array:
        """The condition's value for each result. It sees only what a withdrawal repeats."""
        assert self.job.having is not None
        repeated = windows.select(range(len(self.keys) + 2 + len(self.measures)))
        return plain(self.job.having.evaluate(repeated, self.spelling))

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
        column = read_column(sample, find_column(sample.schema, name))
        return TimeReader(name, logical_type(self.types[name]), column if len(column) else None, self.spelling)

    def _plan_measures(self) -> None:
        lanes = Lanes()
        self.measures = {name: self._measure(name, lanes) for name in self.job.aggregates}
        self.lanes = lanes.all

    def value_type(self, name: str) -> pa.DataType:
        """Of one of `meanings`."""
        if self.meanings[name] != "time column":
            return type_of(self.meanings[name], self.spelling)
        reader = next(each for each in self.timing.readers.values() if each.name == name)
        return timestamp_type(self.timing.unit, reader.shown_zone)

    def _measure(self, name: str, lanes: Lanes) -> Measure:
        aggregate = self.job.aggregates[name]
        column = aggregate.column or ""
        values = self.values.get(column)
        if column in self.meanings and takes_values(aggregate):
            column, values = value_name(column), Values(self.value_type(column))
        if values is not None and is_custom(aggregate):
            return plan_custom(name, aggregate, values, self.timing.unit, lanes)
        return plan_measure(aggregate, column, values, lanes, self.conventions.sketch_hash)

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
        if "time column" in self.meanings.values():
            self._plan_measures()
        fields = [(name, values.type) for name, values in zip(job.key, self.keys, strict=True)]
        fields += [("window_start", timing.bound_type), ("window_end", timing.bound_type)]
        fields += [(name, measure.type) for name, measure in self.measures.items()]
        if job.emit != "final":
            fields += [("_firing", pa.string()), ("_watermark", timing.type), ("_fired_at", timing.type)]
        if job.emit == "changelog":
            fields.append(("_diff", pa.int8()))
        origin = [*self.carried, pa.field("_row", INT64), *([pa.field("_file", pa.string())] * self.from_files)]
        self.windows_schema = self._wide_schema = pa.schema(fields)
        if self.conventions.narrows_decimals and (narrow := narrowed(self._wide_schema)) != self._wide_schema:
            self.windows_schema = narrow
        self.late_schema = pa.schema([*origin, pa.field("_watermark", timing.type)])
        self.rejected_schema = pa.schema([*origin, pa.field("_reason", pa.string())])
        self.no_windows, self.no_late, self.no_rejected = (
            pa.Table.from_batches([], schema)
            for schema in (self.windows_schema, self.late_schema, self.rejected_schema)
        )


def _fits_narrowed(sample: pa.RecordBatch, types: Mapping[str, pa.DataType]) -> bool:
    """A log that begins with decimals of over 38 digits keeps its wide types, so that all its results are alike."""
    wide = {name: type for name, type in types.items() if pa.types.is_decimal256(type)}
    try:
        for field in narrowed(pa.schema(wide), pa.decimal256):
            plain(read_column(sample, find_column(sample.schema, field.name))).cast(field.type)
    except pa.ArrowInvalid:
        return False
    return True


def _check_condition(option: str, condition: Expression, values: Array) -> None:
    type = logical_type(values.type)
    if not pa.types.is_boolean(type) and not pa.types.is_null(type):
        raise JobError(f"{option} must be true or false, but {str(condition)!r} gives {type}. Compare it.")
