"""The same answer on a Ray cluster of two nodes, whatever dies. test_ray_path.py covers the options."""

import gzip
import os
import random
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import pyarrow as pa
import pyarrow.csv
import pytest

from benchmarks.workloads import JOBS, make_log
from engine import InputError, Job, JobError, Join, Side
from engine._lab.prometheus import serving
from engine._ray import bundles, feeds, rounds
from engine._ray.cluster import connected
from engine._ray.staging import Staging
from engine._run.progress import observing
from tests.compare import rows_of
from tests.flink.recorded import firings_of, in_window_order, load_cases, table_of
from tests.pools import (
    ROOT,
    assert_same_folders,
    assert_same_stats,
    bundled,
    dying_once,
    save_in_parts,
    table_in,
    two_nodes,
)

pytest.importorskip("ray")


@pytest.fixture(scope="module")
def nodes():
    with two_nodes() as nodes:
        yield nodes


@pytest.fixture(scope="module")
def events():
    """The reference log's first 100 seconds, thinned."""
    return make_log(1_000_000).take(list(range(0, 1_000_000, 125)))


@pytest.fixture(scope="module")
def log(events, tmp_path_factory):
    return save_in_parts(events, tmp_path_factory.mktemp("events") / "log", range(1000, len(events), 1000))


@pytest.fixture
def assert_as_local(nodes, tmp_path):
    def check(job, source, name="", **options):
        here, there = tmp_path / f"local{name}", tmp_path / f"ray{name}"
        with bundled(1):
            stats = job.write(source, there, ray=nodes[0].address, **options)
        assert_same_stats(stats, job.write(source, here))
        assert_same_folders(job, there, here)
        return there

    return check


@pytest.fixture
def kill(monkeypatch, tmp_path):
    """Has the first worker that runs a task killed, and checks afterwards that one was."""
    markers = []

    def kill(module, task):
        markers.append(tmp_path / f"killed-{len(markers)}")
        monkeypatch.setattr(module, task, dying_once(getattr(module, task), markers[-1]))

    yield kill
    assert all(marker.exists() for marker in markers)


VICTIMS = {
    "few-keys": (feeds, "survey"),
    "many-keys": (rounds, "dispatch"),
    "sliding": (feeds, "fold"),
    "session": (rounds, "own"),
    "partitioned": (rounds, "own"),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_workload_gives_the_local_answer_and_again_when_a_worker_is_killed(name, log, assert_as_local, kill):
    assert_as_local(Job(**JOBS[name]), log, "whole")
    kill(*VICTIMS[name])
    assert_as_local(Job(**JOBS[name]), log, "killed")


def test_flinks_cases_give_flinks_answers_though_a_worker_is_killed(tmp_path, assert_as_local, kill):
    rng = random.Random(1)
    kill(rounds, "own")
    for number, case in enumerate(rng.sample(load_cases(), 12)):
        table = table_of(case)
        log = save_in_parts(table, tmp_path / str(number), rng.choices(range(len(table)), k=3))
        out = assert_as_local(Job(**case["job"], emit="updates"), log, number)
        assert in_window_order(rows_of(table_in(out, "windows"))) == in_window_order(firings_of(case, "updates"))
        assert sorted(table_in(out, "late")["_row"].to_pylist()) == case["late"]


def test_text_is_cut_again_when_its_reader_is_killed(events, tmp_path, assert_as_local, kill):
    for number in range(4):
        pa.csv.write_csv(events[number * 500 :][:500], tmp_path / f"{number}.csv")
    kill(bundles, "cut")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bundles, "BYTES_PER_ROW", 1 << 20)  # One reader takes all the files.
        assert_as_local(Job(**JOBS["few-keys"]), tmp_path / "*.csv", checkpoint=tmp_path / "checkpoint")


def test_a_workers_error_arrives_as_it_was_raised(nodes, tmp_path):
    log = save_in_parts(pa.table({"ts": pa.array([1, None], pa.timestamp("ms"))}), tmp_path / "log", [1])
    with pytest.raises(InputError, match=r"^In row 1, which is row 0 of .*1\.parquet") as raised:
        Job(time="ts", window="tumbling(1s)").write(log, tmp_path / "out", ray="auto")
    assert type(raised.value) is InputError
    with connected("auto", None) as cluster, pytest.raises(JobError, match="shared file system"):
        cluster.get(cluster.submit(Staging.check_visible, Staging(tmp_path / "unmounted" / ".staging")))


