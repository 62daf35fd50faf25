"""Runs a replay's stages on several threads, and gives the results in order.

Any thread takes whichever task is ready, later stages first: a shard's next batch, then the scan of the next batch,
then the reading of the earliest part that nobody is reading. The caller is one of the threads, and it alone collects.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from engine._run.feeds import Part, Position
from engine._run.prepare import Prepared
from engine._run.results import Result
from engine._run.runtime import Runtime, Work
from engine._run.shard import Outcome

Pause = Callable[[Position, int], bool]
"""Asked after each scan, with the position and the rows so far: whether to hold the state still at that point."""

_BATCHES_AHEAD_PER_THREAD = 8
_SCANNED_AHEAD = 6


@dataclass(slots=True)
class Step:
    result: Result
    position: Position
    paused: bool
    """Until the next step is asked for, the runtime holds exactly the rows up to `position`."""


@dataclass
class _Reading:
    batches: Iterator[tuple[Position, Prepared]]
    ready: deque[tuple[Position, Prepared] | BaseException] = field(default_factory=deque)
    busy: bool = False
    done: bool = False


@dataclass
class _Scanned:
    work: Work
    position: Position
    paused: bool
    outcomes: list[Any]
    waiting: int


def run_in_turn(runtime: Runtime, parts: Iterator[Part], pause: Pause | None, executor: Any = None) -> Iterator[Step]:
    """With no reading ahead, so a live source's results are never held back."""
    for part in parts:
        for position, prepared in part():
            if runtime.wants_split:
                runtime.split()
            result = runtime.process(runtime.scan(prepared), executor)
            yield Step(result, position, pause is not None and pause(position, result.stats.rows))


class Pipeline:
    def __init__(self, runtime: Runtime, parts: Iterator[Part], pause: Pause | None) -> None:
        self._runtime, self._parts, self._pause = runtime, parts, pause
        self._threads = runtime.resources.threads
        self._changed = threading.Condition(threading.Lock())
        self._readings: deque[_Reading] = deque()
        self._read_ahead = 0
        self._listing = self._listed = self._scanning = self._held = False
        self._scanned: deque[_Scanned] = deque()
        # For each shard: how many of `_scanned` it has applied, and whether a thread is in it.
        self._applied, self._applying = [0] * len(runtime.shards), [False] * len(runtime.shards)
        self._input_failure: BaseException | None = None
        self._failure: BaseException | None = None

    def __iter__(self) -> Iterator[Step]:
        workers = [
            threading.Thread(target=self._serve, name="floodmark", daemon=True) for _ in range(self._threads - 1)
        ]
        try:
            for worker in workers:
                worker.start()
            while scanned := self._next_applied():
                result = self._runtime.collect(scanned.work, scanned.outcomes)
                yield Step(result, scanned.position, scanned.paused)
                with self._changed:
                    self._held &= not scanned.paused
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._runtime.stopping = True
                self._changed.notify_all()
            for worker in workers:
                if worker.is_alive() and worker is not threading.current_thread():
                    worker.join()
            self._runtime.stopping = False

    def _next_applied(self) -> _Scanned | None:
        while True:
            with self._changed:
                if self._failure is not None:
                    raise self._failure
                if self._scanned and not self._scanned[0].waiting:
                    self._applied = [count - 1 for count in self._applied]
                    return self._scanned.popleft()
                quiet = not self._scanned and not self._scanning
                if quiet and self._input_failure is not None:
                    raise self._input_failure
                if quiet and self._runtime.wants_split:
                    self._runtime.split()
                    self._applied, self._applying = [0] * len(self._runtime.shards), [False] * len(self._runtime.shards)
                    self._changed.notify_all()
                task = self._next_task(0)
                if task is None:
                    if quiet and self._listed and not self._readings:
                        return None
                    self._changed.wait()
                    continue
            task()

    def _serve(self) -> None:
        try:
            while True:
                with self._changed:
                    while not self._runtime.stopping and (task := self._next_task(1)) is None:
                        self._changed.wait()
                    if self._runtime.stopping:
                        return
                assert task is not None
                task()
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()

    def _next_task(self, preference: int) -> Callable[[], None] | None:
        """Claims it. The lock is held."""
        shards = range(len(self._applied))
        idle = [shard for shard in shards if not self._applying[shard] and self._applied[shard] < len(self._scanned)]
        if idle:
            shard = min(idle, key=lambda shard: (self._applied[shard], shard % 2 != preference))
            self._applying[shard] = True
            return partial(self._apply, shard, self._scanned[self._applied[shard]])
        readings = self._readings
        while readings and readings[0].done and not readings[0].ready:
            readings.popleft()
        if self._input_failure is not None:
            return None
        blocked = self._scanning or self._held or len(self._scanned) >= _SCANNED_AHEAD or self._runtime.wants_split
        if readings and readings[0].ready and not blocked:
            self._scanning = True
            self._read_ahead -= 1
            return partial(self._scan, readings[0].ready.popleft())
        room = self._read_ahead < _BATCHES_AHEAD_PER_THREAD * self._threads
        for reading in readings:
            if not reading.busy and not reading.done and (room or (reading is readings[0] and not reading.ready)):
                reading.busy = True
                return partial(self._read, reading)
        if (room or not readings) and not self._listing and not self._listed:
            self._listing = True
            return self._list
        return None

    def _list(self) -> None:
        reading: _Reading | None
        try:
            part = next(self._parts, None)
            reading = None if part is None else _Reading(part())
        except Exception as error:
            reading = _Reading(iter(()), deque([error]), done=True)
        with self._changed:
            self._listing, self._listed = False, reading is None or reading.done
            if reading is not None:
                self._readings.append(reading)
            self._changed.notify_all()

    def _read(self, reading: _Reading) -> None:
        item: tuple[Position, Prepared] | BaseException | None
        try:
            item = next(reading.batches, None)
        except Exception as error:
            item = error
        with self._changed:
            reading.busy, reading.done = False, not isinstance(item, tuple)
            if item is not None:
                reading.ready.append(item)
                self._read_ahead += 1
            self._changed.notify_all()

    def _scan(self, item: tuple[Position, Prepared] | BaseException) -> None:
        """A fault in the input waits its turn, so that the rows before it give their results first."""
        scanned = failure = None
        try:
            if isinstance(item, BaseException):
                raise item
            work, shards = self._runtime.scan(item[1]), len(self._applied)
            paused = self._pause is not None and self._pause(item[0], work.numbers["rows"])
            scanned = _Scanned(work, item[0], paused, [None] * shards, shards)
        except Exception as error:
            failure = error
        with self._changed:
            self._scanning, self._input_failure = False, failure
            if scanned is not None:
                self._scanned.append(scanned)
                self._held = scanned.paused
            self._changed.notify_all()

    def _apply(self, shard: int, scanned: _Scanned) -> None:
        outcome: Outcome = self._runtime.apply(scanned.work, shard)
        with self._changed:
            scanned.outcomes[shard] = outcome
            scanned.waiting -= 1
            self._applied[shard] += 1
            self._applying[shard] = False
            self._changed.notify_all()
