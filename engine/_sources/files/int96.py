"""Rejects rows whose legacy INT96 time lies outside the range of a timestamp."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.rows import take_rows
from engine._sources.contract import Chunk


class Int96Check:
    """Finds INT96 times that wrap even in microseconds, by reading them in milliseconds too."""

    def __init__(self, fine: Iterator[pa.RecordBatch], coarse: Iterator[pa.RecordBatch]) -> None:
        self._pairs = zip(fine, coarse, strict=True)
        self._wrapped = np.zeros(0, np.bool_)

    def apply(self, batch: pa.RecordBatch, file: str | None) -> Chunk:
        """Return the next batch as a chunk, in which the rows with a wrapped time are null and `broken`."""
        while len(self._wrapped) < len(batch):
            self._wrapped = np.concatenate([self._wrapped, self._wrapped_rows(*next(self._pairs))])
        wrapped, self._wrapped = np.split(self._wrapped, [len(batch)])
        if wrapped.any():
            batch = take_rows(batch, pa.array(np.arange(len(batch)), mask=wrapped))
        reason = "An INT96 time lies outside the range of a timestamp."
        return Chunk(batch, file, dict.fromkeys(np.flatnonzero(wrapped).tolist(), reason))

    def _wrapped_rows(self, fine: Any, coarse: Any) -> Any:
        if isinstance(fine, pa.RecordBatch):
            fine, coarse = fine.to_struct_array(), coarse.to_struct_array()
        if pa.types.is_struct(fine.type):
            return np.any(
                [self._wrapped_rows(*pair) for pair in zip(fine.flatten(), coarse.flatten(), strict=True)], axis=0
            )
        if not pa.types.is_timestamp(fine.type):
            return np.zeros(len(fine), np.bool_)
        as_ms = [
            pc.fill_null(times.view(pa.int64()), 0).to_numpy() / (1000 if times.type.unit == "us" else 1)  # type: ignore[type-var, union-attr]
            for times in (fine, coarse)
        ]
        return np.abs(as_ms[0] - as_ms[1]) > 1000
