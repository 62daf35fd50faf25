"""Fits one stage of a job to the types of its input."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import pyarrow as pa

from engine._arrow.columns import column_type, find_column, read_column
from engine._arrow.rows import empty_batch
from engine._arrow.types import FLOAT64, INT64, logical_type, narrowed, timestamp_type
from engine._errors import InputError, JobError
from engine._plan.accumulators import Accumulators, always_null, most_rows
from engine._plan.conventions import Conventions
from engine._plan.conventions import Learned as Learned
from engine._plan.date_order import Batches
from engine._plan.demands import copied_columns, wanted_by
from engine._plan.derivation import ColumnCall
from engine._plan.inputs import carried_fields
from engine._plan.lineage import exported_type, result_types
from engine._plan.lookups import check_same_types, with_tables_read
from engine._plan.made_text import ResultPreview
from engine._plan.merging import Mergeable
from engine._plan.needs import value_columns
from engine._plan.outputs import Outputs, calls_schema, check_condition, fits_narrow_decimals
from engine._plan.reduced_jobs import untyped_job, watermark_job
from engine._plan.rows import RowRules
from engine._plan.text_plan import TextPlan, value_name
from engine._plan.timing import Timing, gap_column, time_columns
from engine._plan.values import Values
from engine._sources.schemas import needed_positions
from engine._spec.aggregates import Max, Min
from engine._spec.formulas import formulas_of
from engine._spec.options import STAGE_TIME, Options, stages_after
from engine._spec.ranks import RANK_COLUMN
from engine._times import TimeReader
from engine._times.meanings import arrow_type
from engine._times.spelling import ColumnType


class Earlier(NamedTuple):
    """What a stage of `then` takes over from the stage before it."""

    conventions: Conventions
    calls: Mapping[str, Mergeable]
    later: tuple[Options, ...]
    """The stages after the one that is planned."""
    guessed: frozenset[str]
    """The results that are copied from columns whose types a text source has guessed."""


class Plan:
    """The plan of one stage. `next` is that of the following stage of `then`.

    Threads share a plan, and it does not change once `decided` is true.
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
        is_pushed: bool = False,
        whole: Callable[[], Iterable[pa.RecordBatch]] | None = None,
        earlier: Earlier | None = None,
        given: Mapping[str, ColumnType] | None = None,
        awaits_text: bool = False,
    ) -> None:
        """What has not been `learned` already is learned from `sample` and, if that cannot tell, the `whole` log.

        A stage of `then` is `given` the types that its columns had where they entered the job. If it makes text of
        its own, it learns the types from `whole`, which then previews its input: see `ResultPreview`.
        With `awaits_text`, such text that has shown no value is undecided, and the caller must plan again when it does.
        """
        self.job = job = with_tables_read(job)
        self.schema, self.from_files, self._earlier = schema, from_files, earlier
        self.later = stages_after(job) if earlier is None else earlier.later
        known = (
            Conventions(guesses_types=guesses_types, is_pushed=is_pushed) if learned is None else learned.conventions
        )
        known = known if earlier is None else earlier.conventions
        self.rules = rules = RowRules(job, schema, known.guesses_types if earlier is None else earlier.guessed)
        check_same_types(known.looked_up, rules.looked_up)
        read = set(needed_positions(schema, rules.needs))
        self.unused = frozenset(name for position, name in enumerate(schema.names) if position not in read)
        """The log's columns that this job does not read."""
        self.calls, self.carried = rules.arguments.calls, carried_fields(rules.needs, schema)
        self.sample = sample if wanted_by(job) else None
        """The log's first rows, if a flow may need them to plan its steps."""
        first = empty_batch(schema) if sample is None else sample

        def batches() -> Iterator[pa.RecordBatch]:
            yield first
            if whole is not None:
                yield from whole()

        self.text = text = TextPlan(job, rules, known, declared_text)
        preview: Batches | None = whole
        if job.time == STAGE_TIME:
            text.inherit(given, schema, preview, self.later, awaits_text=awaits_text)
        else:
            text.settle(schema, None if sample is None else batches, is_new=learned is None)
            preview = None if sample is None or learned is not None else lambda: [first]
        self.conventions, self.spelling, self.undecided = text.conventions, rules.spelling, text.undecided
        self._plan_input(rules.computed(first).batch, learned)
        self.most_rows = most_rows(job)
        self._settled_for: object = None
        self.fix_zone(preview)
        if learned is None:
            later = None if self.next is None else self.next.conventions
            self.conventions = replace(self.conventions, looked_up=rules.looked_up, later=later)

    def _plan_input(self, sample: pa.RecordBatch, learned: Learned | None) -> None:
        """Work out the types, the times and the keys from a sample that has its computed columns."""
        job, inputs = self.job, set(self.rules.needs.columns) - self.job.columns.keys()
        self.types: dict[str, pa.DataType] = {}
        for name in self.rules.named:
            # The source's schema is the logical one: a sample may encode a column otherwise.
            schema = self.schema if name in inputs else sample.schema
            type = column_type(schema, find_column(schema, name))
            # A run that began in format 2 has saved its sums of no values as floats.
            was_float = pa.types.is_null(type) and name in self.text.summed and not self.conventions.settles_text
            self.types[name] = FLOAT64 if was_float else type
        if job.where is not None:
            check_condition("where", job.where, job.where.evaluate(sample[:0], self.spelling))
        if learned is None and self._earlier is None:
            self.conventions = replace(self.conventions, narrows_decimals=fits_narrow_decimals(sample, self.types))
        readers = self._new_readers(sample) if learned is None else learned.readers
        self.text.choose_conversions(sample.schema)
        gap = gap_column(job) or ""
        gap_type = self.value_type(gap) if gap in self.text.converted else self.types.get(gap)
        self.timing = Timing(job, readers, gap_type, self.conventions.units, self.conventions.expired)
        self.values = {name: Values(self.types[name]) for name in value_columns(job, self.calls.values())}
        for name in filter(None, (*job.key, *job.dedupe, job.partition)):
            if not self.values[name].supported:
                role = "tell duplicates apart" if name in job.dedupe else "be a key or a partition"
                raise InputError(
                    f"The column {name!r} has the type {self.types[name]}, which cannot {role}. "
                    "Name a column of numbers, strings or times, or a field of this one."
                )
        self.keys, self.is_by_key = [self.values[name] for name in job.key], job.watermark_per == "key"
        self.partition = Values(pa.string()) if job.align is not None else self.values.get(job.partition or "")

    def _new_readers(self, sample: pa.RecordBatch) -> dict[str, TimeReader]:
        readers = {}
        for role, name in time_columns(self.job).items():
            values = read_column(sample, find_column(sample.schema, name)) if len(sample) else None
            readers[role] = TimeReader(name, logical_type(self.types[name]), values, self.spelling)
        return readers

    @classmethod
    def blank(cls, job: Options, *, zoned: bool = False) -> Self:
        """Plan for a log that has shown no types. The plan's tables have the right names, and can hold no rows."""
        plan, later = cls(*untyped_job(job, zoned=zoned)), stages_after(job)
        if later:
            plan._set_output(cls.blank(later[-1], zoned=zoned).windows_schema)
        elif job.rank:
            plan._set_output(plan.windows_schema.append(pa.field(RANK_COLUMN, INT64)))
        return plan

    def for_time_alone(self) -> "Plan":
        """Return a plan that has the same watermarks and reads fewer columns. The two share their readers of times."""
        job, rules = self.job, self.rules
        reads_cells = rules.computes or job.where or self.text.converted or self.text.timed
        if rules.mixed or (job.on_invalid != "raise" and reads_cells):
            return self  # A bad cell in any column may keep a row from moving the watermark.
        return Plan(watermark_job(job, rules.derivation), self.schema, from_files=self.from_files, learned=self.learned)

    @property
    def learned(self) -> Learned:
        return Learned(self.timing.readers, self.conventions)

    @property
    def shows_steps(self) -> bool:
        """Whether the job's results say when they were emitted."""
        return [self.job, *self.later][-1].emit != "final"

    def decides(self, batch: pa.RecordBatch) -> bool:
        """Return whether these rows of the log show the type of one of the texts that are `undecided`."""
        return self.text.decides(batch)

    def value_type(self, name: str) -> pa.DataType:
        """Return the type to which a column of text is converted as rows enter."""
        if name in self.text.converted:
            return arrow_type(self.text.converted[name], self.spelling.under(self.spelling.type_of(name).rules))
        reader = next(each for each in self.timing.readers.values() if each.name == name)
        return timestamp_type(self.timing.unit, reader.shown_zone)

    def _columns_of(self, call: ColumnCall) -> list[tuple[str, Values]]:
        """Return the names under which a call's columns are prepared, with their types."""
        columns = [(column, self.values[column]) for column in call.columns]
        if self.text.is_taken_as_value(call):
            columns[-1] = value_name(call.columns[-1]), Values(self.value_type(call.columns[-1]))
        return columns

    def values_of(self, call: ColumnCall) -> list[Values]:
        """Return the types that a call accumulates, one for each of its columns."""
        return [values for _, values in self._columns_of(call)]

    def fix_zone(self, sample: Batches | None = None) -> None:
        """Work out all that depends on the zone of the times, which text may show only after some rows.

        Only a new plan has a `sample` of its input, from which it learns the types of text that is made later on.
        """
        timing = self.timing
        timing.fix_zone()
        self.decided = timing.decided
        zones = [(reader.shown_zone, reader.decided) for reader in timing.readers.values()]
        if zones == self._settled_for:
            return
        try:
            self._plan_results(timing.bound_type, sample)
        except (InputError, JobError):
            if timing.readers["time"].decided:
                raise
            # Text may yet show that its times have offsets.
            self._plan_results(timestamp_type(timing.bound_unit, "UTC"), sample)
        origin = [*self.carried, pa.field("_row", INT64)]
        if self.from_files:
            origin.append(pa.field("_file", pa.string()))
        self.late_schema = pa.schema([*origin, pa.field("_watermark", timing.type)])
        self.rejected_schema = pa.schema([*origin, pa.field("_reason", pa.string())])
        self.no_late = pa.Table.from_batches([], self.late_schema)
        self.no_rejected = pa.Table.from_batches([], self.rejected_schema)
        self._settled_for = zones

    def _plan_results(self, bound_type: pa.DataType, sample: Batches | None) -> None:
        job, stages, merged = self.job, (self.job, *self.later), self._earlier.calls if self._earlier else {}
        planned = Accumulators(stages, self.calls, self._columns_of, self.conventions, self.timing.unit, merged)
        self.lanes, self.dedupe_lanes, self.measures = planned.lanes, planned.dedupe_lanes, planned.measures
        if self.conventions.is_pushed:
            self._show_undecided_as_text()
        of_calls = calls_schema(job, self.keys, self.measures, self.timing, bound_type)
        results, preview = result_types(job, self.calls, getattr(bound_type, "tz", None), self.spelling), None
        computes = job.having or formulas_of(job.aggregates)
        if not self.conventions.settles_text:
            results = results.with_types({name: ColumnType(rules=each.rules) for name, each in results.types.items()})
        elif sample is not None and (computes or self.later):
            preview = ResultPreview(stages, self.rules, of_calls, results, sample)
            if computes:
                self.conventions = replace(self.conventions, made_in_results=preview.settle())
        results = results.with_types({**results.types, **self.conventions.made_in_results})
        self.outputs = Outputs(job, of_calls, self.timing, results)
        schema = self.outputs.ranked
        self.next: Plan | None = None
        if self.later:
            self.next = self._plan_next(schema.append(pa.field(STAGE_TIME, bound_type)), planned.mergeable, preview)
        self.narrows = self.next is None and self.conventions.narrows_decimals and narrowed(schema) != schema
        """Whether the widest decimals among the results are cut to 38 digits."""
        self._set_output(self.next.windows_schema if self.next else narrowed(schema) if self.narrows else schema)

    def _show_undecided_as_text(self) -> None:
        """Give `min` and `max` of text that has had no value the text's type, which most such columns turn out to keep.

        Other runs leave them untyped, because an untyped column can later be joined with one of times or durations.
        """
        for name, (aggregate, columns) in self.calls.items():
            if isinstance(aggregate, Min | Max) and self.text.converted.get(columns[0]) == "undecided":
                self.measures[name] = always_null(self.measures[name], self.values[columns[0]].type)

    def _plan_next(self, rows: pa.Schema, calls: Mapping[str, Mergeable], preview: ResultPreview | None) -> "Plan":
        copied, sources = copied_columns(self.job, self.calls), self.rules.arguments.sources
        guessed = frozenset(name for name, each in copied.items() if sources.get(each, each) in self.rules.guessed)
        earlier = Earlier(self.conventions.for_next_stage(), calls, self.later[1:], guessed)
        given = {name: exported_type(name, self.outputs.spelling) for name in self.outputs.ranked.names}
        whole = None if preview is None else partial(preview.batches, rows)
        try:
            return Plan(self.later[0], rows, earlier=earlier, given=given, whole=whole)
        except InputError as error:
            raise InputError(f"In then: {error}".replace("The input has", "The stage before has", 1)) from None

    def _set_output(self, schema: pa.Schema) -> None:
        """Set the schema of the job's results, after all its stages."""
        self.windows_schema, self.no_windows = schema, pa.Table.from_batches([], schema)
