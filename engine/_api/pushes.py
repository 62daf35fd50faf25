"""Turns what `push` was given for one log into prepared batches, and finds the plan that holds them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from engine._errors import InputError
from engine._plan.needs import needs_of
from engine._plan.plan import Plan
from engine._plan.surprises import check_surprises
from engine._plan.widening import TypeCheck, WiderTypes, widened_plan, with_awaited_columns
from engine._run.intake import check_advances
from engine._run.log_state import LogState, Provisional
from engine._run.plain import PlainReader
from engine._run.prepare import Prepared, Preparer
from engine._sources.contract import Chunk
from engine._sources.known_types import KnownTypes
from engine._sources.opening import as_batches
from engine._sources.python_data import chunk_of, is_of_bad_cells
from engine._spec.options import Options


class Pushed(NamedTuple):
    schema: pa.Schema
    chunks: list[Chunk]
    """The chunks that have rows."""
    is_python_data: bool
    """Whether the rows were Python's own lists or dicts, which declare no types."""


def plan_for_pushes(job: Options, schema: pa.Schema, rows: pa.RecordBatch | None = None) -> Plan:
    return Plan(job, schema, rows, is_pushed=True)


def awaits_rows_after_upgrade(log: LogState) -> bool:
    """Whether the job has been upgraded to read new columns, and no row has shown their types yet."""
    return log.plan.conventions.unsettled_at == log.intake.rows


class PushReader:
    """Prepares pushed rows without changing the log's state. Rows that need another plan get a new `LogState`."""

    def __init__(self, job: Options) -> None:
        self._needs = with_awaited_columns(job, needs_of(job), is_growing=True)
        self._tools: tuple[Preparer, TypeCheck, TypeCheck] | None = None
        self._known: tuple[Plan, KnownTypes] | None = None

    def quickly_converted(self, log: LogState, rows: object) -> pa.RecordBatch | None:
        """Return rows of another form as one batch, if the log's types are settled and that takes little work."""
        if not log.is_typed or log.provisional or awaits_rows_after_upgrade(log):
            return None
        if self._known is None or self._known[0] is not log.plan:
            self._known = log.plan, KnownTypes(log.plan.schema, log.plan.rules.needs)
        return self._known[1].batch_of(rows)

    def plain_reader(self, log: LogState, schema: pa.Schema) -> PlainReader | None:
        """Return a shortcut for more batches like the last one, if that had this schema and there can be one."""
        if self._tools is None or self._tools[0].plan is not log.plan or not self._tools[1].leaves_unchanged(schema):
            return None
        return self._tools[0].plain_reader(schema)

    def convert(self, log: LogState, rows: object) -> Pushed:
        if not isinstance(rows, pa.RecordBatch) and (batch := self.quickly_converted(log, rows)) is not None:
            return Pushed(batch.schema, [Chunk(batch)], False)
        needs, is_python_data = (
            self._needs,
            not isinstance(rows, pa.RecordBatch) and isinstance(rows, list | tuple | Mapping),
        )
        if log.is_typed and not awaits_rows_after_upgrade(log):
            if not log.provisional:
                needs = log.plan.rules.needs
            elif isinstance(rows, list | tuple):
                needs = replace(needs, schema=log.plan.schema)
        schema, batches = as_batches(rows, needs)
        if is_python_data:
            schema = pa.schema([field for field in schema if not is_of_bad_cells(field.name)])
        wrap = chunk_of if is_python_data else Chunk
        return Pushed(schema, [wrap(batch) for batch in batches if batch.num_rows], is_python_data)

    def prepare(self, log: LogState, pushed: Pushed, *, may_replan: bool) -> tuple[LogState, list[Prepared]]:
        """Check and prepare every row. With `may_replan`, the first rows' types may replace provisional ones."""
        first, provisional = pushed.chunks[0].batch, log.provisional if may_replan else None
        if not log.is_typed:
            log = _restarted(log, plan_for_pushes(log.job, pushed.schema, first))
        elif provisional and (plan := _better_plan(log.plan, provisional, pushed.schema, first)):
            log = _restarted(log, plan)
        try:
            log, parts = self._in_widest_types(log, pushed)
        except InputError:
            if provisional != "guessed":
                raise
            log, parts = self._in_widest_types(_restarted(log, plan_for_pushes(log.job, pushed.schema, first)), pushed)
        if not log.intake.rows:
            check_advances(log.plan, log.advances)
            check_surprises(log.plan, first)
        return log, parts

    def _in_widest_types(self, log: LogState, pushed: Pushed) -> tuple[LogState, list[Prepared]]:
        while True:
            try:
                return log, self._prepared(log, pushed)
            except WiderTypes as wider:
                log = log.under(widened_plan(log.plan, wider.schema, wider.sample))
            except pa.ArrowException as error:
                if isinstance(error, MemoryError):
                    raise
                raise InputError(f"The batch cannot be read: {error}") from error

    def _prepared(self, log: LogState, pushed: Pushed) -> list[Prepared]:
        if self._tools is None or self._tools[0].plan is not log.plan:
            self._tools = Preparer(log.plan), TypeCheck(log.plan, to_text=False), TypeCheck(log.plan, to_text=True)
        preparer, check = self._tools[0], self._tools[2] if pushed.is_python_data else self._tools[1]
        preparer.clock_changes, rows_ahead = log.clock_changes, 0
        parts: list[Prepared] = []
        for chunk in pushed.chunks:
            batch = check.fitted(chunk.batch)
            parts += preparer.prepare(chunk if batch is chunk.batch else Chunk(batch, bad_cells=chunk.bad_cells))
        for part in parts:
            if part.validation is not None:
                log.intake.check(part, rows_ahead)
            rows_ahead += part.chunk.batch.num_rows
        return parts


def typed_by_empty_frame(log: LogState, schema: pa.Schema) -> LogState:
    """Give a log that has no types those of an empty frame, provisionally, if the job can be planned on them."""
    if not log.is_typed and schema.names and pa.null() not in schema.types:
        with suppress(InputError):
            return LogState.begin(log.job, plan_for_pushes(log.job, schema), log.advances, "guessed")
    return log


def _restarted(log: LogState, plan: Plan) -> LogState:
    return LogState.begin(log.job, plan, log.advances)


def _better_plan(early: Plan, types: Provisional, schema: pa.Schema, rows: pa.RecordBatch) -> Plan | None:
    """Return a plan made from the first real rows, if it reads text or keys otherwise than the provisional one."""
    with suppress(InputError):
        plan = plan_for_pushes(early.job, schema if types == "guessed" else early.schema, rows)
        keys = zip(plan.keys, early.keys, strict=True)
        if plan.conventions != early.conventions or any(own.type not in (key.type, pa.null()) for own, key in keys):
            return plan
    return None
