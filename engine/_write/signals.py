"""Holds Ctrl-C and SIGTERM back until a checkpoint has been committed."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_PATIENCE = 0.3
"""The seconds for which Ctrl-C waits on a firing, in the midst of which no checkpoint can be taken."""


class HeldSignals:
    """A second signal is not held. Only the main thread gets signals, so on another this does nothing."""

    def __init__(self, *, active: bool) -> None:
        self._active, self._held_since = active, 0.0
        self.pending: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._hold()
        return self

    def __exit__(self, *failure: object) -> None:
        self._let_through()

    def _hold(self) -> None:
        if self._active and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler that Python did not install, and so could not put back.
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        repeated, self.pending = self.pending is not None, number
        self._held_since = time.monotonic()
        if repeated:
            self._let_through()

    def _let_through(self) -> None:
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            signal.signal(number, handler)
        pending, self.pending = self.pending, None
        if pending is not None:
            signal.raise_signal(pending)

    def stop_holding_ctrl_c(self) -> None:
        """SIGTERM waits on: whoever sent it has a deadline of their own."""
        if self.pending == signal.SIGINT and time.monotonic() - self._held_since > _PATIENCE:
            self.deliver("The same call goes on from the last checkpoint.")

    def deliver(self, note: str = "Progress is saved in the checkpoint: the same call goes on from there.") -> None:
        """Let a held signal do what it would have done. If its handler returns, the run goes on."""
        if self.pending is not None:
            try:
                self._let_through()
            except KeyboardInterrupt as interrupt:
                interrupt.add_note(note)
                raise
            self._hold()
