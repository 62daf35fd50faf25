"""A job fitted to the types of one log."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._arrow.columns import column_type, find_column, read_column
from engine._arrow.rows import empty_batch, plain
from engine._arrow.types import FLOAT64, INT64, logical_type, narrowed, timestamp_type
from engine._errors import InputError, JobError
from engine._kernels.aggregates.groups import ReadAs
from engine._plan.conventions import Conventions
from engine._plan.custom import plan_custom
from engine._plan.demands import COPYING
from engine._plan.derivation import Addition, ColumnCall, state_name
from engine._plan.inputs import carried_fields
from engine._plan.lineage import exported_type, result_types
from engine._plan.lookups import check_same_types, with_tables_read
from engine._plan.measures import (
    NUMERIC,
    Measure,
    MeasurePlanner,
    Sketches,
    lane_of,
    plan_latest,
    plan_unseen,
)
from engine._plan.merging import Mergeable, mergeable, plan_merge, plan_state
from engine._plan.needs import needs_of, value_columns
from engine._plan.outputs import LATEST, Outputs, check_condition, unseen_name
from engine._plan.rows import RowRules
from engine._plan.stores import Lanes
from engine._plan.text_plan import TextPlan, value_name
from engine._plan.timing import Timing, gap_column, time_columns
from engine._plan.values import Values
from engine._sources.schemas import needed_positions
from engine._spec.aggregates import BuiltIn, Merge, Min, Variance
from engine._spec.combinations import merged_names
from engine._spec.formulas import is_custom, owner_of
from engine._spec.options import STAGE_TIME, Options, stages_after, windows_alone
from engine._spec.ranks import RANK_COLUMN
from engine._spec.windows import length_of, overlaps, stride_of
from engine._times import TimeReader
from engine._times.meanings import arrow_type
from engine._times.spelling import ColumnType

_CUSTOM_STATES_AT_ONCE = 1 << 22
_LATER = "\0"
"""The prefix of the next stage's columns in `Conventions.looked_up`."""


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


class Earlier(NamedTuple):
    """What a stage of `then` takes over from the one before it."""

    conventions: Conventions
    calls: Mapping[str, Mergeable]
    later: tuple[Options, ...]
    """The stages after the one that is planned."""
    guessed: frozenset[str]
    """The results that are copied from columns whose types a text source has guessed."""


