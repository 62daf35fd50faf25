"""No row group is skipped on bounds that its writer compared as signed bytes or signed integers."""

import tempfile
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Job
from engine._sources.files.statistics import spans_of
from tests.effort import examples
from tests.footers import BINARY, STRUCT, edit_footer

# The numbers of the fields in parquet.thrift.
ROW_GROUPS, CREATED_BY, COLUMN_ORDERS = 4, 6, 7
COLUMNS, META_DATA, STATISTICS = 1, 3, 12
MAX, MIN, NULL_COUNT, MAX_VALUE, MIN_VALUE = 1, 2, 3, 5, 6

GROUP_ROWS = 3
MONEY = pa.decimal128(20, 2)
KINDS = {
    "decimal": (MONEY, st.integers(-250, 250).map(lambda cents: Decimal(cents) / 100)),
    "text": (pa.string(), st.sampled_from(["a", "aa", "az", "aé", "b", "bé", "東"])),
    "uint32": (pa.uint32(), st.sampled_from([0, 5, 2**31 - 1, 2**31, 2**32 - 1])),
    "uint64": (pa.uint64(), st.sampled_from([0, 5, 2**63 - 1, 2**63, 2**64 - 1])),
}
WRITERS = ["parquet-mr version 1.8.2 (build abc)", "parquet-mr version 1.9.0-cdh6", "parquet-mr", "another 3.0", None]


def stored(value, type):
    if type == MONEY:
        return int(value * 100).to_bytes(9, signed=True)
    return value.encode() if type == pa.string() else value.to_bytes(type.byte_width, "little")


def write_as(writer, path, values, type, *, claims_order=False):
    """Writes the bounds of `v` in signed order. Only a footer that `claims_order` has the newer fields."""

    def signed(data):
        if pa.types.is_integer(type):
            return int.from_bytes(data, "little", signed=True)
        return [byte ^ 128 for byte in data]

    def edit(footer):
        del footer[CREATED_BY]
        if writer is not None:
            footer[CREATED_BY] = [BINARY, writer.encode()]
        if not claims_order:
            del footer[COLUMN_ORDERS]
        for number, group in enumerate(footer[ROW_GROUPS][1][1]):
            chunk = group[COLUMNS][1][1][1][META_DATA][1]
            own = sorted((stored(each, type) for each in values[number * GROUP_ROWS :][:GROUP_ROWS]), key=signed)
            low, high = (MIN_VALUE, MAX_VALUE) if claims_order else (MIN, MAX)
            bounds = {low: [BINARY, own[0]], high: [BINARY, own[-1]], NULL_COUNT: chunk[STATISTICS][1][NULL_COUNT]}
            chunk[STATISTICS] = [STRUCT, bounds]

    table = pa.table({"ts": pa.array([0] * len(values), pa.timestamp("ms")), "v": pa.array(values, type)})
    pq.write_table(table, path, row_group_size=GROUP_ROWS, compression="none")
    edit_footer(path, edit)
    return table


def accepted(source, where):
    return Job(time="ts", window="tumbling(1s)", where=where).run(source).stats.accepted


@pytest.mark.parametrize("kind", KINDS)
@examples(8)
@given(st.data(), st.sampled_from(WRITERS), st.sampled_from(["==", "<", ">=", "!="]))
def test_a_file_with_signed_bounds_gives_what_its_table_gives(kind, data, writer, operator):
    type, each = KINDS[kind]
    values = data.draw(st.lists(each, min_size=GROUP_ROWS, max_size=3 * GROUP_ROWS))
    with tempfile.TemporaryDirectory() as folder:
        table = write_as(writer, path := Path(folder, "old.parquet"), values, type)
        for value in values:
            where = f"v {operator} {value!r}" if kind == "text" else f"v {operator} {value}"
            assert accepted(path, where) == accepted(table, where)


@pytest.mark.parametrize(
    ("writer", "claims_order"),
    [(WRITERS[0], False), (WRITERS[0], True), ("parquet-cpp version 1.5.1-SNAPSHOT", True)],
)
def test_a_decimal_below_the_lower_bound_is_found(tmp_path, writer, claims_order):
    """2.00 ends in the byte 0xC8, which as a signed byte is below the 0x64 of 1.00."""
    write_as(writer, tmp_path / "old.parquet", list(map(Decimal, "123")), MONEY, claims_order=claims_order)
    assert accepted(tmp_path / "old.parquet", "v == 1") == 1


@pytest.mark.parametrize(
    ("writer", "claims_order", "bounds"),
    [
        ("parquet-mr version 1.10.0 (build abc)", True, (1, 3)),
        ("another 3.0", True, (1, 3)),
        ("another 3.0", False, (None, None)),
    ],
)
def test_bounds_in_a_defined_order_still_serve(tmp_path, writer, claims_order, bounds):
    write_as(writer, tmp_path / "log.parquet", [1, 2, 3], pa.uint32(), claims_order=claims_order)
    (span,) = spans_of(pq.read_metadata(tmp_path / "log.parquet"), {"v": (1, pa.uint32())})["v"]
    assert span == (*bounds, False, True)
