"""Spark's streaming output, and the tables that are refused."""

import json

import pyarrow.parquet as pq
import pytest

from engine import InputError
from tests.answers import answer
from tests.sources.tables.test_delta import rows


def test_spark_output_has_the_files_of_its_committed_batches(tmp_path):
    (tmp_path / "_spark_metadata").mkdir()
    (tmp_path / "p=a%3Ab").mkdir()
    for name, value in (("z", 1), ("y", 2), ("failed", 4), ("x", 8)):
        pq.write_table(rows(value), tmp_path / "p=a%3Ab" / f"{name}.parquet")
    for batch, names in (("8", "y"), ("9.compact", "zy"), ("10", "x"), (".11.tmp", ["failed"])):
        entries = (json.dumps({"path": f"s3a://old/p=a%253Ab/{name}.parquet", "action": "add"}) for name in names)
        (tmp_path / "_spark_metadata" / batch).write_text("\n".join(["v1", *entries]))
    assert answer(tmp_path, "collect(v)", where="p == 'a:b'") == [1, 2, 8]
    (tmp_path / "_spark_metadata" / "9.compact").unlink()
    with pytest.raises(InputError, match="batch 0 is missing"):
        answer(tmp_path)


@pytest.mark.parametrize(
    ("kind", "marks"),
    [
        ("Hudi", ".hoodie"),
        ("Paimon", "snapshot manifest schema"),
        ("Lance", "_versions"),
        ("Hive", "delta_0000001_0000001_0000"),
        ("Databricks", "_committed_123"),
    ],
)
def test_other_tables_are_refused(tmp_path, kind, marks):
    for name in [*marks.split(), "day=1"]:
        (tmp_path / "table" / name).mkdir(parents=True)
    pq.write_table(rows(1), tmp_path / "table" / "day=1" / "part.parquet")
    for source in (tmp_path, tmp_path / "table" / "day=1", f"{tmp_path}/*/*/*.parquet"):
        with pytest.raises(InputError, match=f"is a {kind} table"):
            answer(source)
