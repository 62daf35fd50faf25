"""Calls of `write` in the working directory, and sinks that fail on request."""

import shutil
from pathlib import Path

import pyarrow as pa

from engine.sinks import Sink
from tests.folders import make_log, write_files
from tests.sinks.targets import FINAL

LOG = make_log(300)
OUT, SAVED = Path("out"), Path("saved")


class Crash(BaseException):
    pass


def write(source, to, job=FINAL, folder=".", **options):
    return job.write(source, folder / OUT, to=to, **{"checkpoint": folder / SAVED, "threads": 1} | options)


def nights(count=3, log=LOG):
    return write_files(Path("logs"), log, count)


def start_afresh():
    for folder in (OUT, SAVED):
        shutil.rmtree(folder, ignore_errors=True)


class Memory(Sink):
    """A user's sink that knows what it holds."""

    def __init__(self):
        self.calls = []

    def publish(self, run, number, rows):
        self.calls.append((run, number, rows))

    def committed(self, run):
        return max((int(number) for own, number, _ in self.calls if own == run), default=None)

    def rows(self):
        return pa.concat_tables(rows for *_, rows in self.calls) if self.calls else []


class Steps:
    """Counts the moments before and after each watched call, and raises `error` at the one numbered `failing`."""

    def __init__(self, failing=None, error=Crash):
        self._failing, self._error, self.seen = failing, error, []

    def _reach(self, moment):
        self.seen.append(moment)
        if self._failing in (moment, len(self.seen) - 1):
            raise self._error

    def watched(self, name, function):
        def call(*arguments, **options):
            self._reach(f"before {name}")
            result = function(*arguments, **options)
            self._reach(f"after {name}")
            return result

        return call

    def on(self, sink, *methods):
        for name in methods or ["publish"]:
            setattr(sink, name, self.watched(name, getattr(sink, name)))
        return sink
