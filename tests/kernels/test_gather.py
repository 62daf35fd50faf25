import numpy as np
import pyarrow as pa
import pytest

from engine._arrow.rows import plain
from engine._kernels.base.gather import gather

TEXTS = pa.array(["x" * length for length in (3, 0, 40, 16, 17, 1, 15, 2)])
POSITIONS = np.array([0, 1, 2, 2, 4, 6])


@pytest.mark.parametrize(
    "array",
    [
        *(pa.array(range(8), type) for type in (pa.int32(), pa.uint64(), pa.float32(), pa.timestamp("ms", "UTC"))),
        TEXTS,
        TEXTS.cast(pa.binary()),
        TEXTS.dictionary_encode(),
    ],
    ids=lambda array: str(array.type),
)
def test_it_takes_what_arrow_takes(array):
    taken = gather(array[1:], POSITIONS)
    taken.validate(full=True)
    assert taken.equals(plain(array[1:]).take(POSITIONS))


@pytest.mark.parametrize(
    "array",
    [
        pa.array([1, None] * 4),
        pa.array([True] * 8),
        pa.array([[1]] * 8),
        pa.array([{"a": 1}] * 8),
        pa.DictionaryArray.from_arrays(pa.array([0, 1] * 4, pa.int32()), ["a", None]),
    ],
    ids=lambda array: str(array.type),
)
def test_other_layouts_are_left_to_arrow(array):
    assert gather(array, POSITIONS) is None


@pytest.mark.parametrize("position", [-1, 8])
def test_a_position_outside_the_array(position):
    with pytest.raises(IndexError):
        gather(TEXTS, np.array([position]))
