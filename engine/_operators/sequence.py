"""The operator that gives a row for each attempt of a key at a series of events."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array, numbers_of, text_array
from engine._arrow.picks import HeldBatch, take_picks
from engine._arrow.rows import empty_batch
from engine._arrow.types import INT64, Array, Field
from engine._errors import InputError
from engine._graph import contract
from engine._graph.contract import Context
from engine._graph.growth import Forecast
from engine._graph.node import Source
from engine._graph.row_type import RowType, StagePlanner
from engine._graph.tables import StateTable, TableRows
from engine._kernels.base.gather import gather
from engine._kernels.stages.attempts import Attempts, Ending
from engine._operators.sort import Sort, SortNode
from engine._operators.time_buffer import TimeBuffer
from engine._plan.ordered_steps import computed_rows, conditions_stage
from engine._plan.outputs import check_condition
from engine._plan.timing import END, UNSET
from engine._run.counts import Size
from engine._run.steps import WATERMARK, Moment, Steps
from engine._spec.options import STAGE_TIME
from engine._spec.sequences import ENDED, REACHED, EventSequence

_ENDINGS = text_array("end_of_input", "complete", "unless", "timeout")
"""The texts of `_ended`, by `Ending`. An attempt that is open when the input ends has the first."""
_SPARE_ROWS, _SPARE_BATCHES = 64, 16


class SequenceNode(SortNode):
    """Takes `CarriedRows` of the type `rows`, and gives tables of the type `output`.

    Of the steps' columns, it keeps only those that are `wanted`. When its input ends, the clock must be the latest time
    in the logs, since that tells a timeout from the end of the input.
    """

    def __init__(
        self,
        source: Source,
        step: EventSequence,
        rows: RowType,
        plan: StagePlanner,
        table: str,
        wanted: Collection[str] | None = None,
    ) -> None:
        super().__init__(source, [STAGE_TIME, *rows.order.names], table)
        self.step, self.attempts_table = step, f"{table} attempts"
        self.within = END if step.within is None else min(step.within.nanos // rows.tick, END - 1)
        self._of_conditions = plan(conditions_stage(step), rows)
        computed = computed_rows(self._of_conditions, empty_batch(rows.schema))
        for name, condition in self._of_conditions.job.columns.items():
            check_condition(name, condition, computed[name])
        key = [rows.columns.field(name) for name in step.key]
        own = [_step_columns(name, rows, step.key, wanted) for name in step.steps]
        fields = [*key, pa.field(REACHED, INT64), pa.field(ENDED, pa.string())]
        fields += (pa.field(name, source.type) for columns in own for name, source in columns.items())
        if repeated := [name for name, count in Counter(each.name for each in fields).items() if count > 1]:
            raise InputError(f"The output would have two columns called {repeated[0]!r}. Rename a step or a column.")
        hidden = [rows.schema.field(name) for name in self.sorted_by]
        self.taken: list[dict[str, Field]] = [{each.name: each for each in (*key, *hidden)} | own[0], *own[1:]]
        """For each step, the output's columns that come from its row, each with that row's column."""
        copied = {name: source.name for columns in self.taken for name, source in columns.items()}
        self.kept = list(dict.fromkeys(copied.values()))
        self.output = rows.derived(pa.schema(fields), copied)
        self.saved_schema = self.output.schema.remove(len(key) + 1)
        """The schema of open attempts, which is that of the output without `_ended`."""

    def operator(self, context: Context) -> "SequenceOperator":
        return SequenceOperator(self, context)

    def conditions(self, rows: pa.RecordBatch) -> list[Array]:
        computed = computed_rows(self._of_conditions, rows)
        truths = (computed[name].cast(pa.bool_()) for name in self._of_conditions.job.columns)
        return [each.fill_null(False) if each.null_count else each for each in truths]

    def output_steps(self, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        held = steps.copy()
        held[:, WATERMARK] = np.minimum(steps[:, WATERMARK], hold)
        return held

    def own_tables(self) -> Mapping[str, StateTable]:
        return {
            self.attempts_table: StateTable(self.saved_schema, set(self.saved_schema.names) - {STAGE_TIME, REACHED})
        }

    def measure(self, table: str, rows: pa.RecordBatch) -> Size:
        return Size(hold=int(_times_of(rows).min(initial=END)) if table == self.attempts_table else END)

    def forecast(self) -> Forecast:
        return Forecast(96 + 16 * len(self.step.steps))


def _step_columns(step: str, rows: RowType, key: Sequence[str], wanted: Collection[str] | None) -> dict[str, Field]:
    """Return the columns of one step, by their names in the output. A wanted name may be that of a nested field."""
    columns = {f"{step}.{each.name}": each for each in rows.columns if each.name not in key}
    if wanted is None:
        return columns
    return {name: each for name, each in columns.items() if any(f"{own}.".startswith(f"{name}.") for own in wanted)}


def _times_of(rows: pa.RecordBatch) -> Int64s:
    return numbers_of(rows[STAGE_TIME], np.int64)


class _Stored(NamedTuple):
    """Rows that attempts refer to."""

    steps: Sequence[HeldBatch]
    """The batch from which each step's rows are taken."""
    latest: int
    """No attempt that started after this time refers to them."""
    nbytes: int


