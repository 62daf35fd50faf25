"""Applies `columns`, `lookup` and `where` to rows. A bad cell matters only in a row that `where` may keep."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import int64_array, is_true, nulls_of, python_texts, validity
from engine._arrow.bad_cells import BadCells
from engine._arrow.columns import find_column, read_column, search_fields
from engine._arrow.rows import plain, take_rows
from engine._arrow.types import Array, is_number
from engine._errors import InputError
from engine._plan.demands import ANY_COLUMN, wanted_by
from engine._plan.derivation import Addition, CallColumns, Derivation
from engine._plan.lookups import LookupTable
from engine._plan.needs import named_columns, needs_of, spelling_of
from engine._spec.binding import as_written
from engine._spec.expressions import Expression
from engine._spec.lookups import lookup_of
from engine._spec.operands import Survey
from engine._spec.options import STAGE_TIME, Options
from engine._spec.outcomes import Flags, Outcomes, outcomes_of
from engine._spec.places import Place
from engine._spec.tree import Node
from engine._spec.untyped_text import check_text_order
from engine._times.spelling import Spelling


class Computed(NamedTuple):
    batch: pa.RecordBatch
    """The rows, with the computed columns."""
    bad_cells: Sequence[BadCells]
    """The bad cells of the input, and those that the expressions met."""
    unknown: Mapping[str, Flags]
    """For each column, the rows whose value is null only because of a bad cell."""


class RowRules:
    """The rules that a job applies to each row. Its lookups' tables must be in memory: see `with_tables_read`."""

    def __init__(self, job: Options, schema: pa.Schema, guessed: bool | Collection[str]) -> None:
        """`guessed` names the input columns whose types a text source has guessed. True stands for all of them."""
        self._job, self._schema = job, schema
        self.spelling = self._column_spelling = spelling_of(job)
        self.needs = needs = replace(needs_of(job), schema=schema).given(bool)
        self.guessed = set(needs.columns if guessed is True else guessed or ()) - job.columns.keys()
        self._tables = {name: LookupTable(name, each, name in self.guessed) for name, each in job.lookup.items()}
        self.untyped: list[str] = []
        """The texts that aggregates put in order though the plan could not settle their types."""
        self.derivation = Derivation(job, partial(search_fields, schema))
        self.arguments = CallColumns(job, self.is_column)
        self.named = named_columns(job, self.arguments.calls.values())
        self.derived = [*job.columns.values(), *self.arguments.computed.values()]
        self.computes = bool(self.derived or self._tables)
        self.expressions = [*self.derived, *filter(None, [job.where])]
        self._offer_columns(self.expressions)
        self.looked_up = {name: type for table in self._tables.values() for name, type in table.types.items()}
        self.shadowing = {name for name in job.columns if search_fields(schema, name)}
        mixed = needs.worded & (needs.numbers | needs.ranked) - needs.times
        self.mixed = sorted(name for name in mixed if search_fields(schema, name))
        """Columns that the job takes for numbers and also compares with words, as in `v != 'open'`."""
        tested, named = set((job.where and job.where.columns) or ()), {*self.named, *job.lookup}
        read = {name for each in self.derived for name in (needs.columns if each.columns is None else each.columns)}
        self._only_tested = tested - read - named
        always = (needs.columns if each.columns is None else each.root.always_read for each in self.derived)
        self._only_guarded = (read - tested - named).difference(*always)

    def read_as(self, spelling: Spelling, within_columns: Spelling | None = None) -> None:
        """Set the types that the plan has settled. Within `columns`, a name may mean a column that is then replaced."""
        self.spelling, self._column_spelling = spelling, within_columns or spelling

    def is_column(self, name: str) -> bool:
        if name not in self._job.columns and (table := lookup_of(name, self._tables)):
            return self._tables[table].has(name)
        return name in self._job.columns or search_fields(self._schema, name) is not None

    def _offer_columns(self, expressions: Iterable[Expression]) -> None:
        places: dict[str, Place] = {name: place for each in expressions for name, place in (each.columns or {}).items()}
        computed, wanted = {*self._job.columns, *self.arguments.computed}, wanted_by(self._job)
        names = [name for name in dict.fromkeys([*self.named, *self._tables, *places]) if name not in computed]
        for table in self._tables.values():
            carried = table.names if ANY_COLUMN in wanted else filter(table.has, wanted)
            own = (name for name in dict.fromkeys([*carried, *names]) if lookup_of(name, self._tables) == table.name)
            table.offer(own, replace(self.needs, places=places))

    def computed(self, batch: pa.RecordBatch, bad_cells: Sequence[BadCells] = ()) -> Computed:
        """Add the computed and looked-up columns. Each replaces any input column of its name."""
        job, given = self._job, self._given(batch, bad_cells)
        if not self.computes:
            return given
        try:
            return self._derive(given)
        except InputError:
            if job.where is None or job.where.columns is None:
                raise
        # The row that failed, for example by an overflow, may be one that `where` drops.
        tested = self.derivation.needed_for(job.where.columns)
        kept = self._outcomes(job.where, self._derive(given, tested)).true
        return self._derive(given, tested, pa.array(kept))

    def _given(self, batch: pa.RecordBatch, bad_cells: Sequence[BadCells]) -> Computed:
        if self.computes and pa.null() in batch.schema.types:
            batch = self._with_planned_types(batch)
        for name in self.mixed:
            if is_number((values := plain(read_column(batch, find_column(batch.schema, name)))).type):
                words = [each.texts.cast(pa.large_string()) for each in bad_cells if each.column == name]
                batch = batch.append_column(as_written(name), pc.coalesce(*words, values.cast(pa.large_string())))
        return Computed(batch, bad_cells, _by_column(bad_cells))

    def column(self, name: str, batch: pa.RecordBatch) -> Array:
        """Return one column, computing only what it depends on."""
        rows = self._derive(Computed(batch, (), {}), self.derivation.needed_for([name])).batch
        return read_column(rows, find_column(rows.schema, name))

    def _with_planned_types(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Give all-null columns their planned types, because an untyped one would change the type of a result."""
        for position, field in enumerate(batch.schema):
            if pa.types.is_null(field.type) and self._schema.get_field_index(field.name) >= 0:
                batch = batch.set_column(
                    position, field.name, nulls_of(len(batch), self._schema.field(field.name).type)
                )
        return batch

    def kept_rows(
        self, batch: pa.RecordBatch, survey: Survey | None = None, spelling: Spelling | None = None
    ) -> pa.RecordBatch:
        """Compute the rows that `where` keeps, and show `survey` each text that is computed with on the way.

        Only `where` itself, and the columns that it needs, see the rows that it drops.
        """
        where, rows = self._job.where, self._given(batch, ())
        if where is not None:
            is_opaque = any(each.columns is None for each in self.expressions)
            tested = None if is_opaque else self.derivation.needed_for(where.columns or ())
            computed = self._derive(rows, tested, None, survey, spelling).batch
            wanted = plain(where.evaluate(computed, spelling or self.spelling, [], survey=survey))
            # A later stage sees only a preview, in which a null may stand for any value.
            rows = rows._replace(batch=rows_that_may_pass(rows.batch, wanted, self._job.time == STAGE_TIME))
        return self._derive(rows, None, None, survey, spelling).batch

    def _derive(
        self,
        given: Computed,
        some: Collection[Addition] | None = None,
        kept: Array | None = None,
        survey: Survey | None = None,
        spelling: Spelling | None = None,
    ) -> Computed:
        """Compute the additions. With `some`, the others are computed only for the `kept` rows, or else not at all."""
        job, batch, results = self._job, given.batch, dict[str, Array]()
        doubts = [each for each in given.bad_cells if each.column in self._only_guarded]
        bad_cells = [each for each in given.bad_cells if each.column not in self._only_guarded]
        unknown = dict(given.unknown)

        def compute(name: str, expression: Expression, batch: pa.RecordBatch, only: Array | None) -> Array:
            met: list[BadCells] = []
            own = self._column_spelling if name in job.columns else self.spelling
            values = expression.evaluate(batch, spelling or own, met, doubts, only, survey)
            if met or unknown:
                unknown[name] = self._unknown_to(expression, Computed(batch, (), unknown), met)
                bad_cells.extend(met)
            return values

        visible: dict[str, Array] = {}
        for level in self.derivation.levels:
            new: dict[str, Array] = {}
            for name, is_lookup in (
                addition for addition in level if some is None or kept is not None or addition in some
            ):
                if not is_lookup:
                    expression, only = job.columns[name], None if Addition(name) in (some or ()) else kept
                    new[name] = compute(name, expression, _enough_for(expression.columns, batch, visible), only)
                    continue
                rows = _enough_for([name], batch, visible)
                keys = results[name] if name in results else read_column(rows, find_column(rows.schema, name))
                new |= (found := self._tables[name].columns_for(keys))
                unknown |= dict.fromkeys(found, unknown[name]) if name in unknown else {}
            results |= new
            visible |= {name: each for name, each in new.items() if name not in self.shadowing}
        batch = _with_columns(batch, visible)
        batch = _with_columns(batch, {name: each for name, each in results.items() if name in self.shadowing})
        arguments = self.arguments.computed if some is None or kept is not None else {}
        batch = _with_columns(batch, {name: compute(name, each, batch, kept) for name, each in arguments.items()})
        return Computed(batch, bad_cells, unknown)

    def _unknown_to(self, expression: Expression, rows: Computed, met: Iterable[BadCells]) -> Flags:
        read = set(rows.unknown if expression.columns is None else expression.columns)
        uses = expression.uses
        read -= (uses.worded - uses.numbers - uses.ranked).intersection(self.mixed)
        masks = [rows.unknown[name] for name in read if name in rows.unknown] + [validity(each.texts) for each in met]
        return _any(masks, len(rows.batch))

    def _outcomes(self, condition: Expression, rows: Computed) -> Outcomes:
        def of_test(node: Node) -> Outcomes:
            test, met = Expression.of(node), list[BadCells]()
            true, false = Outcomes.of(plain(test.evaluate(rows.batch, self.spelling, met)))
            unknown = self._unknown_to(test, rows, met)
            return Outcomes(true | unknown, false | unknown)

        if condition.columns is not None:
            return outcomes_of(condition.root, of_test)
        # A pyarrow expression cannot be taken apart. Bad cells were null to it, so only a definite result is trusted.
        true, false = Outcomes.of(plain(condition.evaluate(rows.batch)))
        return Outcomes(~false, ~true)

    def wanted(self, rows: Computed, more: Sequence[BadCells] = ()) -> tuple[Array | None, dict[int, str]]:
        """Return the value of `where`, and the reason for each row that has a bad cell and may be kept."""
        where, met, count = self._job.where, list[BadCells](), len(rows.batch)
        wanted = None if where is None else plain(where.evaluate(rows.batch, self.spelling, met))
        for name in self.untyped:
            texts = read_column(rows.batch, find_column(rows.batch.schema, name))
            check_text_order(name, texts, () if wanted is None else [wanted])
        if not (rows.bad_cells or more or met):
            return wanted, {}
        kept = undecided = np.ones(count, np.bool_)
        if where is not None and wanted is not None:
            kept, may_be_false = self._outcomes(where, rows)
            undecided = kept & (may_be_false | ~is_true(wanted))
        reasons: dict[int, str] = {}
        judged = [(each, undecided if each.column in self._only_tested else kept) for each in (*rows.bad_cells, *more)]
        for cells, matters in reversed([*judged, *((each, undecided) for each in met)]):
            at = np.flatnonzero(validity(cells.texts) & matters)
            reasons |= dict(zip(at.tolist(), map(cells.reason, python_texts(cells.texts.take(at))), strict=True))
        return wanted, reasons


def rows_that_may_pass(batch: pa.RecordBatch, condition: Array, keeps_nulls: bool = True) -> pa.RecordBatch:
    true, false = Outcomes.of(plain(condition))
    return take_rows(batch, int64_array(np.flatnonzero(~false if keeps_nulls else true)))


def _with_columns(batch: pa.RecordBatch, columns: Mapping[str, Array]) -> pa.RecordBatch:
    if not columns:
        return batch
    replaced = {*columns, *map(as_written, columns)}
    if len(columns) == 1 and replaced.isdisjoint(batch.schema.names):
        return batch.append_column(*next(iter(columns.items())))
    kept = [position for position, name in enumerate(batch.schema.names) if name not in replaced]
    fields = [*map(batch.field, kept), *(pa.field(name, each.type) for name, each in columns.items())]
    return pa.RecordBatch.from_arrays([*map(batch.column, kept), *columns.values()], schema=pa.schema(fields))


def _enough_for(names: Iterable[str] | None, batch: pa.RecordBatch, added: Mapping[str, Array]) -> pa.RecordBatch:
    """Add only the columns that these names may mean, so that a long chain of columns takes linear time."""
    if names is None or not added:
        return _with_columns(batch, added)
    holders = (holder for name in names for holder in accumulate(name.split("."), "{}.{}".format))
    return _with_columns(batch, {name: added[name] for name in holders if name in added})


def _any(masks: Sequence[Flags], count: int) -> Flags:
    return np.logical_or.reduce(masks) if masks else np.zeros(count, np.bool_)


def _by_column(bad_cells: Sequence[BadCells]) -> dict[str, Flags]:
    unknown: dict[str, Flags] = {}
    for each in bad_cells:
        unknown[each.column] = validity(each.texts) | unknown.get(each.column, False)
    return unknown
