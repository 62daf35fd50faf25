"""The kernel that compares text with a literal gives Arrow's answers."""

import pyarrow as pa
import pyarrow.compute as pc
from hypothesis import given
from hypothesis import strategies as st

from engine._kernels.text.equality import equal_to
from engine._spec.expressions import parse_expression

texts = st.sampled_from(["", "a", "a\0", "ab", "é", "12345678", "123456789", "123456780", "x" * 15, "x" * 16])


@given(st.lists(texts, min_size=2, max_size=40), texts, st.sampled_from([pa.string(), pa.large_string()]))
def test_against_arrow(values, text, type):
    array = pa.array(values, type)[1:]
    assert equal_to(array, text.encode()) == (None if len(text) > 15 else pc.equal(array, text))


def test_an_expression_over_many_rows():
    kinds = ["view", "viewed", "buy"] * 1000
    for values in (kinds, [*kinds, None]):
        found = parse_expression("kind == 'view'").evaluate(pa.record_batch({"kind": values}))
        assert found.to_pylist() == [value and value == "view" for value in values]
