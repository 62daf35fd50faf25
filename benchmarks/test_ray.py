"""The reference workloads on two Ray nodes of one core each, against two threads; and what limits a larger cluster."""

import time
from collections import Counter

import pyarrow.parquet as pq
import pytest

from benchmarks.workloads import JOBS, make_log
from engine import Job
from engine._ray import rounds
from engine._ray.cluster import connected
from tests.pools import InProcess, assert_same_stats, standing_in, two_nodes

pytest.importorskip("ray")

ROWS, FILES, ROUNDS = 20_000_000, 10, 3
CASES = JOBS | {"percentile": JOBS["few-keys"] | {"watermark": "percentile(99%)"}}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("log"), make_log(ROWS)
    for number in range(FILES):
        pq.write_table(table.slice(number * ROWS // FILES, ROWS // FILES), folder / f"{number}.parquet")
    return folder


@pytest.fixture(scope="module")
def address():
    with two_nodes(memory=2 << 30) as (cluster, _):
        yield cluster.address


class Timed(InProcess):
    """Adds up the processor time of each kind of task."""

    room = 4 << 30

    def __init__(self, cores):
        super().__init__(cores)
        self.seconds, self.sent = Counter(), 0

    def _run(self, task, arguments):
        def timed(*values):
            start = time.process_time()
            result = task(*values)
            self.seconds[task.__name__] += time.process_time() - start
            return result

        result = super()._run(timed, arguments)
        self.calls.clear()
        self.sent += result[0].sent if task.__name__ == "dispatch" else 0
        return result


@pytest.mark.parametrize("name", CASES)
def test_ray_against_threads(benchmark, capsys, log, address, tmp_path, name):
    job, local, driver, expected = Job(**CASES[name]), [], [], []

    def write_locally():
        start = time.perf_counter()
        expected.append(job.write(log, tmp_path / "local", overwrite=True, threads=2))
        local.append(time.perf_counter() - start)

    def write_on_ray(source=log, seconds=driver):
        start = time.process_time()
        stats = job.write(source, tmp_path / "ray", overwrite=True, ray=address)
        seconds.append(time.process_time() - start)
        return stats

    assert_same_stats(benchmark.pedantic(write_on_ray, setup=write_locally, rounds=ROUNDS), expected[0])
    tenth = []
    for _ in range(ROUNDS):
        write_on_ray(log / "0.parquet", tenth)
    with standing_in(Timed(2), rounds.BUNDLE_ROWS) as pool:
        job.write(log, tmp_path / "ray", overwrite=True, ray=address)
    work, serial = pool.seconds.total() + min(driver), pool.seconds["fold"] + min(driver)
    benchmark.extra_info.update(
        {
            "local M rows/s": ROWS / min(local) / 1e6,
            "Ray M rows/s": ROWS / benchmark.stats.stats.min / 1e6,
            "time over local": benchmark.stats.stats.min / min(local),
            "bytes shuffled per row": pool.sent / ROWS,
            "serial share, %": 100 * serial / work,
            "driver ms": min(driver) * 1e3,
            "driver ms for a tenth of the log": min(tenth) * 1e3,
            **{f"{task} ns per row": seconds / ROWS * 1e9 for task, seconds in pool.seconds.items()},
        }
    )
    with capsys.disabled():
        print(f"\n{name}: " + "; ".join(f"{what} {value:.3g}" for what, value in benchmark.extra_info.items()))


@pytest.mark.parametrize("parcel", [16 << 10, 128 << 10], ids=["small", "large"])
def test_the_drivers_cost_of_a_parcel(capsys, address, parcel):
    """A large cluster has many parcels to a bundle, and the driver keeps track of each. Ray inlines small ones."""
    bundles, owners = 32, rounds.MOST_OWNERS

    def dispatch():
        return [bytes(parcel) for _ in range(owners)]

    def own(*parcels):
        return sum(map(len, parcels))

    costs = []
    with connected(address, None) as cluster:
        for _ in range(ROUNDS):
            start = time.process_time()
            sent = [cluster.scatter(owners, dispatch) for _ in range(bundles)]
            answers = [cluster.submit(own, *parcels) for parcels in zip(*sent, strict=True)]
            assert sum(map(cluster.get, answers)) == bundles * owners * parcel
            del sent, answers
            costs.append((time.process_time() - start) / (bundles * owners))
    with capsys.disabled():
        print(f"\nthe driver spends {min(costs) * 1e6:.0f} microseconds on a parcel of {parcel >> 10} KiB")
