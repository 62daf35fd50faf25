"""Buckets give their results one after another, and the stages that see every key need them in one order."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import int64_array
from engine._arrow.blocks import SavedBlock
from engine._arrow.rows import bytes_of, take_table
from engine._plan.plan import Plan
from engine._plan.timing import END
from engine._run.spill.folder import Scratch
from engine._run.stages import contract
from engine._run.stages.gathering import emit_order

_BLOCKS_IN_OUTPUT = 32
"""A block of every queue may be in memory at once."""


class Queues:
    """Each is in the order of `emit_order`. Where two share a key, the one with the lower number came first."""

    def __init__(self, plan: Plan, scratch: Scratch) -> None:
        self._final, self._writer = plan.job.emit == "final", scratch.writer()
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
                yield from [due] if due.num_rows else ()
            held.append(pa.Table.from_batches([block.batch()]))
            size += block.size
        yield from [self._up_to((END, END), held)[0]] if held else ()

    def _up_to(self, turn: tuple[int, int], held: list[pa.Table]) -> tuple[pa.Table, pa.Table]:
        """In order: those whose turn is not after this one, and the rest."""
        results = pa.concat_tables(held)
        watermarks, ends, _ = emit_order(results, final=self._final)
        count = int(np.count_nonzero((watermarks < turn[0]) | ((watermarks == turn[0]) & (ends <= turn[1]))))
        results = take_table(results, int64_array(np.lexsort((ends, watermarks))))
        return results[:count], results[count:]

    def close(self) -> None:
        self._writer.close()
