"""Replaying CSV and JSON Lines, against the time that pyarrow takes only to read the same columns."""

import time

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pytest

from benchmarks.workloads import JOBS, make_log
from engine import Job

ROWS = 2_000_000
TYPES = pa.schema({"ts": pa.timestamp("us"), "campaign": pa.string(), "amount": pa.float64()})
ROUNDS = 3


def read_csv(path, use_threads):
    return pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(use_threads=use_threads),
        convert_options=pyarrow.csv.ConvertOptions(include_columns=TYPES.names, column_types=TYPES),
    )


def read_json(path, use_threads):
    return pyarrow.json.read_json(
        path,
        pyarrow.json.ReadOptions(use_threads=use_threads),
        pyarrow.json.ParseOptions(explicit_schema=TYPES, unexpected_field_behavior="ignore"),
    )


FORMATS = {"csv": (pl.DataFrame.write_csv, read_csv), "jsonl": (pl.DataFrame.write_ndjson, read_json)}


@pytest.fixture(scope="module", params=FORMATS)
def text_log(request, tmp_path_factory):
    write, read = FORMATS[request.param]
    path = tmp_path_factory.mktemp("text") / f"log.{request.param}"
    write(pl.from_arrow(make_log(ROWS)), path)
    yield path, read
    path.unlink()


@pytest.mark.parametrize("threads", [1, None], ids=["one-thread", "all-cores"])
def test_replay_against_reading(benchmark, capsys, text_log, threads):
    path, read = text_log
    job = Job(**JOBS["few-keys"])
    reading = []

    def time_pyarrow():
        start = time.perf_counter()
        read(path, use_threads=threads is None)
        reading.append(time.perf_counter() - start)

    result = benchmark.pedantic(lambda: job.run(path, threads=threads), setup=time_pyarrow, rounds=ROUNDS)
    assert result.stats.rows == ROWS
    assert np.sum(result.windows["n"]) == result.stats.accepted

    replaying = benchmark.stats.stats.min
    benchmark.extra_info["time over pyarrow's reading"] = ratio = replaying / min(reading)
    with capsys.disabled():
        print(
            f"\n{path.suffix}, threads={threads}: {ROWS / replaying / 1e6:.1f} M rows/s, {ratio:.2f} x pyarrow's time"
        )
