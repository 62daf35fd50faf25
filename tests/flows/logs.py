"""Small logs for the tests of flows."""

from collections import Counter

import pyarrow as pa

from tests.compare import rows_of


def log(times, unit="s", **columns):
    return pa.table({"ts": pa.array(times, pa.timestamp(unit)), **columns})


def values(result, *names):
    """The result's rows as tuples, in an order that does not depend on that of the result."""
    return sorted(
        (tuple(row.values()) for row in result.rows.select(names or result.rows.column_names).to_pylist()), key=repr
    )


def counted(*tables):
    return Counter(repr(row) for table in tables for row in rows_of(table))
