import numpy as np
from numpy.typing import NDArray

UNREADABLE: int
ZONELESS: int
INSTANT: int
NAMED: int
NO_ORDER: int
MONTH_FIRST: int
DAY_FIRST: int
DAY_FIRST_ANY_YEAR: int

def parse_times(
    offsets: NDArray[np.int32] | NDArray[np.int64],
    text: NDArray[np.uint8],
    pattern: bytes | None,
    digits: int,
    number_digits: int,
    order: int,
) -> tuple[NDArray[np.int64], NDArray[np.uint8], NDArray[np.int64]]: ...
def parse_literal(literal: bytes) -> tuple[int, bool, bytes | None] | None: ...
