from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_Binary: TypeAlias = tuple[pa.Buffer, pa.Buffer, pa.Buffer]

class MessageCollector:
    count: int
    nbytes: int
    def __init__(self, with_keys: bool, prefix_header: str | None) -> None: ...
    def add(self, messages: list[Any]) -> list[Any]: ...
    def take(self) -> dict[int, tuple[pa.Buffer, pa.Buffer, _Binary | None, _Binary]]: ...

def gather_bytes(
    addresses: NDArray[np.int64], sizes: NDArray[np.int64], order: NDArray[np.int64]
) -> tuple[pa.Buffer, pa.Buffer]: ...
