"""Format 2 took a column with no value for text or floats. Its checkpoints go on as if it had had no type."""

import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.stored.null_columns import FORMATS, JOBS, logs_of, write, write_log

ARCHIVE = Path(__file__).parents[1] / "stored" / "v2" / "null_columns.tar.xz"
VALUES = {"integers": [9, 100, 10, 7], "floats": [9.5, 100.5, 10.5, 7.5], "words": ["b", "c", "a", "d"]}
CASES = [(name, kind) for name in JOBS for kind in VALUES if name != "sparse" and (name, kind) != ("change", "words")]
VALUES["durations"] = ["9s", "1m30s", "2s", "1m"]
CASES.append(("extremes", "durations"))


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("name", "kind"), CASES)
def test_the_first_values_settle_the_type(name, kind, format):
    write_log(name, format, 1, VALUES[kind])
    write(name, format, finish=True)
    table = "joined" if name in ("tested", "carried") else "windows"
    got = pq.read_table(f"{format}/{name}/out/{table}").to_pylist()
    wanted = getattr(JOBS[name].run(*logs_of(name, format)), table).to_pylist()
    assert got and len(got) == len(wanted) and all(row in got for row in wanted)


@pytest.mark.parametrize("format", FORMATS)
def test_a_column_that_has_had_words_stays_text(format):
    write_log("sparse", format, 1, ["404", "404", "500", "E1"])
    write("sparse", format, finish=True)
    assert pq.read_table(f"{format}/sparse/out/windows")["a"].to_pylist() == ["b", "500", "E1"]
