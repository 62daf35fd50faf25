import numpy as np
from numpy.typing import NDArray

def find_fields(
    text: NDArray[np.uint8], delimiter: int, slots: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...
def gather_fields(
    text: NDArray[np.uint8], spans: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.uint8], bool]: ...
def whole_rows(text: bytes, start: int, delimiter: int) -> tuple[int, bool]: ...
