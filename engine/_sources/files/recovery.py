"""Finds unread rows in compacted files, once a vacuum has removed the files that held them alone.

The log still has the statistics of the removed files. Every unread row lies within the bounds of its old file, so if
the compacted files have no more rows within those bounds than the old files had, these are exactly the unread rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.types import is_text
from engine._sources.contract import Needs
from engine._sources.files.merging import conformed, table_columns
from engine._sources.files.parquet import ParquetFile
from engine._sources.files.projection import Projections
from engine._sources.locations import Location
from engine._sources.tables.history import ColumnBounds

_Statistics: TypeAlias = tuple[int | None, Mapping[str, ColumnBounds]]


def narrowed_to(holders: Sequence[Location], originals: Sequence[_Statistics]) -> list[Location] | None:
    """Mark all rows of `holders` as deleted except those of the originals, or return None if that is ambiguous.

    `holders` are the compacted files. `originals` gives the row count and column bounds of each removed file.
    """
    if not all(rows is not None and bounds for rows, bounds in originals):
        return None
    needs = Needs(tuple(dict.fromkeys(name for _, bounds in originals for name in bounds)))
    projections, narrowed, found = Projections(needs), [], 0
    for holder in holders:
        assert holder.member is not None
        whole = replace(holder, member=replace(holder.member, deleted=np.empty(0, np.int64)))
        pieces, schema = ParquetFile(whole, projections).pieces(), table_columns(whole, needs)
        batches = (chunk.batch for piece in pieces for chunk in conformed(piece, whole, schema))
        within = np.concatenate([np.empty(0, bool), *(_within_any_original(batch, originals) for batch in batches)])
        within[holder.member.deleted] = False
        found += int(within.sum())
        if within.any():
            narrowed.append(replace(holder, member=replace(holder.member, deleted=np.flatnonzero(~within))))
    return narrowed if found == sum(rows or 0 for rows, _ in originals) else None


def _within_any_original(batch: pa.RecordBatch, originals: Sequence[_Statistics]) -> NDArray[np.bool_]:
    found = np.zeros(batch.num_rows, bool)
    for _, bounds in originals:
        within = ~found
        for name, each in bounds.items():
            if within.any():
                within &= _within_bounds(batch[name], each)
        found |= within
    return found


def _within_bounds(values: Any, bounds: ColumnBounds) -> NDArray[np.bool_]:
    low, high = (pa.scalar(each, values.type) for each in bounds[:2])
    # Writers cut text short, and some append a high character. NaN fails both comparisons, and so stays in.
    heads = pc.utf8_slice_codeunits(values, 0, len(bounds.high)) if is_text(values.type) else values
    outside = pc.or_(pc.less(values, low), pc.greater(heads, high))
    return ~np.asarray(outside.fill_null(not bounds.may_have_nulls))