class Plan:
    """It is shared by threads, and does not change once `timing.decided` is true.

    A stage of `then` has a plan of its own, which is the `next` of the one before.
    """

    def __init__(
        self,
        job: Options,
        schema: pa.Schema,
        sample: pa.RecordBatch | None = None,
        *,
        from_files: bool = False,
        learned: Learned | None = None,
        declared_text: frozenset[str] = frozenset(),
        guesses_types: bool = False,
        whole: Callable[[], Iterable[pa.RecordBatch]] | None = None,
        earlier: Earlier | None = None,
        given: Mapping[str, ColumnType] | None = None,
    ) -> None:
        """What has not been `learned` already is learned from `sample` and, if that cannot tell, the `whole` log.

        A stage of `then` learns nothing about text. It is `given` the types that its columns had where they entered.
        """
        self.job = job = with_tables_read(job)
        self.schema, self.from_files, self._earlier = schema, from_files, earlier
        self.later = stages_after(job) if earlier is None else earlier.later
        known = Conventions(guesses_types=guesses_types) if learned is None else learned.conventions
        if earlier is not None:
            before = earlier.conventions
            known = replace(known, settles_text=before.settles_text, hashed_as_integers=before.hashed_as_integers[1:])
            saved = {name.removeprefix(_LATER): type for name, type in before.looked_up.items() if _LATER in name}
            known = replace(known, looked_up=saved)
        guessed = needs_of(job).given(bool).columns if known.guesses_types else ()
        self.rules = RowRules(job, schema, guessed if earlier is None else earlier.guessed)
        check_same_types(known.looked_up, self.rules.looked_up)
        read = set(needed_positions(schema, self.rules.needs))
        self.unused = frozenset(name for position, name in enumerate(schema.names) if position not in read)
        """The log's columns that this job does not read."""
        first = empty_batch(schema) if sample is None else sample

        def batches() -> Iterator[pa.RecordBatch]:
            yield first
            yield from () if whole is None else whole()

        is_new = learned is None
        if is_new:
            known = replace(known, looked_up={**known.looked_up, **self.rules.looked_up})
        self.text = text = TextPlan(job, self.rules, known, declared_text)
        if job.time == STAGE_TIME:
            text.inherit(given)
        else:
            text.settle(schema, None if sample is None else batches, is_new=learned is None)
        self.conventions, self.spelling, self.undecided = text.conventions, self.rules.spelling, text.undecided
        sample, self.calls = self.rules.computed(first).batch, self.rules.arguments.calls
        # A run that began in format 2 has saved its sums of no values as floats.
        summed = set() if known.settles_text else text.summed
        computed, inputs = sample.schema, set(self.rules.needs.columns) - job.columns.keys()
        # The source's schema is the logical one: a sample may encode a column otherwise.
        self.types = {name: _type_of(name, schema if name in inputs else computed, summed) for name in self.rules.named}
        if job.where is not None:
            check_condition("where", job.where, job.where.evaluate(sample[:0], self.spelling))
        if learned is None:
            readers = {role: self._reader(name, sample) for role, name in time_columns(job).items()}
            narrows = _fits_narrowed(sample, self.types) if earlier is None else earlier.conventions.narrows_decimals
            self.conventions = replace(self.conventions, narrows_decimals=narrows)
            learned = Learned(readers, self.conventions)
        text.choose_conversions(sample.schema)
        gap = gap_column(job) or ""
        gap_type = self.value_type(gap) if gap in self.text.converted else self.types.get(gap)
        self.timing = Timing(job, learned.readers, gap_type, self.conventions.units, self.conventions.expired)
        self.values = {name: Values(self.types[name]) for name in value_columns(job, self.calls.values())}
        for name in (*job.key, *job.dedupe, *([job.partition] if job.partition else [])):
            if not self.values[name].supported:
                role = "tell duplicates apart" if name in job.dedupe else "be a key or a partition"
                raise InputError(
                    f"The column {name!r} has the type {self.types[name]}, which cannot {role}. "
                    "Name a column of numbers, strings or times, or a field of this one."
                )
        self.keys, self.is_by_key = [self.values[name] for name in job.key], job.watermark_per == "key"
        self.partition = Values(pa.string()) if job.align is not None else self.values.get(job.partition or "")
        self.carried = carried_fields(self.rules.needs, schema)
        self.most_rows = self._most_rows()
        self._settled_for: object = None
        self.settle()
        if is_new and self.next is not None:
            later = {_LATER + name: type for name, type in self.next.conventions.looked_up.items()}
            self.conventions = replace(self.conventions, looked_up={**self.conventions.looked_up, **later})

    def decides(self, batch: pa.RecordBatch) -> bool:
        """Whether these rows of the log show the type of one of the texts that are `undecided`."""
        return self.text.decides(batch)

    @classmethod
    def blank(cls, job: Options, *, zoned: bool = False) -> Self:
        """For a log that has shown no types. Its tables have the right names, and can hold no rows."""
        needs = needs_of(job).given(lambda name: False)
        plain_job = _without_computing(job)
        types: dict[str, pa.DataType] = dict.fromkeys([*needs.required, *needs_of(plain_job).columns], pa.null())
        if zoned:
            types[job.time] = pa.timestamp("us", "UTC")
        known = None
        if job.partition not in (None, job.time) and isinstance(job.known_partitions, tuple):
            with contextlib.suppress(pa.ArrowException, OverflowError):
                types[str(job.partition)], known = pa.array(job.known_partitions).type, job.known_partitions
        plan, last = cls(plain_job.replace(known_partitions=known), pa.schema(types)), [job, *stages_after(job)][-1]
        schema = plan.windows_schema if last is job else cls.blank(last, zoned=zoned).windows_schema
        plan._show(schema.append(pa.field(RANK_COLUMN, INT64)) if last is job and job.rank else schema)
        return plan

    @property
    def learned(self) -> Learned:
        return Learned(self.timing.readers, self.conventions)

    @property
    def shows_steps(self) -> bool:
        """Whether the job's results say when they were emitted."""
        return [self.job, *self.later][-1].emit != "final"

    def for_time_alone(self) -> "Plan":
        """Without keys and aggregates. It has the same watermarks, reads less, and shares the readers of times."""
        job, rules = self.job, self.rules
        if rules.mixed or (
            job.on_invalid != "raise" and (rules.computes or job.where or self.text.converted or self.text.timed)
        ):
            return self  # Which rows count depends on the other columns.
        used = [*time_columns(job).values(), gap_column(job), job.partition, *(job.key if self.is_by_key else ())]
        if job.where is not None:
            used += job.columns if job.where.columns is None else job.where.columns
        additions = rules.derivation.behind(filter(None, used))
        job = windows_alone(job).replace(
            key=job.key if self.is_by_key else None,
            aggregates=None,
            keep=None,
            dedupe=None,
            dedupe_for=None,
            columns={name: each for name, each in job.columns.items() if Addition(name) in additions},
            lookup={name: each for name, each in job.lookup.items() if Addition(name, True) in additions},
        )
        return Plan(job, self.schema, from_files=self.from_files, learned=self.learned)

    def _reader(self, name: str, sample: pa.RecordBatch) -> TimeReader:
        column = read_column(sample, find_column(sample.schema, name))
        return TimeReader(name, logical_type(self.types[name]), column if len(column) else None, self.spelling)

    def _plan_measures(self) -> None:
        """`measures` are the calls', and then those that only later stages read."""
        lanes = Lanes()
        self.dedupe_lanes = [lanes.place(lane_of(name, ReadAs.PRESENCE))[0] for name in self.job.dedupe]
        added = [name for name in self.conventions.added if name in self.job.aggregates]
        views = {None: lanes} | {name: lanes.apart(name) for name in added}
        sketches = Sketches(self.conventions.sketch_hash, next(iter(self.conventions.hashed_as_integers), ()))
        is_changelog = self.job.emit == "changelog"
        planners = {name: MeasurePlanner(view, sketches, is_changelog=is_changelog) for name, view in views.items()}
        self.measures = {}
        for name, call in self.calls.items():
            owner = owner_of(name) if owner_of(name) in added else None
            self.measures[name] = self._measure(name, call, planners[owner], views[owner])
        self.measures |= {unseen_name(name): plan_unseen(views[name]) for name in added}
        merged = merged_names(self.later[0].aggregates) if self.later else []
        self._mergeable = {name: mergeable(self.measures[name], lanes) for name in merged}
        self.measures |= {state_name(name): plan_state(each, lanes) for name, each in self._mergeable.items()}
        if self.job.fill is not None:
            self.measures[LATEST] = plan_latest(lanes)
        self.lanes = lanes.all

    def value_type(self, name: str) -> pa.DataType:
        """Return the type to which a column of text is converted as rows enter."""
        if name in self.text.converted:
            return arrow_type(self.text.converted[name], self.spelling.under(self.spelling.type_of(name).rules))
        reader = next(each for each in self.timing.readers.values() if each.name == name)
        return timestamp_type(self.timing.unit, reader.shown_zone)

    def _columns_of(self, call: ColumnCall) -> list[tuple[str, Values]]:
        """Return the names under which a call's columns are prepared, with their types. It may keep text as it is."""
        columns = [(column, self.values[column]) for column in call.columns]
        if self.text.is_taken_as_value(call):
            columns[-1] = value_name(call.columns[-1]), Values(self.value_type(call.columns[-1]))
        return columns

    def values_of(self, call: ColumnCall) -> list[Values]:
        """Return the types that a call accumulates, one for each of its columns."""
        return [values for _, values in self._columns_of(call)]

    def _measure(self, name: str, call: ColumnCall, planner: MeasurePlanner, lanes: Lanes) -> Measure:
        if isinstance(call.aggregate, Merge):
            assert self._earlier is not None
            return plan_merge(self._earlier.calls[call.aggregate.column], call.columns[0], lanes)
        columns = self._columns_of(call)
        if is_custom(call.aggregate):
            return plan_custom(name, call.aggregate, columns, self.timing.unit, lanes)
        measure = planner.plan(call.aggregate, columns)
        follows_input = isinstance(call.aggregate, NUMERIC) and not isinstance(call.aggregate, Variance)
        if follows_input and pa.types.is_null(columns[0][1].type):
            # Later rows may show the column to hold integers, floats or durations.
            return replace(measure, type=pa.null(), finish=lambda taken, present: nulls_of(len(present.counts)))
        return measure

    def _most_rows(self) -> int | None:
        """Users' states are combined between batches, and each window that fires before then copies its rows'."""
        window = self.job.window
        if not any(map(is_custom, self.job.aggregates.values())):
            return None
        overlap = length_of(window) // stride_of(window) if overlaps(window) else 1
        if self.job.emit != "final":
            overlap += 1 << 11  # Every row may fire its window again.
        return max(_CUSTOM_STATES_AT_ONCE // max(overlap, 1), 256)

    def settle(self) -> None:
        """Work out all that depends on the zone of the times."""
        timing = self.timing
        timing.settle()
        self.decided = timing.decided
        zones = [(reader.shown_zone, reader.decided) for reader in timing.readers.values()]
        if zones == self._settled_for:
            return
        try:
            self._plan_results(timing.bound_type)
        except (InputError, JobError):
            if timing.readers["time"].decided:
                raise
            # Text may yet show that its times have offsets.
            self._plan_results(timestamp_type(timing.bound_unit, "UTC"))
        origin = [*self.carried, pa.field("_row", INT64), *([pa.field("_file", pa.string())] * self.from_files)]
        self.late_schema = pa.schema([*origin, pa.field("_watermark", timing.type)])
        self.rejected_schema = pa.schema([*origin, pa.field("_reason", pa.string())])
        self.no_late, self.no_rejected = (
            pa.Table.from_batches([], each) for each in (self.late_schema, self.rejected_schema)
        )
        self._settled_for = zones

    def _plan_results(self, bound_type: pa.DataType) -> None:
        self._plan_measures()
        results = result_types(self.job, self.calls, getattr(bound_type, "tz", None), self.spelling)
        if not self.conventions.settles_text:
            results = results.with_types({name: ColumnType(rules=each.rules) for name, each in results.types.items()})
        self.outputs = Outputs(self.job, self.keys, self.measures, self.timing, bound_type, results)
        schema = self.outputs.ranked
        self.next: Plan | None = None
        if self.later:
            earlier = Earlier(self.conventions, self._mergeable, self.later[1:], self._guessed_results())
            given = {name: exported_type(name, results) for name in schema.names}
            try:
                rows = schema.append(pa.field(STAGE_TIME, bound_type))
                self.next = Plan(self.later[0], rows, earlier=earlier, given=given)
            except InputError as error:
                raise InputError(f"In then: {error}".replace("The input has", "The stage before has", 1)) from None
        self.narrows = self.next is None and self.conventions.narrows_decimals and narrowed(schema) != schema
        """Whether its results are to lose their widest decimals."""
        self._show(self.next.windows_schema if self.next else narrowed(schema) if self.narrows else schema)

    def _guessed_results(self) -> frozenset[str]:
        sources = self.rules.arguments.sources
        copied = {name: call.columns[0] for name, call in self.calls.items() if isinstance(call.aggregate, COPYING)}
        copied |= {name: name for name in self.job.key}
        return frozenset(name for name, column in copied.items() if sources.get(column, column) in self.rules.guessed)

    def _show(self, schema: pa.Schema) -> None:
        self.windows_schema, self.no_windows = schema, pa.Table.from_batches([], schema)
        """Of the job's results, after all its stages."""


def _type_of(name: str, schema: pa.Schema, summed: set[str]) -> pa.DataType:
    type = column_type(schema, find_column(schema, name))
    return FLOAT64 if name in summed and pa.types.is_null(type) else type


def _without_computing(job: Options) -> Options:
    """It can be planned on columns that have no types."""

    def stand_in(aggregate: Any) -> Any:
        is_simple = isinstance(aggregate, BuiltIn) and not isinstance(aggregate, Merge)
        return replace(aggregate, where=None) if is_simple else Min(job.time)

    aggregates = {name: stand_in(each) for name, each in job.aggregates.items()}
    return windows_alone(job).replace(columns=None, where=None, lookup=None, aggregates=aggregates)


def _fits_narrowed(sample: pa.RecordBatch, types: Mapping[str, pa.DataType]) -> bool:
    """A log that begins with decimals of over 38 digits keeps its wide types, so that all its results are alike."""
    wide = {name: type for name, type in types.items() if pa.types.is_decimal256(type)}
    try:
        for field in narrowed(pa.schema(wide), pa.decimal256):
            plain(read_column(sample, find_column(sample.schema, field.name))).cast(field.type)
    except pa.ArrowInvalid:
        return False
    return True
