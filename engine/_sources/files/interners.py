"""Decides which interner a column of keys uses for each batch. That changes the speed, and never the result."""

import threading

import pyarrow as pa

from engine._kernels.keys.interning import Interner

MOST_KEYS, MOST_BYTES = 1 << 17, 8 << 20
"""An interner that has reached either is replaced, and its memory goes with the last batch that uses it."""
_LEAST_ROWS_PER_KEY = 2
_FIRST_REST, _LONGEST_REST = 16, 256


class Interners:
    """Holds one column's current interner. If its keys seldom repeated, the next few batches get none."""

    def __init__(self, type: pa.DataType) -> None:
        self._type, self._lock = type, threading.Lock()
        self._current: Interner | None = None
        self._rest, self._next_rest = 0, _FIRST_REST

    def for_batch(self, *, is_required: bool) -> Interner | None:
        with self._lock:
            current = self._current
            if current is not None and (current.count >= MOST_KEYS or current.size >= MOST_BYTES):
                if current.rows < _LEAST_ROWS_PER_KEY * current.count:
                    self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
                self._current = None
            if self._rest and not is_required:
                self._rest -= 1
                return None
            if self._current is None:
                self._current = Interner(self._type)
            return self._current
