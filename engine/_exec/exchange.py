"""Merges the output of a keyed segment's shards into one stream of messages, for the segment that sees all rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array
from engine._arrow.rows import bytes_of, take_table
from engine._exec.shard import Output
from engine._graph.contract import Message
from engine._graph.order import ResultOrder, emit_order
from engine._plan.timing import END, UNSET
from engine._run.steps import NO_STEPS, WATERMARK, Steps


class Exchange:
    """Passes rows on as they come, and the steps of a batch after them all."""

    @property
    def held_bytes(self) -> int:
        return 0

    def take(self, outputs: Sequence[Output], steps: Steps, *, in_parts: bool) -> Iterator[Message[pa.Table]]:
        """Take the next output of every shard. `steps` are all those of the batch."""
        yield from (Message(output.rows, NO_STEPS) for output in outputs if output.rows is not None)
        if all(output.last for output in outputs):
            yield Message(None, steps)


class OrderedExchange(Exchange):
    """Passes on whole windows in order, and each step with or after the results that it fired.

    It holds nothing between batches.
    """

    def __init__(self, order: ResultOrder) -> None:
        self._final, self._whole_windows = order
        self._held: list[pa.Table] = []
        self._reached: dict[int, tuple[int, int]] = {}
        """The place in `emit_order` of the latest result of each shard that has more to give."""
        self._released = (UNSET, UNSET)
        self._steps_given = 0

    @property
    def held_bytes(self) -> int:
        return sum(map(bytes_of, self._held))

    def take(self, outputs: Sequence[Output], steps: Steps, *, in_parts: bool) -> Iterator[Message[pa.Table]]:
        """Take the shards' next outputs. `in_parts` lets a window's final results be split if no node could tell."""
        for shard, output in enumerate(outputs):
            if output.rows is not None:
                self._held.append(output.rows)
            if output.last:
                self._reached.pop(shard, None)
            elif output.rows is None:
                self._reached.setdefault(shard, (UNSET, UNSET))
            else:
                watermarks, ends, _ = emit_order(output.rows[-1:], final=self._final)
                self._reached[shard] = int(watermarks[0]), int(ends[0])
        given, frontier = self._steps_given, min(self._reached.values(), default=None)
        if frontier is None:
            self._released, self._steps_given = (UNSET, UNSET), 0
            yield Message(self._release(None), steps[given:])
        elif in_parts and self._final and not self._whole_windows:
            yield Message(self._release((frontier[0], frontier[1] + 1)), NO_STEPS)
        elif frontier != self._released:
            self._released = frontier
            if not self._final:
                side: Any = "right" if frontier[1] == END else "left"
                self._steps_given = int(np.searchsorted(steps[:, WATERMARK], frontier[0], side))
            yield Message(self._release(frontier), steps[given : self._steps_given])

    def _release(self, frontier: tuple[int, int] | None) -> pa.Table | None:
        """Return the held results that come before this place in `emit_order`, or all of them."""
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
