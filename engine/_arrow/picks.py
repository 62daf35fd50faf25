"""Takes rows from several record batches at once, without concatenating the batches first."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import Int64s, bitmap_of, buffer_of, int64_array, nulls_of, words_array
from engine._arrow.rows import bytes_of, one_batch, take_rows
from engine._arrow.types import INT64, Array, Field
from engine._kernels.base.columns import Column
from engine._kernels.base.interleave import Picks

ROW_BITS = 32
"""A pick is `number << ROW_BITS | row`, where the batches are numbered from 1. The pick 0 gives nulls."""
_BATCH_BYTES = 512
"""About what a batch costs besides its values."""


class HeldBatch:
    """A batch from which rows are taken many times. It keeps the kernels' views of its columns."""

    def __init__(self, rows: pa.RecordBatch) -> None:
        self.rows, self.count, self._columns = rows, rows.num_rows, dict[str, Column]()

    @cached_property
    def value_bytes(self) -> int:
        return bytes_of(self.rows)

    @property
    def nbytes(self) -> int:
        return self.value_bytes + _BATCH_BYTES

    def column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = Column(self.rows.column(name))
        return self._columns[name]


def take_picks(
    batches: Sequence[HeldBatch], picks: Int64s, fields: Sequence[Field], *, are_checked: bool = False
) -> list[Array]:
    """Return the picked rows of these columns, which every batch has. The result shares no memory with the batches.

    If the picks `are_checked`, each is known to lie in a batch.
    """
    if not fields:
        return []
    if len(batches) > 4 + len(picks) // 64:
        # The work for each batch would outweigh that for the rows, so the batches that give none are left out.
        used, numbers = np.unique(np.append(0, picks >> ROW_BITS), return_inverse=True)
        batches = [batches[number - 1] for number in used[1:].tolist()]
        picks = numbers[1:] << ROW_BITS | picks & (1 << ROW_BITS) - 1
    if not batches:
        return [nulls_of(len(picks), each.type) for each in fields]
    kernel = Picks(picks, np.array([each.count for each in batches], np.int64), are_checked)
    taken: dict[str, Any] = {
        each.name: None if each.type.num_fields else kernel.take(each.type, [own.column(each.name) for own in batches])
        for each in fields
    }
    if others := [name for name, values in taken.items() if values is None]:
        taken |= zip(others, take_with_arrow([each.rows.select(others) for each in batches], picks), strict=True)
    return list(taken.values())


def take_with_arrow(batches: Sequence[pa.RecordBatch], picks: Int64s) -> list[Array]:
    """Return the picked rows of all the columns, whatever their types."""
    order = np.argsort(picks >> ROW_BITS, kind="stable")
    stops = np.cumsum(np.bincount(picks >> ROW_BITS, minlength=len(batches) + 1))
    nulls, *shares = np.split(picks[order] & (1 << ROW_BITS) - 1, stops[:-1])
    rows = one_batch([take_rows(batch, int64_array(own)) for batch, own in zip(batches, shares, strict=True)])
    positions = np.empty(len(picks), np.int64)
    positions[order] = np.arange(-len(nulls), len(picks) - len(nulls)).clip(0)
    return take_rows(rows, words_array(INT64, buffer_of(positions), bitmap_of(picks != 0))).columns
