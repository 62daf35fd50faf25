"""`rolling` gives the answers of unbounded OVER in Flink SQL, and loses the same rows."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pytest

from engine import Flow
from tests.flink.over_oracle import CALLS

RECORDED = json.loads(gzip.decompress(Path(__file__).with_name("over_cases.json.gz").read_bytes()))


@pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")
@pytest.mark.parametrize("batch_rows", [37, 1000])
@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: f"{case['frame']}-{case['delay']}")
def test_rolling_gives_flinks_answer(case, batch_rows):
    times, keys, values = zip(*RECORDED["rows"], strict=True)
    log = pa.table({"id": range(len(times)), "ts": pa.array(times, pa.timestamp("ms")), "k": keys, "v": values})
    columns = {f"c{number}": call.format(case["frame"]) for number, call in enumerate(CALLS)}
    # Flink's watermark says that no row at or before it will come, and ours that none before it will.
    flow = Flow(time="ts", watermark=f"bounded({case['delay'] - 1}ms)").rolling(key="k", columns=columns)
    stream = flow.start()
    results = [*map(stream.push, log.to_batches(batch_rows)), stream.finish()]
    found = sorted([row["id"], *map(row.get, columns)] for each in results for row in each.rows.to_pylist())
    late = [number for each in results for number in each.late["_row"].to_pylist()]
    assert late == sorted(set(range(len(log))) - {each[0] for each in case["answers"]}) != []
    for ours, flinks in zip(found, case["answers"], strict=True):
        assert ours == [pytest.approx(each, abs=1e-9) if isinstance(each, float) else each for each in flinks]
