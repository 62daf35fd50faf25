from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._kernels.watermarks.scanner import Scanner
from engine._kernels.windows.operator import Operator

KEY_GROUPS: int

class Batch:
    def __init__(
        self,
        times: pa.Array,
        keys: Sequence[pa.Array] = (),
        lanes: Sequence[pa.Array] = (),
        arrivals: pa.Array | None = None,
        partitions: pa.Array | None = None,
        given: pa.Array | None = None,
        gaps: pa.Array | None = None,
        edges: tuple[NDArray[np.int64], NDArray[np.int64]] | None = None,
    ) -> None: ...
    @property
    def rows(self) -> int: ...
    def number_keys(self) -> bool: ...
    def number_partitions(self) -> bool: ...

def extent(ticks: pa.Array) -> tuple[int, int]: ...
def scan(scanner: Scanner, batch: Batch) -> NDArray[np.int64]: ...
def key_groups(batch: Batch) -> NDArray[np.uint16]: ...
def route(batch: Batch, shards: int) -> list[NDArray[np.int32]]: ...
def apply(
    operator: Operator, batch: Batch | None, steps: NDArray[np.int64], positions: NDArray[np.int32] | None
) -> None: ...
