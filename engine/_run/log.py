"""A source as a job reads it: opened, planned, put in order, and prepared a batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from itertools import chain
from typing import Any, TypeAlias

import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._arrow.columns import column_type, search_fields
from engine._arrow.types import Array
from engine._errors import InputError, JobError
from engine._plan.plan import Plan
from engine._plan.surprises import check_surprises
from engine._plan.timing import time_columns
from engine._plan.widening import WiderTypes, widened_plan
from engine._run.aligned import Aligned
from engine._run.by_arrival import ByArrival
from engine._run.driver import prefetched
from engine._run.job_sources import open_log
from engine._run.outlook import Outlook, changed_input, with_lowest_after
from engine._run.prepare import SAMPLE_ROWS, Prepared, Preparer, made_bytes, rows_to_prepare
from engine._run.program import Part
from engine._run.reading import FittedSource, prepared_batches, type_check_for
from engine._run.repeats import ClockChangeState
from engine._run.resources import Resources
from engine._run.time import follows_topic
from engine._sources.contract import Begun, Chunk, Piece
from engine._spec.options import Options

Planner: TypeAlias = Callable[..., Plan]
"""A function with the arguments of `Plan`."""
_LEAST_SAMPLE, _ROWS_BETWEEN_STOPS = 1 << 10, 1 << 12


def _has_typed_times(job: Options, schema: pa.Schema) -> bool:
    """Whether the schema alone tells how the times are read. Otherwise that may depend on the first rows."""
    return all(
        (path := None if name in job.columns else search_fields(schema, name))
        and pa.types.is_temporal(column_type(schema, path))
        for name in time_columns(job).values()
    )


class Log:
    def __init__(
        self,
        job: Options,
        source: object,
        resources: Resources,
        plan: Plan | None = None,
        planner: Planner = Plan,
        *,
        is_new_run: bool = True,
    ) -> None:
        """A `plan` is that of a run that goes on. Otherwise the first rows are read to make one."""
        self.source, self._resources = open_log(job, source, resources), resources
        self._begun: Iterator[Piece] | None = None
        self._sample: pa.RecordBatch | None = None
        self._planning_rows: int | None = None
        """The most rows that planning may compute at once, if the memory limit asks for fewer than a batch."""
        if plan is None and self.source.schema is not None:
            self._begun = self._read_sample(_has_typed_times(job, self.source.schema))
            if resources.memory_limit is not None:
                self._limit_planning_rows(job, planner)
        self.plan = plan or self.plan_for(job, planner)
        if is_new_run and plan is None and self._sample is not None:
            check_surprises(self.plan, self._sample[: self._planning_rows])
        self.clock_changes: ClockChangeState | None = None
        """The state of ambiguous="infer" after the rows before those that are to be read."""
        self.reordered: Aligned | ByArrival | None = None
        self._set_up_reordering()

    def _set_up_reordering(self) -> None:
        plan = self.plan
        try:
            if plan.job.align is not None:
                self.reordered = Aligned(plan, FittedSource(self.source, plan))
            elif plan.job.order == "arrival":
                self.reordered = ByArrival(plan, FittedSource(self.source, plan), self._resources)
        except WiderTypes as wider:
            self.widen(wider)

    def widen(self, wider: WiderTypes) -> Plan:
        """Plan for the types that later rows need, and read in those from now on."""
        source = self.source
        self.plan = widened_plan(self.plan, wider.schema, wider.sample, declared_text=source.declared_text)
        source.widen(self.plan.schema)
        self._begun = None if source.rereadable and not source.waits else self._begun
        self._set_up_reordering()
        return self.plan

    def widen_again(self, widenings: Iterable[WiderTypes]) -> Plan:
        """Repeat the widenings of an earlier reading, but for those that a checkpoint has kept since."""
        for earlier in widenings:
            # A pass over the times alone has not read the other columns.
            unread = [field for field in self.plan.schema if field.name not in earlier.sample.schema.names]
            sample = earlier.sample
            for field in unread:
                sample = sample.append_column(field, nulls_of(len(sample), field.type))
            while True:
                try:
                    type_check_for(self.plan).fitted(sample)
                    break
                except WiderTypes as wider:
                    self.widen(wider)
        return self.plan

    def _read_sample(self, any_rows_will_do: bool) -> Iterator[Piece]:
        """Read up to the first rows, and return all the pieces. Empty ones stay, so that all passes have the same."""
        pieces, begun = self.source.joined_pieces(), list[Piece]()
        for piece in pieces:
            if piece.excluded and any_rows_will_do:
                begun.append(piece)
                continue
            chunks = piece.chunks()
            first = next((chunk for chunk in chunks if chunk.batch.num_rows), None)
            begun.append(piece if piece.excluded else Begun(chain([] if first is None else [first], chunks), piece))
            if first is not None:
                self._sample = first.batch
                break
        return chain(begun, pieces)

    def _limit_planning_rows(self, job: Options, planner: Planner) -> None:
        """Planning computes the job's columns for a whole batch, so a trial plan first measures how large they are."""
        if self._sample is None or len(self._sample) <= _LEAST_SAMPLE:
            return
        with suppress(InputError, JobError):  # The real plan reports any fault.
            trial = planner(job, self.source.schema, self._sample[:SAMPLE_ROWS], **self._facts)
            fitting = rows_to_prepare(made_bytes(trial, Chunk(self._sample)), len(self._sample))
            if fitting < len(self._sample):
                self._planning_rows = max(fitting, _LEAST_SAMPLE)

    @property
    def _facts(self) -> dict[str, Any]:
        source = self.source
        return {
            "declared_text": source.declared_text,
            "guesses_types": source.guesses_types,
            "from_files": bool(source.files),
        }

    def plan_for(self, job: Options, planner: Planner = Plan) -> Plan:
        """Plan any job whose columns the source was opened with."""
        if self.source.schema is None:
            return Plan.blank(job)
        sample = None if self._sample is None else self._sample[: self._planning_rows]
        whole = self._batches if self.source.rereadable or self._planning_rows else None
        return planner(job, self.source.schema, sample, whole=whole, **self._facts)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        """Yield all the rows that a plan may learn from. Of a log that can be read only once, that is the sample."""
        chunks: Iterable[Chunk] = () if self._sample is None else [Chunk(self._sample)]
        if self.source.rereadable:
            chunks = (chunk for piece in self.source.pieces() for chunk in piece.chunks())
        return (each.batch for chunk in chunks for each in chunk.cut(self._planning_rows))

    def pieces(self) -> Iterator[Piece]:
        begun, self._begun = self._begun, None
        return self.reordered.pieces() if self.reordered else begun or self.source.joined_pieces()

    @property
    def known_partitions(self) -> Array | None:
        if isinstance(self.reordered, Aligned):
            return self.reordered.files
        job = self.plan.job
        return self.source.partitions if follows_topic(job) and job.known_partitions is None else None

    def parts(
        self, plan: Plan, pieces: Iterable[Piece], outlook: Outlook | None = None, most_rows: int | None = None
    ) -> Iterator[Part[Prepared]]:
        """Yield a part for each piece. Nothing is read until its batches are asked for."""
        preparer = Preparer(plan, self.clock_changes, most_rows, has_limit=self._resources.memory_limit is not None)
        before = 0
        size = None if isinstance(self.reordered, Aligned) else self.source.size
        after = None if outlook is None else outlook.lowest_after(plan.timing.tick)
        for number, piece in enumerate(pieces):
            batches = prepared_batches([piece], preparer, number, min(before / size, 1) if size else None)
            yield batches if after is None else with_lowest_after(batches, after.pop(number, {}))
            before += piece.size
        if after:
            raise changed_input()

    def may_read_ahead(self, plan: Plan) -> Callable[[], bool]:
        """Return a test of whether threads may read ahead: not on a live source, nor until text has shown its zone."""
        return lambda: (
            self.source.rereadable and not self.source.waits and plan.decided and plan.job.ambiguous != "infer"
        )

    def prefetched(
        self, plan: Plan, pieces: Iterable[Piece], most_rows: int | None = None
    ) -> AbstractContextManager[Iterator[Prepared]]:
        return prefetched(self.parts(plan, pieces, None, most_rows), self._resources.threads, self.may_read_ahead(plan))

    def look_ahead(self, pieces: Iterable[Piece]) -> Outlook:
        plan = self.plan.for_time_alone()
        # The second pass holds its batches from one stop of this pass to the next, with all that it has computed.
        may_be_wide = self._resources.memory_limit is not None and self.plan.rules.computes
        try:
            with self.prefetched(plan, pieces, _ROWS_BETWEEN_STOPS if may_be_wide else None) as batches:
                return Outlook.of(plan, batches, None if self._resources.spill is None else self._resources.spill_limit)
        except WiderTypes as wider:
            raise WiderTypes(wider.schema, wider.sample) from None  # The run has taken none of these pieces.
