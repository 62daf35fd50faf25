"""Merges the results of buckets, which come one after another, into one order for a segment that sees every key."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array
from engine._arrow.blocks import SavedBlock
from engine._arrow.rows import bytes_of, take_table
from engine._graph import contract
from engine._graph.order import emit_order
from engine._plan.timing import END
from engine._run.scratch import Scratch

_BLOCKS_IN_OUTPUT = 32
"""A block of every queue may be in memory at once."""


class Queues:
    """Queues of results on disk, each in `emit_order`. Where two share a key, the lower number came first."""

    def __init__(self, final: bool, scratch: Scratch) -> None:
        self._final, self._writer = final, scratch.writer()
        self._queues = defaultdict[int, list[tuple[tuple[int, int], int, SavedBlock]]](list)

    def add(self, queue: int, results: pa.Table) -> None:
        rows = max(results.num_rows * contract.OUTPUT_BYTES // _BLOCKS_IN_OUTPUT // max(bytes_of(results), 1), 1)
        for batch in results.combine_chunks().to_batches(rows):
            watermarks, ends, _ = emit_order(pa.Table.from_batches([batch[:1]]), final=self._final)
            self._queues[queue].append(((int(watermarks[0]), int(ends[0])), queue, self._writer.add(batch)))

    def merged(self) -> Iterator[pa.Table]:
        held, size = list[pa.Table](), 0
        for turn, _, block in heapq.merge(*self._queues.values(), key=lambda each: each[:2]):
            if size >= contract.OUTPUT_BYTES:
                due, rest = self._up_to(turn, held)
                held, size = [rest], 0
                if due.num_rows:
                    yield due
            held.append(pa.Table.from_batches([block.batch()]))
            size += block.size
        if held:
            yield self._up_to((END, END), held)[0]

    def _up_to(self, turn: tuple[int, int], held: list[pa.Table]) -> tuple[pa.Table, pa.Table]:
        """Sort the results, and split them into those whose turn is not after this one and the rest."""
        results = pa.concat_tables(held)
        watermarks, ends, _ = emit_order(results, final=self._final)
        count = int(np.count_nonzero((watermarks < turn[0]) | ((watermarks == turn[0]) & (ends <= turn[1]))))
        results = take_table(results, int64_array(np.lexsort((ends, watermarks))))
        return results[:count], results[count:]

    def close(self) -> None:
        self._writer.close()
