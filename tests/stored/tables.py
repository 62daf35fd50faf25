"""Records checkpoints of tables as a release stores them: `python -m tests.stored.tables tests/stored/v2/tables`.

KIND/table, or KIND/logs/events    a table of three commits, partitioned by region
KIND/waiting/saved, out            after a call that read the first two commits
KIND/running/saved, out            a call on all three, interrupted in the middle of a file
KIND/arrival/saved, out            the same, of a job that reads in the order of arrival
"""

import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.sources.tables.lakes import JOB, Delta, Iceberg, Nightly, events

UNHURRIED = JOB.replace(watermark="bounded(1h)")
BY_ARRIVAL = UNHURRIED.replace(arrival="day", order="arrival")


def record(folder):
    for kind in Delta, Iceberg:
        (home := folder / kind.__name__).mkdir()
        with closing(kind(home, ["region"])) as lake:
            for start in 0, 6:
                lake.append(events(range(start, start + 6)))
            Nightly(home / "waiting", UNHURRIED).call(lake.path)
            lake.append(events(range(12, 18)))
            Nightly(home / "running", UNHURRIED).interrupt(lake.path, 7)
            Nightly(home / "arrival", BY_ARRIVAL).interrupt(lake.path, 7, finish=True)
    for unwanted in (*folder.rglob("*.lock"), *folder.rglob("catalog.db")):
        unwanted.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(temporary))
        shutil.make_archive(str(Path(sys.argv[1]).absolute()), "xztar", temporary, owner="root", group="root")
