"""Checkpoints of a topic that was read between two times, as a release stored them.

    waiting/    a call that ended with finish=False
    running/    a call that was interrupted

Record with `python -m tests.stored.topics tests/stored/v2/topics` on that release.
"""

import shutil
import sys
import tempfile
from contextlib import chdir, closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from engine import Job
from engine._run.progress import observing
from tests.brokers import START, Topic, events

JOB = Job(time="ts", time_unit="s", window="tumbling(1h)", aggregates={"all": "collect(ts)"})
SECONDS = [0, 1, 2, 3, 1, 4, 5, 6, 7, 8, 9]


def at(seconds):
    return datetime.fromtimestamp(START / 1000 + seconds, UTC)


def filled_topic():
    topic = Topic(partitions=1, name="stored")
    topic.send(events(0, *SECONDS))
    return topic


def interrupt_after(rows):
    def interrupt(progress):
        if progress.stats.rows > rows:
            raise KeyboardInterrupt

    return observing(interrupt)


def record():
    with closing(filled_topic()) as topic:
        source = topic.source(start=at(2), end=at(7))
        JOB.write(source, "waiting/out", checkpoint="waiting/saved", finish=False)
        with suppress(KeyboardInterrupt), interrupt_after(1):
            JOB.write(source, "running/out", checkpoint="running/saved", checkpoint_every=1)
    for lock in Path().rglob("*.lock"):
        lock.unlink()


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        record()
        shutil.make_archive(str(archive), "xztar", owner="root", group="root")
