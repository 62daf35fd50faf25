"""Creates and removes the files of spilled state."""

import os
import re
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from engine._arrow.blocks import BlockWriter, storing_state

_PREFIX = ".floodmark-spill-"
_OWN = re.compile(re.escape(_PREFIX) + r"\w{8}")


def _lock(folder: Path) -> int | None:
    """Return a descriptor that locks the folder until it is closed, or None if the folder is locked or gone."""
    import fcntl  # Windows has none.

    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if folder.exists():
            return descriptor
    os.close(descriptor)
    return None


def _remove(folder: Path, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's files.
        shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)


class SpillFolder:
    """One run's own folder within the user's, which several runs may share."""

    def __init__(self, parent: Path) -> None:
        """Remove what dead runs have left in `parent`."""
        self._parent, self._making = parent, threading.Lock()
        self._own: Path | None = None
        with storing_state(parent):
            parent.mkdir(parents=True, exist_ok=True)
            for name in filter(_OWN.fullmatch, os.listdir(parent)):
                with suppress(OSError):  # It may be another user's.
                    if (descriptor := _lock(parent / name)) is not None:
                        _remove(parent / name, descriptor, os.getpid())
            tempfile.TemporaryFile(dir=parent).close()

    def new_path(self) -> Path:
        with self._making, storing_state(self._parent):
            while self._own is None:
                folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=self._parent))
                # Until it is locked, another run takes it for a dead one's.
                if (descriptor := _lock(folder)) is not None:
                    self._own, self._removal = folder, weakref.finalize(self, _remove, folder, descriptor, os.getpid())
            return self._own / f"{uuid.uuid4().hex}.spill"

    def close(self) -> None:
        with self._making:
            if self._own is not None:
                self._own = None
                self._removal()


class Scratch:
    """Makes files, and removes those of its own that are of no more use."""

    LEAST_ROOM = 1 << 20
    """Whatever goes to disk is worked on in pieces of at least this many bytes."""

    def __init__(self, new_path: Callable[[], Path]) -> None:
        self._new_path = new_path
        self._made: set[str] = set()

    def writer(self) -> BlockWriter:
        self._made.add(str(path := self._new_path()))
        return BlockWriter(path, mode=0o600)

    def remove(self, paths: Collection[str]) -> None:
        for path in self._made.intersection(paths):
            self._made.discard(path)
            with suppress(OSError):
                os.unlink(path)

    def keep_only(self, paths: Collection[str]) -> None:
        self.remove(self._made.difference(paths))


def give_back_memory() -> None:
    """Return freed memory to the system. Allocators would keep it for a while, and the limit covers the process."""
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()
