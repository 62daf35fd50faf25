"""Defers Ctrl-C and SIGTERM until a checkpoint has been committed."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_CTRL_C_WAIT_SECONDS = 0.3
"""Ctrl-C waits this long for windows to finish firing, because no checkpoint can be taken meanwhile."""


class HeldSignals:
    """Defers the first signal until `deliver`, and lets a second one through. It acts only on the main thread."""

    def __init__(self, *, active: bool) -> None:
        self._active, self._held_since = active, 0.0
        self.pending: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._hold()
        return self

    def __exit__(self, *failure: object) -> None:
        self._release()

    def _hold(self) -> None:
        if self._active and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler that Python did not install, and so could not put back.
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        repeated, self.pending = self.pending is not None, number
        self._held_since = time.monotonic()
        if repeated:
            self._release()

    def _release(self) -> None:
        """Restore the original handlers, and raise the pending signal."""
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            signal.signal(number, handler)
        pending, self.pending = self.pending, None
        if pending is not None:
            signal.raise_signal(pending)

    def stop_holding_ctrl_c(self) -> None:
        """Deliver a Ctrl-C that has waited too long. SIGTERM stays deferred, as its sender has its own deadline."""
        if self.pending == signal.SIGINT and time.monotonic() - self._held_since > _CTRL_C_WAIT_SECONDS:
            self.deliver("The same call goes on from the last checkpoint.")

    def deliver(self, note: str = "Progress is saved in the checkpoint: the same call goes on from there.") -> None:
        """Pass a deferred signal to its original handler, and add `note` to a resulting KeyboardInterrupt."""
        if self.pending is not None:
            try:
                self._release()
            except KeyboardInterrupt as interrupt:
                interrupt.add_note(note)
                raise
            self._hold()
