"""The stages that see the results of every key: `fill`, `rank` and `then`. They run on one thread."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array, numbers_of
from engine._arrow.rows import take_table
from engine._errors import InputError
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._run.counts import Size
from engine._run.prepare import Preparer
from engine._run.stages import contract
from engine._run.stages.contract import Chain, Flow, KeyedRows, Stage
from engine._run.stages.fill import Fill
from engine._run.stages.gathering import Delivery, Gathering
from engine._run.stages.results import Narrowing, Rank, comparable, finishing, order_of
from engine._run.stages.shard import Shard, has_tail
from engine._run.steps import NO_STEPS, WATERMARK, Steps, step_to
from engine._sources.contract import Chunk
from engine._spec.formulas import follow_arrival
from engine._spec.options import STAGE_TIME
from engine._spec.quantities import NANOS
from engine._spec.windows import Session

_PREFIX = "then "
_TABLE_BYTES = 1 << 14
"""About what a table costs besides its values."""


class Tail(Chain):
    """With no stages, it hands results on as they come."""

    def __init__(self, plan: Plan, watermark: int = UNSET, clock: int = UNSET) -> None:
        job, stages = plan.job, list[Stage[Any, Any]]()
        if job.fill is not None:
            stages += [Fill(plan, watermark), *finishing(plan)]
        if job.rank is not None:
            stages.append(Rank(plan, job.rank))
        if plan.next is not None:
            stages.append(Then(plan, watermark, clock))
        if stages and plan.narrows:
            stages.append(Narrowing(plan))
        super().__init__(stages)
        self._gathering = Gathering(final=job.emit == "final") if has_tail(plan) else None
        sees_order = plan.next is not None and follow_arrival(plan.next.job.aggregates)
        self._needs_whole_windows = job.fill is not None or job.rank is not None or sees_order

    def results(self, deliveries: Sequence[Delivery], steps: Steps, *, in_parts: bool = False) -> Iterator[pa.Table]:
        """See `Gathering.take`. It takes windows `in_parts` only if no stage could tell."""
        if self._gathering is None:
            return (each.windows for each in deliveries if each.windows is not None)
        flow = self._gathering.take(deliveries, steps, in_parts=in_parts and not self._needs_whole_windows)
        return (flow.rows for flow in self.flows(flow) if flow.rows is not None)

    @property
    def held_bytes(self) -> int:
        """Of results that wait for the rest of their window."""
        return 0 if self._gathering is None else self._gathering.held_bytes

    def causes_of_size(self, open_windows: int) -> dict[str, int]:
        held = "the results of one window, which fill, rank or then take together. Use shorter windows, or having"
        return super().causes_of_size(open_windows) | {held: self.held_bytes}


class Then(Stage[pa.Table, pa.Table]):
    """Feeds results, as rows, to the stages of the next plan.

    None of them is late, so they need no place among the steps. While no window of theirs is due, they are put by,
    since a batch costs much the same whether it has ten rows or a thousand.
    """

    def __init__(self, plan: Plan, watermark: int, clock: int) -> None:
        self._plan, self._latest = plan, step_to(watermark, clock)
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0
        self._start()

    def _start(self) -> None:
        assert self._plan.next is not None
        self._next, self._preparer = self._plan.next, Preparer(self._plan.next)
        ((_, watermark, clock),) = self._translated(self._latest).tolist()
        self._shard, self._tail = Shard(self._next, watermark, clock), Tail(self._next, watermark, clock)
        self._due = UNSET
        """No window of the next stage ends before the watermark of this one reaches it."""

    def _translated(self, steps: Steps) -> Steps:
        """In the ticks of the next stage, whose watermark trails so that no later result is late."""
        timing, times = self._plan.timing, steps[:, WATERMARK:].copy()
        unset, ended = times == UNSET, times == END
        times[:, 0] = timing.expiry(times[:, 0])
        times //= NANOS[timing.bound_unit] // timing.tick
        factor = NANOS[timing.bound_unit] // self._next.timing.tick
        times = times.clip(-(END // factor), (END - 1) // factor) * factor
        times[:, 0] -= isinstance(self._next.job.window, Session)
        times[unset], times[ended] = UNSET, END
        return np.column_stack([np.zeros(len(steps), np.int64), times])

    def _next_due(self, watermark: int) -> int:
        later, timing = self._next, self._plan.timing
        if later.next is not None or isinstance(later.job.window, Session):
            return UNSET
        ends = later.timing.windows_after(watermark)[1]
        return timing.expires_at(int(ends[0]) * later.timing.tick // timing.tick) if len(ends) else END

    def process(self, flow: Flow[pa.Table]) -> Iterator[Flow[pa.Table]]:
        if self._next is not self._plan.next and self._plan.next and self._next.schema != self._plan.next.schema:
            self._start()  # Text shows its zone with its first row, so nothing is lost.
        if flow.rows is not None:
            self._waiting.append(flow.rows)
            self._waiting_bytes += flow.rows.get_total_buffer_size() + _TABLE_BYTES
        self._latest = flow.steps[-1:] if len(flow.steps) else self._latest
        if len(flow.steps) and self._latest[0, WATERMARK] >= self._due:
            self._feed()
            # The step before the end of the input matters to `fill`.
            steps = self._translated(flow.steps if self._next.shows_steps else flow.steps[-2:])
            if (watermark := int(steps[-1, WATERMARK])) > UNSET:
                self._due = self._next_due(watermark)
            for output in self._shard.outputs(None, steps):
                for results in self._tail.results([Delivery(output.windows, output.last)], steps):
                    yield Flow(results, NO_STEPS, False)
        elif self._waiting_bytes >= contract.OUTPUT_BYTES:
            self._feed()
        yield Flow(None, NO_STEPS, flow.last)

    def _feed(self) -> None:
        """Nothing fires, as the watermark stands still."""
        if not self._waiting:
            return
        results, self._waiting, self._waiting_bytes = pa.concat_tables(self._waiting), [], 0
        if self._plan.job.key:
            results = take_table(
                results, order_of([comparable(results, name) for name in ("window_end", *self._plan.job.key)])
            )
        for batch in results.combine_chunks().to_batches():
            ends = batch["window_end"]
            batch = batch.append_column(STAGE_TIME, int64_array(numbers_of(ends, np.int64) - 1, ends.type))
            for prepared in self._preparer.prepare(Chunk(batch)):
                if prepared.verdict is not None and prepared.verdict.fault is not None:
                    raise InputError(f"In a window that then takes, {prepared.verdict.fault.cause}")
                self._shard.apply_whole(KeyedRows(prepared.batch, None), NO_STEPS)

    def parts(self) -> dict[str, Stage[Any, Any]]:
        self._feed()
        return {
            _PREFIX + section: part for chain in (self._shard, self._tail) for section, part in chain.parts().items()
        }

    @property
    def size(self) -> Size:
        return self._shard.size + self._tail.size

    def causes_of_size(self, open_windows: int) -> dict[str, int]:
        count = self.size.open_windows
        return self._shard.causes_of_size(count) | self._tail.causes_of_size(count)
