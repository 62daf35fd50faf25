"""Allocates NumPy arrays from Arrow's pool, which reuses its pages and so avoids page faults."""

from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Number = TypeVar("Number", bound=np.generic)


def pooled(count: int, dtype: type[Number]) -> NDArray[Number]:
    """Return an uninitialized array."""
    buffer: Any = pa.allocate_buffer(np.dtype(dtype).itemsize * (count + 1))
    return np.frombuffer(buffer, dtype, count)
