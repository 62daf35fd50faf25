from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine._arrow.types import Array
from engine._kernels.base.columns import Column
from engine._kernels.watermarks.scanner import Scanner
from engine._kernels.windows.operator import Operator

KEY_GROUPS: int

class Batch:
    marks: NDArray[np.int64] | None
    def __init__(
        self,
        times: Array,
        keys: Sequence[Array] = (),
        lanes: Sequence[Array] = (),
        arrivals: Array | None = None,
        partitions: Array | None = None,
        gaps: Array | None = None,
        edges: tuple[NDArray[np.int64], ...] | None = None,
    ) -> None: ...
    @property
    def rows(self) -> int: ...
    @property
    def times(self) -> Column: ...
    @property
    def keys(self) -> tuple[Column, ...]: ...
    @property
    def lanes(self) -> tuple[Column, ...]: ...
    @property
    def edges(self) -> object: ...
    def number_keys(self) -> bool: ...
    def number_partitions(self) -> bool: ...

def extent(ticks: Array) -> tuple[int, int]: ...
def scan(
    scanner: Scanner, batch: Batch, given: Array | None, start: int = 0, stop: int | None = None
) -> NDArray[np.int64]: ...
def key_groups(batch: Batch) -> NDArray[np.uint16]: ...
def key_hashes(columns: tuple[Array, ...], count: int) -> NDArray[np.uint64]: ...
def route(batch: Batch, shards: int) -> list[NDArray[np.int32]]: ...
def apply(
    operator: Operator, batch: Batch | None, steps: NDArray[np.int64], positions: NDArray[np.int32] | None
) -> bool: ...
