"""Runs the scheduler's threads one at a time, in an order that a seed chooses.

The scheduler's `threading` is replaced. A thread gives way whenever it takes or leaves a lock, waits, or starts or
joins another, and the seed picks the next from those that can go on. If none can, the run has stalled.
"""

import random
import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

_MOST_STEPS = 200_000


class Stall(BaseException):
    """This is no `Exception`, so that the code under test does not take it for a fault in the input."""


class _Thread:
    def __init__(self, interleaving, target=None, name=None, daemon=None):
        self._interleaving, self._target = interleaving, target
        self.turn, self.can_go_on = threading.Semaphore(0), lambda: True
        # Uneven weights let one thread run far ahead of another.
        self.weight = interleaving.random.choice([1, 1, 5, 50])

    def start(self):
        self._interleaving.threads.append(self)
        threading.Thread(target=self._run, daemon=True).start()
        self._interleaving.give_way()

    def _run(self):
        self.turn.acquire()
        try:
            self._target()
        finally:
            self._interleaving.threads.remove(self)
            self._interleaving.choose()

    def is_alive(self):
        return self in self._interleaving.threads

    def join(self):
        self._interleaving.give_way(lambda: not self.is_alive())


class _Condition:
    """It never wakes a thread that was not notified, so a missing `notify_all` shows as a stall."""

    def __init__(self, interleaving, lock):
        self._interleaving, self._is_held, self._notices = interleaving, False, 0

    def __enter__(self):
        self._interleaving.give_way(lambda: not self._is_held)
        self._is_held = True

    def __exit__(self, *_):
        self._is_held = False
        self._interleaving.give_way()

    def wait(self):
        seen, self._is_held = self._notices, False
        self._interleaving.give_way(lambda: self._notices > seen and not self._is_held)
        self._is_held = True

    def notify_all(self):
        self._notices += 1


class Interleaving:
    def __init__(self, seed):
        self.random, self.choices, self._stall = random.Random(seed), [], None
        self.current = self._caller = _Thread(self)
        self.threads = [self._caller]

    def give_way(self, until=lambda: True):
        """Lets other threads run, and returns once this one is chosen and `until` holds."""
        me = self.current
        me.can_go_on = until
        self.choose()
        me.turn.acquire()
        stall, self._stall = self._stall, None
        if stall is not None:
            raise stall

    def choose(self):
        ready = [thread for thread in self.threads if thread.can_go_on()]
        if not ready:
            self._stall, ready = Stall(f"All {len(self.threads)} threads are waiting."), [self._caller]
        elif len(self.choices) == _MOST_STEPS:
            self._stall, ready = Stall(f"The run has not ended after {_MOST_STEPS:,} steps."), [self._caller]
        (self.current,) = self.random.choices(ready, [thread.weight for thread in ready])
        self.choices.append(self.threads.index(self.current))
        self.current.turn.release()


@contextmanager
def interleaved(seed):
    """Raises `Stall` in the caller if the threads stall, and checks that none outlives the block."""
    interleaving = Interleaving(seed)
    stand_in = SimpleNamespace(
        Thread=partial(_Thread, interleaving),
        Condition=partial(_Condition, interleaving),
        Lock=object,
        current_thread=lambda: interleaving.current,
    )
    with mock.patch("engine._run.schedule.threading", stand_in):
        yield interleaving
    assert len(interleaving.threads) == 1
