"""Stand-ins and set-ups for runs with `ray=`, and what it means for one to equal a local run."""

import os
import pickle
import signal
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

from engine._arrow.types import narrowed
from engine._ray.cluster import NO_ACCELERATORS, on_loopback
from tests.compare import assert_same_windows, rows_of

ROOT = Path(__file__).parents[1]


class Pickled:
    def __init__(self, value):
        self.data = pickle.dumps(value)


class InProcess:
    """A pool that runs each task at once. Everything is pickled on its way, as between machines."""

    room = 0

    def __init__(self, cores, *, twice=False):
        self.cores, self._twice = cores, twice
        self.calls = []
        """Each task's name, arguments and result."""

    def put(self, value):
        return Pickled(value)

    def get(self, ref):
        if isinstance(ref, Exception):
            raise ref
        return pickle.loads(ref.data)

    def _run(self, task, arguments):
        for _ in range(1 + self._twice):
            values = [self.get(each if isinstance(each, Pickled | Exception) else Pickled(each)) for each in arguments]
            result = task(*values)
        self.calls.append((task.__name__, values, result))
        return result

    def submit(self, task, *arguments):
        return self.scatter(None, task, *arguments)[0]

    spread = submit

    def scatter(self, count, task, *arguments):
        try:
            result = self._run(task, arguments)
        except Exception as error:
            return [error] * (count or 1)
        assert count is None or len(result) == count > 1
        return [Pickled(each) for each in ([result] if count is None else result)]

    def stream(self, task, *arguments):
        return map(Pickled, self._run(task, arguments))

    def results(self, name):
        return [result for task, _, result in self.calls if task == name]


@contextmanager
def standing_in(pool, bundle_rows=1):
    """In here, `ray=` runs on the pool."""

    @contextmanager
    def connected(address, cores):
        yield pool

    with mock.patch.multiple("engine._ray.write", connected=connected, import_ray=mock.DEFAULT), bundled(bundle_rows):
        yield pool


def bundled(rows):
    return mock.patch.multiple("engine._ray.rounds", BUNDLE_ROWS=rows, _PARCEL_ROWS=0)


@contextmanager
def two_nodes(memory=200 << 20):
    """A Ray cluster on this machine, with one core in each node. Gives it, and a function that adds a node."""
    import ray
    from ray.cluster_utils import Cluster

    def add_node():
        return cluster.add_node(num_cpus=1, object_store_memory=memory, include_dashboard=False, **NO_ACCELERATORS)

    with on_loopback(), mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
        cluster = Cluster(enable_token_auth=False)
        try:
            add_node()
            add_node()
            ray.init(cluster.address, log_to_driver=False)
            yield cluster, add_node
        finally:
            ray.shutdown()
            cluster.shutdown()


def dying_once(task, marker):
    """The task, but the first worker to get through it is killed before it can answer, and leaves its files behind."""

    def die_if_first():
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    def function(*arguments):
        result = task(*arguments)
        die_if_first()
        return result

    def generator(*arguments):
        for number, item in enumerate(task(*arguments)):
            if number:
                die_if_first()
            yield item

    return generator if task.__name__ == "cut" else function


def save_in_parts(table, folder, cuts, **options):
    folder.mkdir()
    for number, (start, end) in enumerate(pairwise([0, *sorted(cuts), len(table)])):
        pq.write_table(table[start:end], folder / f"{number}.parquet", **options)
    return folder


def table_in(out, name):
    """Files in the order of their names, which is that of each key's firings."""
    return pa.concat_tables(
        [pq.read_table(path) for path in sorted((out / name).iterdir())], promote_options="permissive"
    )


def assert_same_stats(actual, expected):
    assert replace(actual, state_bytes=0) == replace(expected, state_bytes=0)


def assert_same_folders(job, actual, expected):
    for name in ("windows", "late", "rejected"):
        got, wanted = table_in(actual, name), table_in(expected, name)
        assert narrowed(got.schema) == narrowed(wanted.schema)
        if name == "windows":
            assert_same_windows(job, rows_of(got), rows_of(wanted))
        else:
            in_order = [sorted(rows_of(table), key=lambda row: row["_row"]) for table in (got, wanted)]
            assert repr(in_order[0]) == repr(in_order[1])
