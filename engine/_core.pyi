from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine._arrow.types import Array
from engine._kernels.watermarks.scanner import Scanner
from engine._kernels.windows.operator import Operator

KEY_GROUPS: int

class Batch:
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
    def number_keys(self) -> bool: ...
    def number_partitions(self) -> bool: ...

def extent(ticks: Array) -> tuple[int, int]: ...
def scan(scanner: Scanner, batch: Batch, given: Array | None) -> NDArray[np.int64]: ...
def key_groups(batch: Batch) -> NDArray[np.uint16]: ...
def route(batch: Batch, shards: int) -> list[NDArray[np.int32]]: ...
def apply(
    operator: Operator, batch: Batch | None, steps: NDArray[np.int64], positions: NDArray[np.int32] | None
) -> bool: ...
