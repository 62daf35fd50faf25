"""Puts the results of all shards in one order, for the stages that must see every key."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import Int64s, int64_array, numbers_of, validity
from engine._arrow.rows import bytes_of, take_table, whole_column
from engine._arrow.types import INT64
from engine._kernels.windows.operator import Firing
from engine._plan.outputs import FIRINGS
from engine._plan.timing import END, UNSET
from engine._run.stages.contract import Flow
from engine._run.steps import NO_STEPS, WATERMARK, Steps


class Delivery(NamedTuple):
    """The next results of one shard."""

    windows: pa.Table | None
    last: bool
    """No more come of this batch."""


class EmitOrder(NamedTuple):
    """Every shard emits in the order of these two. Final results all have the same first, and are on time."""

    watermarks: Int64s
    ends: Int64s
    """END for a result that is not on time: it follows those that are."""
    firings: Int64s


def emit_order(results: pa.Table, *, final: bool) -> EmitOrder:
    ends = numbers_of(whole_column(results, "window_end"), np.int64)
    if final:
        return EmitOrder(np.full(len(ends), UNSET), ends, np.full(len(ends), Firing.ON_TIME))
    firings = numbers_of(pc.index_in(whole_column(results, "_firing").cast(pa.string()), FIRINGS).cast(INT64), np.int64)
    on_time, shown = firings == Firing.ON_TIME, whole_column(results, "_watermark")
    watermarks = np.where(validity(shown), numbers_of(shown, np.int64), np.where(on_time, END, UNSET))
    return EmitOrder(watermarks, np.where(on_time, ends, END), firings)


class Gathering:
    """Its flows hold whole windows in order, and each step comes with or after the results that it fired.

    It holds nothing between batches.
    """

    def __init__(self, *, final: bool) -> None:
        self._final = final
        self._held: list[pa.Table] = []
        self._reached: dict[int, tuple[int, int]] = {}
        """The turn of the latest result of each shard that has more to give."""
        self._released = (UNSET, UNSET)
        self._steps_given = 0

    @property
    def held_bytes(self) -> int:
        return sum(map(bytes_of, self._held))

    def take(self, deliveries: Sequence[Delivery], steps: Steps, *, in_parts: bool = False) -> Flow[pa.Table]:
        """Given the next delivery of every shard, and all the steps of the batch.

        With `in_parts`, the final results of one window may come in several flows.
        """
        for shard, (windows, last) in enumerate(deliveries):
            self._held += () if windows is None else [windows]
            if last:
                self._reached.pop(shard, None)
            elif windows is None:
                self._reached.setdefault(shard, (UNSET, UNSET))
            else:
                watermarks, ends, _ = emit_order(windows[-1:], final=self._final)
                self._reached[shard] = int(watermarks[0]), int(ends[0])
        given = self._steps_given
        if not self._reached:
            self._released, self._steps_given = (UNSET, UNSET), 0
            return Flow(self._release(None), steps[given:])
        frontier = min(self._reached.values())
        if in_parts and self._final:
            return Flow(self._release((frontier[0], frontier[1] + 1)), NO_STEPS, False)
        if frontier == self._released:
            return Flow(None, NO_STEPS, False)
        self._released = frontier
        if not self._final:
            self._steps_given = int(
                np.searchsorted(steps[:, WATERMARK], frontier[0], "right" if frontier[1] == END else "left")
            )
        return Flow(self._release(frontier), steps[given : self._steps_given], False)

    def _release(self, frontier: tuple[int, int] | None) -> pa.Table | None:
        """Those whose turn is before this one."""
        held, self._held = self._held, []
        if not held or (len(held) == 1 and frontier is None):
            return held[0] if held else None
        results = pa.concat_tables(held)
        watermarks, ends, _ = emit_order(results, final=self._final)
        if (np.diff(watermarks) != 0).any() or (ends[1:] < ends[:-1]).any():
            order = np.argsort(ends, kind="stable") if self._final else np.lexsort((ends, watermarks))
            results, watermarks, ends = take_table(results, int64_array(order)), watermarks[order], ends[order]
        if frontier is None:
            return results
        count = int(np.count_nonzero((watermarks < frontier[0]) | ((watermarks == frontier[0]) & (ends < frontier[1]))))
        self._held = [results[count:]] if count < len(ends) else []
        return results[:count] if count else None
