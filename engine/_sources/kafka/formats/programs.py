"""What the decoders of Avro and Protobuf share: the tables that their kernels walk, and the wrapping of buffers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import buffer_of, view_of
from engine._arrow.types import Array
from engine._sources.kafka.fetching import value_starts

Buffers: TypeAlias = Sequence[Sequence[pa.Buffer]]
"""The buffers that a kernel has filled for each node."""
Build: TypeAlias = Callable[[Buffers, int], Array]
"""Makes an array of so many values."""
_MOST_NODES = 100_000
"""A named type gets nodes at each of its uses, so a small schema can ask for very many."""


class Program:
    """A table of nodes, and a list of links in which each node's children are adjacent."""

    def __init__(self, split: Callable[..., Buffers]) -> None:
        self._split, self._nodes, self._links = split, list[Sequence[int]](), [0]
        self._tables: tuple[Any, Any] | None = None

    def _add_node(self, *words: int) -> int:
        if len(self._nodes) >= _MOST_NODES:
            raise ValueError(f"it has over {_MOST_NODES:,} fields.")
        self._nodes.append(words)
        return len(self._nodes) - 1

    def _linked(self, children: Sequence[int]) -> tuple[int, int]:
        """Add these children to the links, and return their place and their number."""
        self._links += children
        return len(self._links) - len(children), len(children)

    def run(self, root: int, payloads: Array) -> Buffers:
        """Split the payloads. No node may be added after the first call."""
        self._tables = self._tables or (np.array(self._nodes, np.int64), np.array(self._links, np.int64))
        data = view_of(payloads.buffers()[2] or b"\0", np.uint8)
        return self._split(*self._tables, root, value_starts(payloads), data)


def array_of(numbers: Any, type: pa.DataType) -> Array:
    """Wrap a NumPy array or a buffer whose bytes are the values of a type of fixed width."""
    data = buffer_of(numbers)
    return pa.Array.from_buffers(type, data.size // type.byte_width, [None, data])


def offsets_from(ends: Any) -> Any:
    return array_of(np.concatenate([np.zeros(1, np.int32), view_of(ends, np.int32)]), pa.int32())


def binary_from(data: pa.Buffer, ends: pa.Buffer) -> Array:
    offsets = offsets_from(ends)
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, [None, offsets.buffers()[1], data])
