"""Drives a program on threads. Each takes whichever task is ready, later steps first, and the caller is one of them.

No task is long, and what waits between tasks is bounded in bytes.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

from engine._run.program import Applied, Collected, Item, Part, Phase, Program, Work, collected

AHEAD_BYTES = 48 << 20
"""How much may have been read and not yet collected."""
_AHEAD_PER_THREAD, _MOST_SCANNED, _MOST_UNFINISHED = 4, 6, 2


@dataclass
class _OpenPart:
    items: Part[Any]
    ready: deque[tuple[Any, int]] = field(default_factory=deque)
    """The items that have been read, or a failure, each with its bytes."""
    busy: bool = False
    done: bool = False


class InFlight:
    """Work that has been scanned, and not wholly collected."""

    def __init__(self, work: Any, end: Phase, nbytes: int, branches: int) -> None:
        self.work, self.end, self.nbytes = work, end, nbytes
        self.applied: list[deque[Any]] = [deque() for _ in range(branches)]


class Schedule(Generic[Item, Work, Applied, Collected]):
    def __init__(
        self,
        program: Program[Item, Work, Applied, Collected],
        parts: Iterator[Part[Item]],
        threads: int,
        pause: Callable[[Work], bool] | None,
    ) -> None:
        self._program, self._parts, self._threads, self._pause = program, parts, threads, pause
        self._most_bytes, self._most_scanned = (
            (AHEAD_BYTES // 2, 2) if program.is_frugal else (AHEAD_BYTES, _MOST_SCANNED)
        )
        self._changed = threading.Condition(threading.Lock())
        self._open: deque[_OpenPart] = deque()
        self._in_flight: deque[InFlight] = deque()
        self._items_ahead = self._bytes_ahead = self._readers = 0
        self._item_bytes = AHEAD_BYTES // 4
        """What a read that is under way is expected to bring. One small item says little of the next."""
        self._listing = self._listed = self._scanning = self._paused = self._stopping = False
        self._has_rebalanced = False
        """Whether the state has been rebalanced since the last scan."""
        self._count_branches()
        self._input_failure: BaseException | None = None
        self._failure: BaseException | None = None

    def _count_branches(self) -> None:
        # For each branch: how many of `_in_flight` it is through with, and whether a thread is in it.
        self._through, self._applying = [0] * self._program.branches, [False] * self._program.branches

    def run(self, *scanned: InFlight) -> Iterator[tuple[Work, Collected, Phase]]:
        self._in_flight += scanned
        # Daemons, so that a generator that is dropped half way does not keep the process alive.
        workers = [threading.Thread(target=self._serve, name="floodmark", daemon=True) for _ in range(1, self._threads)]
        try:
            for worker in workers:
                worker.start()
            while ready := self._next_to_collect():
                work, applied, phase = ready
                yield from collected(self._program, work, applied, phase)
                with self._changed:
                    self._paused &= bool(self._in_flight)  # The work that holds up the scans is the last.
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._stopping = True
                self._changed.notify_all()
            for worker in workers:
                if worker.is_alive() and worker is not threading.current_thread():
                    worker.join()

    def _next_to_collect(self) -> tuple[Work, list[Applied], Phase] | None:
        """Wait for outputs to collect, and do other tasks meanwhile."""
        while True:
            with self._changed:
                if self._failure is not None:
                    raise self._failure
                if self._in_flight and all(self._in_flight[0].applied):
                    return self._take_oldest()
                quiet = not self._in_flight and not self._scanning
                if quiet and self._input_failure is not None:
                    raise self._input_failure
                if quiet and self._rebalance_is_due():
                    self._program.rebalance()
                    self._has_rebalanced = True
                    self._count_branches()
                    self._changed.notify_all()
                task = self._claim_task(0)
                if task is None:
                    if quiet and self._listed and not self._open:
                        return None
                    self._changed.wait()
                    continue
            task()

    def _rebalance_is_due(self) -> bool:
        """Whether to rebalance before the next scan. A scan waits for one rebalancing at most.

        The program may want another at once, as when state that has come back from disk is large enough for shards.
        """
        return not self._has_rebalanced and self._program.wants_rebalance()

    def _take_oldest(self) -> tuple[Work, list[Applied], Phase]:
        oldest = self._in_flight[0]
        latest = [each[0] if each[0].last else each.popleft() for each in oldest.applied]
        if not all(each.last for each in latest):
            self._changed.notify_all()
            return oldest.work, latest, Phase.MIDWAY
        self._in_flight.popleft()
        self._bytes_ahead -= oldest.nbytes
        self._through = [count - 1 for count in self._through]
        return oldest.work, latest, oldest.end

    def _serve(self) -> None:
        try:
            while True:
                with self._changed:
                    while not self._stopping and (task := self._claim_task(1)) is None:
                        self._changed.wait()
                    if self._stopping:
                        return
                assert task is not None
                task()
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()

    def _claim_task(self, parity: int) -> Callable[[], None] | None:
        """Choose the next task while the lock is held. `parity` keeps a branch on one thread, and so in one cache."""
        free = [
            branch
            for branch, through in enumerate(self._through)
            if not self._applying[branch]
            and through < len(self._in_flight)
            and len(self._in_flight[through].applied[branch]) < (1 if through else _MOST_UNFINISHED)
        ]
        if free:
            branch = min(free, key=lambda branch: (self._through[branch], branch % 2 != parity))
            self._applying[branch] = True
            return partial(self._apply, branch, self._in_flight[self._through[branch]])
        parts = self._open
        while parts and parts[0].done and not parts[0].ready:
            parts.popleft()
        if self._input_failure is not None:
            return None
        blocked = self._scanning or self._paused or len(self._in_flight) >= self._most_scanned
        if parts and parts[0].ready and not blocked and not self._rebalance_is_due():
            self._scanning, self._has_rebalanced = True, False
            self._items_ahead -= 1
            return partial(self._scan, *parts[0].ready.popleft())
        room = (
            self._items_ahead < _AHEAD_PER_THREAD * self._threads
            and self._bytes_ahead + self._readers * self._item_bytes < self._most_bytes
        )
        # The next item in order is read even with no room, unless collecting will make some.
        starved = len(self._in_flight) < 2
        for part in parts:
            if not part.busy and not part.done and (room or (starved and part is parts[0] and not part.ready)):
                part.busy = True
                self._readers += 1
                return partial(self._read, part)
        if (room or not parts) and not self._listing and not self._listed:
            self._listing = True
            return self._list
        return None

    def _list(self) -> None:
        part: _OpenPart | None
        try:
            items = next(self._parts, None)
            part = None if items is None else _OpenPart(items)
        except Exception as error:
            part = _OpenPart(iter(()), deque([(error, 0)]), done=True)
        with self._changed:
            self._listing, self._listed = False, part is None or part.done
            if part is not None:
                self._open.append(part)
            self._changed.notify_all()

    def _read(self, part: _OpenPart) -> None:
        try:
            item = next(part.items, None)
            nbytes = 0 if item is None else item.nbytes
        except Exception as error:
            item, nbytes = error, 0
        with self._changed:
            part.busy, part.done = False, item is None or isinstance(item, Exception)
            self._readers -= 1
            if item is not None:
                part.ready.append((item, nbytes))
                self._items_ahead += 1
                self._bytes_ahead += nbytes
                self._item_bytes = max(nbytes, self._item_bytes * 7 // 8)
            self._changed.notify_all()

    def _scan(self, item: Item | Exception, nbytes: int) -> None:
        """A fault in the input waits its turn, so that the rows before it give their results first."""
        scanned = failure = None
        try:
            if isinstance(item, Exception):
                raise item
            work = self._program.scan(item)
            end = Phase.PAUSED if self._pause is not None and self._pause(work) else Phase.DONE
            scanned = InFlight(work, end, nbytes, len(self._through))
        except Exception as error:
            failure = error
        with self._changed:
            self._scanning, self._input_failure = False, failure
            if scanned is not None:
                self._in_flight.append(scanned)
                self._paused = scanned.end is Phase.PAUSED or self._program.holds_up_scans(scanned.work)
            self._changed.notify_all()

    def _apply(self, branch: int, scanned: InFlight) -> None:
        applied = self._program.apply(scanned.work, branch)
        with self._changed:
            scanned.applied[branch].append(applied)
            self._through[branch] += applied.last
            self._applying[branch] = False
            self._changed.notify_all()
