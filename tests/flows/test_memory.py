"""The state of a flow follows its watermarks, and what cannot be bounded goes to disk."""

import numpy as np
import pytest

from engine import Flow, StateError
from engine._exec.backends import LocalBackend
from tests.flows.logs import log

pytestmark = pytest.mark.filterwarnings("ignore::engine.FloodmarkWarning")
A, B = (Flow(name=name, time="ts", watermark="bounded(5s)") for name in "ab")


def batch(first, count=2000):
    """A key has two rows, and never comes again."""
    numbers = np.arange(first, first + count)
    return log(numbers // 20, k=numbers // 2, id=numbers, v=numbers % 3)


@pytest.mark.parametrize(
    "flow",
    [
        A.dedupe("id", within="1m").rolling(key="k", columns={"s": "sum(v, over=1m)"}).sort(),
        A.rolling(key="k", columns={"s": "lag(v)"}, forget_after="1m").dedupe("id", within="1m"),
        A.sequence(key="k", steps={"one": "v == 0", "two": "v == 1"}, within="1m").window("tumbling(1m)", key="k"),
        A.union(B).join(A, key="k", match="interval(-1m, 0s)").window("session(10s)", key="k"),
    ],
)
def test_state_is_flat_at_ten_times_the_rows(flow):
    stream = flow.start()
    sizes = [stream.push(dict.fromkeys(flow.logs, batch(2000 * number))).stats.state_bytes for number in range(50)]
    assert max(sizes) <= 1.5 * max(sizes[:5])


def test_what_a_dedupe_remembers_and_later_steps_hold_goes_to_disk(tmp_path):
    flow = A.with_log("a", watermark="never()").dedupe("id", within="1m").window("tumbling(1d)", key="k")
    rows = [batch(first % 150_000, 10_000) for first in range(0, 200_000, 10_000)]
    with pytest.raises(StateError, match="memory_limit"):
        flow.run(rows, memory_limit="1MiB")
    result = flow.run(rows, memory_limit="1MiB", spill=tmp_path)
    assert (len(result.rows), result.stats.duplicates) == (75_000, 50_000)
    assert result.rows["count"].unique().to_pylist() == [2]
    assert not list(tmp_path.iterdir())


def test_steps_after_an_exchange_are_shared_among_threads(monkeypatch):
    rebalance, shards = LocalBackend.rebalance, {}

    def noting(self, room, *more):
        rebalance(self, room, *more)
        shards[next(iter(self.segment.owners))] = len(self.shards)

    monkeypatch.setattr(LocalBackend, "rebalance", noting)
    flow = (
        A.union(A).window("tumbling(1d)", key="id").window("tumbling(1d)", key="count", aggregates={"ids": "count()"})
    )
    result = flow.run([batch(first, 20_000) for first in range(0, 80_000, 20_000)], threads=3)
    assert result.rows.select(["count", "ids"]).to_pylist() == [{"count": 2, "ids": 80_000}]
    assert shards["windows"] == 3
