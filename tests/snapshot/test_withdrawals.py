"""A changelog withdraws only rows that it has emitted, across releases and across upgrades of the job."""

import tarfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from engine import Job, StateError
from tests.stored.withdrawals import CHANGELOGS, SAVED_AFTER, scattered_log

ARCHIVE = Path(__file__).parents[1] / "stored" / "v2" / "withdrawals.tar.xz"
LOG = scattered_log()


def standing(*changes):
    """The rows that are left once all the changes are applied."""
    rows = Counter()
    for change in (change for table in changes for change in table.to_pylist()):
        row = tuple(change[name] for name in ("k", "window_start", "window_end", "n", "high"))
        rows[row] += change["_diff"]
        assert rows[row] in (0, 1), f"{row} was never emitted"
    return set(+rows)


def assert_goes_on(job, emitted, *changes):
    """A window has today's value, unless it has not changed since the earlier release emitted it."""
    rows, today = standing(*changes), standing(job.run(LOG).windows)
    assert rows - standing(emitted) <= today
    assert {row[:4] for row in today - rows} <= {row[:4] for row in standing(emitted)} or job.having is not None


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall()


@pytest.mark.usefixtures("recorded")
@pytest.mark.parametrize("name", CHANGELOGS)
def test_a_snapshot_with_the_earlier_rank_goes_on(name):
    job, emitted = CHANGELOGS[name], feather.read_table(f"{name}/emitted")
    assert standing(emitted) != standing(job.start().push(LOG[:SAVED_AFTER]).windows)
    stream = job.restore(Path(name, "snapshot").read_bytes())
    first = stream.push(LOG[SAVED_AFTER : SAVED_AFTER + 5]).windows
    stream = job.restore(stream.snapshot())
    assert_goes_on(job, emitted, emitted, first, stream.push(LOG[SAVED_AFTER + 5 :]).windows, stream.finish().windows)


@pytest.mark.usefixtures("recorded")
@pytest.mark.parametrize("name", CHANGELOGS)
def test_a_checkpoint_with_the_earlier_rank_goes_on(name):
    pq.write_table(LOG[SAVED_AFTER:], "rest.parquet")
    emitted = pq.read_table(f"{name}/out/windows")
    CHANGELOGS[name].write("rest.parquet", f"{name}/out", checkpoint=f"{name}/saved")
    rows = pq.read_table(f"{name}/out/windows")
    assert len(rows) > len(emitted)
    assert_goes_on(CHANGELOGS[name], emitted, rows)


@pytest.mark.parametrize("name", ["approx_quantile", "approx_percentile"])
def test_the_highest_of_four_values_is_their_99th_percentile(name):
    rows = {"ts": pa.array([1] * 4, pa.timestamp("s")), "v": [10, 11, 12, 5000]}
    job = Job(time="ts", window="tumbling(1d)", aggregates={"p": f"{name}(v, 0.99)"})
    assert job.run(rows).windows["p"].to_pylist() == [pytest.approx(5000, rel=0.01)]


@pytest.mark.parametrize("name", CHANGELOGS)
@pytest.mark.parametrize(
    ("change", "cause"),
    [({"having": "n > 3"}, "the new having"), ({"aggregates": {"high": "max(v)", "n": "count()"}}, "'high' would")],
)
def test_an_upgrade_that_would_spoil_withdrawals_is_refused(name, change, cause):
    job, changed = CHANGELOGS[name], CHANGELOGS[name].replace(**change)
    stream = job.start()
    stream.push(LOG[:1])
    before_any_firing = changed.restore(stream.snapshot(), upgrade=True)
    assert standing(before_any_firing.push(LOG[1:]).windows)
    stream.push(LOG[1:SAVED_AFTER])
    with pytest.raises(StateError, match=f"may yet withdraw, and {cause}"):
        changed.restore(stream.snapshot(), upgrade=True)