class SequenceOperator(Sort):
    """Keeps whole batches, which go once every attempt that may refer to them has ended.

    If few attempts stay open among many rows, those are copied into a new kernel with batches of their own.
    """

    def __init__(self, node: SequenceNode, context: Context) -> None:
        super().__init__(node, context)
        self._node = node
        self._loaded = TimeBuffer(node.saved_schema, node.sorted_by)
        """Dumped attempts, which must be put in order before the kernel takes them."""
        self._clear()

    def _clear(self) -> None:
        node = self._node
        sizes = [each.size for each in node.edge().keys]
        self._attempts = Attempts(sizes, len(node.step.steps), node.within, node.step.overlap)
        self._stored: list[_Stored] = []
        self._dropped = self._stored_rows = self._stored_bytes = 0
        self._most_batches = _SPARE_BATCHES

    def _store(self, steps: Sequence[HeldBatch], latest: int, nbytes: int) -> int:
        """Keep a batch, and return its number."""
        self._stored.append(_Stored(steps, latest, nbytes))
        self._stored_rows += steps[0].count
        self._stored_bytes += nbytes
        return self._dropped + len(self._stored)

    def take(self, rows: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        node, times, conditions = self._node, _times_of(rows), self._node.conditions(rows)
        # The attempts that these rows end come out with the next ones, or with those that the watermark ends.
        yield from self.advance(int(times[0]))
        batch = HeldBatch(rows.select(node.kept))
        number = self._store([batch] * len(node.taken), int(times[-1]), batch.nbytes)
        self._attempts.take_rows(node.edge().keys_of(rows).keys, times, conditions, number)

    def advance(self, watermark: int) -> Iterator[pa.RecordBatch]:
        if self._loaded.nbytes:
            for rows in self._open_attempts():
                self._loaded.add(rows)
            self._start_from(self._loaded.release(END))
        self._attempts.advance(watermark)
        for columns, endings in self._described(self._attempts.take_ended()):
            columns[ENDED] = self._ending_texts(endings, numbers_of(columns[STAGE_TIME], np.int64))
            yield _batch_of(columns, self._node.output.schema)
        self._free()

    def _ending_texts(self, endings: Int64s, starts: Int64s) -> Array:
        (watermark, latest), within = self.reached, self._node.within
        if watermark == END:
            # An attempt has timed out only if some row of the logs lies past its deadline.
            first_open = UNSET if within == END else max(latest - within, UNSET)
            endings = np.where((endings == Ending.EXPIRED) & (starts >= first_open), int(Ending.OPEN), endings)
        return gather(_ENDINGS, endings) or _ENDINGS[:0]

    def _described(self, numbers: NDArray[np.uint32]) -> Iterator[tuple[dict[str, Array], Int64s]]:
        """Yield the columns of these attempts but for `_ended`, and their endings, in parts of a bounded size."""
        taken = self._node.taken
        row_bytes = 16 + len(taken) * self._stored_bytes // max(self._stored_rows, 1)
        parts = -(-len(numbers) * row_bytes // (2 * contract.OUTPUT_BYTES))
        for part in np.array_split(numbers, min(parts, len(numbers))) if parts else ():
            reached, endings, picks = self._attempts.describe(part, self._dropped)
            columns = {REACHED: int64_array(reached.copy())}
            for step, sources in enumerate(taken):
                batches, fields = [each.steps[step] for each in self._stored], list(dict.fromkeys(sources.values()))
                values = dict(zip(fields, take_picks(batches, picks[step], fields), strict=True))
                columns |= {name: values[source] for name, source in sources.items()}
            yield columns, endings

    def _open_attempts(self) -> Iterator[pa.RecordBatch]:
        described = self._described(self._attempts.open_numbers())
        return (_batch_of(columns, self._node.saved_schema) for columns, _ in described)

    def _free(self) -> None:
        attempts, earliest, count = self._attempts, self._attempts.earliest, 0
        while count < len(self._stored) and self._stored[count].latest < earliest:
            self._stored_rows -= self._stored[count].steps[0].count
            self._stored_bytes -= self._stored[count].nbytes
            count += 1
        del self._stored[:count]
        self._dropped += count
        attempts.drop_ended()
        # Each of these limits is reached only after work in proportion to the attempts that are copied.
        if (
            max(self._stored_rows, 2 * attempts.key_count) > 8 * attempts.open + _SPARE_ROWS
            or len(self._stored) > attempts.open // 256 + self._most_batches
            or attempts.state_bytes > 4096 * (attempts.open + _SPARE_ROWS)
            or max(attempts.count, self._dropped) > 1 << 30
        ):
            self._start_from(list(self._open_attempts()))

    def _start_from(self, attempts: Iterable[pa.RecordBatch]) -> None:
        """Replace the kernel and the stored rows by these open attempts, which come in the order of their starts."""
        node = self._node
        self._clear()
        for rows in attempts:
            columns = [{source.name: rows[name] for name, source in sources.items()} for sources in node.taken]
            times, reached = _times_of(rows), numbers_of(rows[REACHED], np.int64)
            steps = [HeldBatch(pa.record_batch(each)) for each in columns]
            number = self._store(steps, int(times[-1]), HeldBatch(rows).nbytes)
            self._attempts.load(node.edge().keys_of(rows).keys, times, reached, number)
        self._most_batches += len(self._stored)

    @property
    def own_size(self) -> Size:
        state_bytes = self._attempts.state_bytes + self._stored_bytes + self._loaded.nbytes
        return Size(0, state_bytes, hold=min(self._attempts.earliest, self._loaded.lowest))

    def large_parts(self, whole: Size) -> dict[str, int]:
        cause = "the open attempts of a sequence. Use a shorter within, overlap=False, or select fewer columns"
        # The attempts are named if they take more than half of the whole.
        return {cause: 2 * self.own_size.state_bytes}

    def dump(self) -> Iterator[TableRows]:
        yield from super().dump()
        yield from ((self._node.attempts_table, rows) for rows in (*self._loaded.dump(), *self._open_attempts()))

    def load(self, table: str, rows: pa.RecordBatch) -> None:
        if table == self._node.attempts_table:
            self._loaded.add(rows)
        else:
            super().load(table, rows)


def _batch_of(columns: Mapping[str, Array], schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([columns[name] for name in schema.names], schema=schema)
