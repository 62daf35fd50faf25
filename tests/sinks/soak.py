"""Kills a process that writes to a sink at random moments, and at times the sink's server under it.

Each run is started again until it finishes, and the table must then hold each final result once. Processes are forked
from one that has imported the libraries. `pytest tests/sinks -m long --long -s` runs 50 kills for each sink.
"""

import json
import multiprocessing.connection
import random
import warnings
from collections import Counter

from tests.folders import JOB, make_log, write_files
from tests.sinks.targets import FINAL, assert_holds

UPDATING = JOB.replace(window="session(2s)", emit="updates")
_LIBRARIES = [
    "deltalake",
    "pyiceberg.catalog.sql",
    "pyiceberg.io.pyarrow",
    "psycopg",
    "confluent_kafka.admin",
    "pandas",
]


def work(target, job, days, folder, every, delivering):
    warnings.simplefilter("ignore")
    sink = target.sink()

    def publish(*arguments, own=sink.publish):
        delivering.send(None)
        own(*arguments)

    sink.publish = publish
    job.write(days, folder / "out", to=sink, checkpoint=folder / "saved", checkpoint_every=every, threads=2)


def is_pending(folder):
    manifest = json.loads((folder / "saved/checkpoint.json").read_text())["checkpoint"]
    return manifest["deliveries"]["windows"]["pending"] is not None


def soak(new_target, kills, root, server=None, server_kills=0, rows=20_000):
    rng, context, outcomes = random.Random(0), multiprocessing.get_context("forkserver"), Counter()
    context.set_forkserver_preload([__name__, *_LIBRARIES])
    days, longest = write_files(root / "logs", make_log(rows, 100, rows_per_second=50), 2, 500), 0.02
    while outcomes["kills"] < kills:
        target, folder = new_target(), root / f"run-{outcomes['runs']}"
        job = UPDATING if target.sink().upserts and outcomes["runs"] % 2 else FINAL
        target.is_compacted = job is UPDATING
        while True:
            deliveries, delivering = context.Pipe(duplex=False)
            process = context.Process(target=work, args=(target, job, days, folder, 1000, delivering))
            process.start()
            if deliveries in multiprocessing.connection.wait([deliveries, process.sentinel]):
                deliveries.recv()
            # The wait counts from the process's first delivery, and adapts so that half the processes reach a second.
            process.join(rng.uniform(0, longest))
            longest *= 0.8 if deliveries.poll() else 1.25
            if process.is_alive() and outcomes["kills of the server"] * kills < server_kills * outcomes["kills"]:
                server.stop(kill=True)
                server.start()
                outcomes["kills of the server"] += 1
                process.join(rng.uniform(0, 10 * longest))
            if outcomes["kills"] < kills:
                process.kill()
            process.join()
            if process.exitcode == 0:
                break
            assert process.exitcode == -9
            outcomes["kills"] += 1
            outcomes["kills that left a delivery pending"] += is_pending(folder)
        assert_holds(target, job.replace(emit="final").run(days).windows)
        outcomes["runs"] += 1
    return outcomes
