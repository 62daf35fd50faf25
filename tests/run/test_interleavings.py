"""However its threads interleave, the scheduler ends, keeps the order, and is quiet when it says that it is."""

import random
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import settings

from engine import InputError, Job, Join, Side
from engine._exec.backends import LocalBackend
from engine._run.driver import caught_up, drive
from engine._run.program import Phase, Program
from engine._run.schedule import AHEAD_BYTES, Schedule
from tests.interleavings import Stall, interleaved
from tests.spilling import spilling
from tests.write.test_checkpoints import in_tmp_path, quick_disk  # noqa: F401

SEEDS = settings().max_examples


class Item(NamedTuple):
    number: int
    nbytes: int
    pauses: bool
    splits: int
    """How many splits the program wants once it has collected this item."""


class Share(NamedTuple):
    last: bool


class Recorder(Program):
    """Gives way in the middle of each step, and checks the order and the exclusion that `Program` promises."""

    branches = 1

    def __init__(self, rng, give_way):
        self._rng, self._give_way, self.is_frugal = rng, give_way, rng.random() < 0.5
        self.scanned, self.collected, self.busy, self._applied, self._splits = [], [], set(), [0], 0

    def _step(self, name):
        assert name not in self.busy
        self.busy.add(name)
        self._give_way()
        self.busy.remove(name)

    @property
    def is_quiet(self):
        return not self.busy and self.scanned == self.collected

    def scan(self, item):
        self._step("scan")
        self.scanned.append(item.number)
        return item

    def apply(self, work, branch):
        assert self._applied[branch] == work.number
        self._step(branch)
        last = self._rng.random() < 0.7
        self._applied[branch] += last
        return Share(last)

    def collect(self, work, applied):
        self._step("collect")
        if applied[0].last:
            assert len(applied) == self.branches
            self.collected.append(work.number)
            self._splits += work.splits

    def wants_rebalance(self):
        return self._splits > 0

    def rebalance(self):
        # The last item may have left the schedule, but the caller has collected it by now.
        assert self.is_quiet
        self._splits, self.branches = self._splits - 1, self._rng.randint(1, 4)
        self._applied = [len(self.scanned)] * self.branches


def random_parts(rng):
    numbers, sizes = count(), [0, 1000, AHEAD_BYTES // 5, 2 * AHEAD_BYTES]
    return [
        [
            Item(next(numbers), rng.choice(sizes), rng.random() < 0.2, rng.choice([0, 0, 0, 1, 2, 3]))
            for _ in range(rng.randint(0, 5))
        ]
        for _ in range(rng.randint(0, 6))
    ]


def raising(items):
    for item in items:
        if isinstance(item, Exception):
            raise item
        yield item


def run_random_program(seed, fault=None):
    """With a `fault`, reading some part raises it, or listing the parts does."""
    rng = random.Random(seed)
    parts = random_parts(rng)
    expected = [item.number for part in parts for item in part]
    listed = [raising(part) for part in parts]
    if fault is not None:
        at = rng.randint(0, len(parts))
        earlier = sum(map(len, parts[:at]))
        if at < len(parts) and rng.random() < 0.7:
            parts[at].insert(within := rng.randint(0, len(parts[at])), fault)
            earlier += within
        else:
            listed.insert(at, fault)
        expected = expected[:earlier]
    with interleaved(seed) as interleaving:
        program, raised, caught_up_at = Recorder(rng, interleaving.give_way), None, []

        def catch_up():
            interleaving.give_way()
            assert program.is_quiet
            caught_up_at.append(len(program.collected))
            yield

        turns = drive(program, raising(listed), rng.randint(2, 4), lambda: True, lambda work: work.pauses)
        try:
            for work, _, phase in caught_up(turns, catch_up):
                interleaving.give_way()
                assert phase is Phase.MIDWAY or (phase is Phase.PAUSED) == work.pauses
                assert phase is not Phase.PAUSED or program.is_quiet
        except (InputError, OSError) as error:
            raised = error
    assert raised is fault
    assert program.collected == expected and program.is_quiet
    if expected and not isinstance(fault, OSError):
        assert caught_up_at[-1] == len(expected)
    return interleaving.choices


@pytest.mark.parametrize("fault", [None, InputError("bad row"), OSError("bad disk")], ids=repr)
def test_every_item_before_a_fault_is_collected_in_order(fault):
    for seed in range(2 * SEEDS):
        run_random_program(seed, fault)


def test_a_caller_that_stops_early_leaves_no_thread():
    for seed in range(SEEDS):
        rng = random.Random(seed)
        with interleaved(seed) as interleaving:
            program = Recorder(rng, interleaving.give_way)
            with closing(drive(program, map(iter, random_parts(rng)), 3, lambda: True)) as turns:
                list(zip(range(rng.randint(1, 9)), turns, strict=False))
            assert not program.busy


def test_the_seed_alone_chooses_the_interleaving():
    first, again = ([tuple(run_random_program(seed)) for seed in range(10)] for _ in range(2))
    assert first == again
    assert len(set(first)) > 5


def test_a_stall_is_detected(monkeypatch):
    """A scheduler that holds back scans for as long as the program wants a split must stall."""
    monkeypatch.setattr(Schedule, "_rebalance_is_due", lambda self: self._program.wants_rebalance())
    with pytest.raises(Stall, match="threads are waiting"):
        for seed in range(SEEDS):
            run_random_program(seed)


def write_bursts(name, seed):
    """Bursts of keys spill. The state shrinks in the calm after each, so that it comes back from disk."""
    rng, parts = np.random.default_rng(seed), []
    for start in (0, 1000):
        keys = int(rng.integers(3000, 5000))
        parts += [(np.full(keys, start), np.arange(keys)), (start + 100 + np.arange(1500) // 3, np.arange(1500) % 3)]
    times, keys = map(np.concatenate, zip(*parts, strict=True))
    pq.write_table(pa.table({"ts": pa.array(times, pa.timestamp("s")), "id": keys}), name, row_group_size=500)
    return name


def in_order(folder):
    table = pq.read_table(folder)
    return table.sort_by([(name, "ascending") for name in table.column_names])


SIDE = Side(time="ts", key="id", watermark="monotonic()")
JOB = Job(time="ts", key="id", window="tumbling(10s)", watermark="monotonic()")


@pytest.mark.parametrize("seed", range(0, SEEDS // 20, 4))
@pytest.mark.parametrize(
    ("job", "table"),
    [(JOB, "windows"), (Join(SIDE, SIDE, "interval(0s, 1s)"), "joined")],
    ids=["job", "join"],
)
def test_a_write_that_spills_and_takes_checkpoints_ends(job, table, seed, monkeypatch):
    logs = [write_bursts(f"{side}.parquet", seed + side) for side in range(1 if job is JOB else 2)]
    job.write(*logs, "plain", threads=1)
    rebalance, was_on_disk = LocalBackend.rebalance, []

    def noting_rebalance(self, room, *more):
        was_on_disk.append(self.backlog is not None)
        rebalance(self, room, *more)

    monkeypatch.setattr(LocalBackend, "rebalance", noting_rebalance)
    monkeypatch.setattr("engine._graph.node.SPLIT_AT_GROUPS", 1)
    monkeypatch.setattr("engine._operators.join_node.SPLIT_AT_ROWS", 1)
    with spilling(1 << 20, 300_000) as spill, interleaved(seed):
        job.write(*logs, "out", checkpoint="saved", checkpoint_every=500, threads=2, **spill)
    assert any(was_on_disk)
    assert in_order(Path("out", table)) == in_order(Path("plain", table))
