"""The operator that gives a row for each attempt of a key at a series of events."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array, numbers_of, text_array
from engine._arrow.picks import HeldBatch, take_picks
from engine._arrow.rows import empty_batch
from engine._arrow.types import INT64, Array
from engine._errors import InputError, naming_step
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

    `narrowed` leaves out the output's columns that are not wanted, which it then does not keep. When its input ends,
    the clock must be the latest time in the logs, since that tells a timeout from the end of the input.
    """

    holds_time_back = True

    def __init__(
        self,
        source: Source,
        step: EventSequence,
        rows: RowType,
        plan: StagePlanner,
        table: str,
        narrowed: Callable[[RowType], RowType] = lambda rows: rows,
    ) -> None:
        super().__init__(source, [STAGE_TIME, *rows.order.names], table)
        self.step, self.attempts_table = step, f"{table} attempts"
        self.within = END if step.within is None else min(step.within.nanos // rows.tick, END - 1)
        self._of_conditions = plan(conditions_stage(step), rows)
        computed = computed_rows(self._of_conditions, empty_batch(rows.schema))
        for name, condition in self._of_conditions.job.columns.items():
            check_condition(name, condition, computed[name])
        self.key_fields = [rows.columns.field(name) for name in step.key]
        others = [each for each in rows.columns if each.name not in step.key]
        of_steps = [{f"{name}.{each.name}": each for each in others} for name in step.steps]
        fields = [*self.key_fields, pa.field(REACHED, INT64), pa.field(ENDED, pa.string())]
        fields += (source.with_name(name).with_nullable(True) for own in of_steps for name, source in own.items())
        if repeated := [name for name, count in Counter(each.name for each in fields).items() if count > 1]:
            raise InputError(f"The output would have two columns called {repeated[0]!r}. Rename a step or a column.")
        copied = {name: name for name in step.key} | {name: each.name for own in of_steps for name, each in own.items()}
        whole = rows.derived(pa.schema(fields), copied)
        self.output = narrowed(whole) if len(narrowed(whole).schema) else whole.only([REACHED])
        self.saved_schema = whole.only({*self.output.columns.names, *step.key, REACHED} - {ENDED}).schema
        """The schema of open attempts."""
        of_steps[0] |= {each.name: each for each in rows.order}
        saved = set(self.saved_schema.names)
        self.taken = [{name: source for name, source in own.items() if name in saved} for own in of_steps]
        """For each step, the columns of an attempt that come from its row, each with that row's column."""
        self.kept = list(
            dict.fromkeys([STAGE_TIME, *step.key, *(each.name for own in self.taken for each in own.values())])
        )

    def operator(self, context: Context) -> "SequenceOperator":
        return SequenceOperator(self, context)

    def conditions(self, rows: pa.RecordBatch) -> list[Array]:
        with naming_step(self.step_name):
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
            self._start_from(self._loaded.release(END, self.batch_bytes))
        self._attempts.advance(watermark)
        yield from self._batches(self._attempts.take_ended(), self._node.output.schema)
        self._free()

    def _open_attempts(self) -> Iterator[pa.RecordBatch]:
        return self._batches(self._attempts.open_numbers(), self._node.saved_schema)

    def _batches(self, numbers: NDArray[np.uint32], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Yield a row for each of these attempts, in batches of a bounded size."""
        row_bytes = 16 + len(self._node.taken) * self._stored_bytes // max(self._stored_rows, 1)
        parts = min(-(-len(numbers) * row_bytes // self.batch_bytes), len(numbers))
        for part in np.array_split(numbers, parts) if parts else []:
            columns = self._columns(part, schema)
            yield pa.RecordBatch.from_arrays([columns[name] for name in schema.names], schema=schema)

    def _columns(self, numbers: NDArray[np.uint32], schema: pa.Schema) -> dict[str, Array]:
        node, names, columns = self._node, set(schema.names), dict[str, Array]()
        starts, reached, endings, picks = self._attempts.describe(numbers, self._dropped)
        # The copies let go of the picks, which share their memory.
        if REACHED in names:
            columns[REACHED] = int64_array(reached.copy())
        if STAGE_TIME in names:
            columns[STAGE_TIME] = int64_array(starts.copy(), node.output.time_type)
        if ENDED in names:
            columns[ENDED] = self._ending_texts(endings, starts)
        # The key comes from the attempt's latest row, which is the likeliest to be in the cache.
        groups = [*enumerate(node.taken), (0, {each.name: each for each in node.key_fields})]
        for (step, sources), own in zip(groups, picks, strict=True):
            wanted = {name: source for name, source in sources.items() if name in names}
            batches = [each.steps[step] for each in self._stored]
            columns |= zip(wanted, take_picks(batches, own, list(wanted.values())), strict=True)
        return columns

    def _ending_texts(self, endings: Int64s, starts: Int64s) -> Array:
        (watermark, latest), within = self.reached, self._node.within
        if watermark == END:
            # An attempt has timed out only if some row of the logs lies past its deadline.
            first_open = UNSET if within == END else max(latest - within, UNSET)
            endings = np.where((endings == Ending.EXPIRED) & (starts >= first_open), int(Ending.OPEN), endings)
        return gather(_ENDINGS, endings) or _ENDINGS[:0]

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
            columns[0] |= {name: rows[name] for name in (STAGE_TIME, *node.step.key)}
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
