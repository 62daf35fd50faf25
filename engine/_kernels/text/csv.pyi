from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

NONE: int
BACKSLASH_QUOTE: int

def find_fields(
    text: NDArray[np.uint8], dialect: Mapping[str, int], slots: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...
def gather_fields(
    text: NDArray[np.uint8], dialect: Mapping[str, int], spans: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.uint8], bool]: ...
def whole_rows(text: bytes, start: int, dialect: Mapping[str, int]) -> tuple[int, bool]: ...