def test_a_file_that_is_cut_short_is_named(nodes, tmp_path):
    """The damage lies past what the driver reads to learn the types."""
    lines = b"ts,filler\n" + (b"2024-01-01T00:00:00," + b"x" * 1000 + b"\n") * 40_000
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(lines, 1)[:-100])
    with pytest.raises(InputError, match=r"^\S*log\.csv\.gz cannot be read") as raised:
        Job(time="ts", window="tumbling(1s)").write(tmp_path / "log.csv.gz", tmp_path / "out", ray="auto")
    assert type(raised.value) is InputError


def test_a_stream_runs_only_a_little_ahead_of_its_reader(nodes, tmp_path):
    """The limit is a private option of Ray's. Without it, a whole log would pile up in the object store."""

    def count_up():
        for number in range(30):
            (tmp_path / str(number)).touch()
            yield number

    def count_files():
        return len(os.listdir(tmp_path))

    with connected(nodes[0].address, 1) as cluster:
        ahead = [cluster.get(cluster.submit(count_files)) - cluster.get(ref) for ref in cluster.stream(count_up)]
    assert len(ahead) == 30 and max(ahead) <= 4


def test_a_node_may_be_lost(nodes, tmp_path, assert_as_local):
    """Its parcels go with it: they are too large to travel inside Ray's messages."""
    cluster, add_node = nodes
    log = save_in_parts(make_log(120_000), tmp_path / "log", range(20_000, 120_000, 20_000))
    doomed = list(cluster.worker_nodes)

    def remove_node(progress):
        if doomed:
            cluster.remove_node(doomed.pop())
            add_node()

    job = Job(**JOBS["session"]).replace(key="page", window="session(1s)")
    with observing(remove_node):
        assert_as_local(job, log, checkpoint=tmp_path / "checkpoint", checkpoint_every=2)
    assert not doomed


WATCHED = """
import sys
from ray._private.worker import global_worker
from engine._cli import main
from engine._run.progress import observing

def look(progress):
    node = global_worker.node
    print("node", node.node_ip_address, "dashboard" in node.all_processes, file=sys.stderr)

with observing(look):
    main()
"""


def run_command(log, tmp_path, env, *more):
    flags = ["--time", "ts", "--key", "campaign", "--window", "tumbling(10s)", "--out", tmp_path / "ray"]
    command = [sys.executable, "-c", WATCHED, "run", log, *flags, *more]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    job = Job(time="ts", key="campaign", window="tumbling(10s)")
    job.write(log, tmp_path / "local")
    assert_same_folders(job, tmp_path / "ray", tmp_path / "local")
    return done.stderr


def test_the_command_joins_a_cluster(nodes, log, tmp_path):
    run_command(log, tmp_path, os.environ, "--ray", nodes[0].address)


def test_the_command_starts_ray_on_loopback_with_no_dashboard_process(log, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env["HOME"] = str(tmp_path)  # Ray keeps a token there.
    assert "node 127.0.0.1 False" in run_command(log, tmp_path, env, "--ray", "local", "--threads", "1")


def test_a_task_that_runs_out_of_memory_is_given_up(log, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    # Ray then takes the machine for full, and kills every task.
    env |= {"HOME": str(tmp_path), "RAY_memory_usage_threshold": "0.001", "RAY_task_oom_retry_delay_base_ms": "10"}
    env["RAY_memory_monitor_refresh_ms"] = "10"
    flags = ["--time", "ts", "--window", "tumbling(10s)", "--out", tmp_path / "out", "--ray", "local", "--threads", "1"]
    command = [sys.executable, "-m", "engine", "run", log, *flags]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=90)
    assert done.returncode == 2 and "Ray gave up on a task" in done.stderr and "memory" in done.stderr


def test_metrics_follow_a_run_on_ray(nodes, log, events, tmp_path):
    with serving("127.0.0.1", 0) as port:
        Job(time="ts", window="tumbling(10s)").write(log, tmp_path, ray=nodes[0].address)
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/metrics")
            assert f'input_rows_total{{stream="default"}} {len(events)}.0' in connection.getresponse().read().decode()


def test_a_join_gives_the_local_answer(nodes, log, tmp_path):
    side = Side(time="ts", key="campaign", keep=["ts", "amount"], watermark="bounded(1s)")
    join = Join(side, side, "interval(1ms, 2s)", how="full")
    with bundled(1):
        stats = join.write(log, log, tmp_path / "ray", ray=nodes[0].address)
    local = join.write(log, log, tmp_path / "local")
    assert (stats.emitted, stats.left.late, stats.right.unmatched) == (
        local.emitted,
        local.left.late,
        local.right.unmatched,
    )
    there, here = (table_in(tmp_path / name, "joined") for name in ("ray", "local"))
    order = [(name, "ascending") for name in here.column_names]
    assert there.sort_by(order) == here.sort_by(order) and len(here) > 0
