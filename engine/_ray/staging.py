"""The staging folder, where tasks leave output and state.

Every attempt at a task writes under names of its own. The driver publishes only the files that are named in the
answers that it has read, so a task that dies or runs twice leaves nothing in the output.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

from engine import _core
from engine._errors import JobError, StateError
from engine._exec.disk.buckets import Bucket
from engine._graph.tables import TableRows
from engine._run.resources import Resources
from engine._run.scratch import Scratch
from engine._write.tables import ResultWriter, staged_path


@dataclass(frozen=True)
class Staging:
    folder: Path
    """Every node sees it at this absolute path."""
    for_sinks: tuple[str, ...] = ()
    """The tables that have sinks."""

    def check_visible(self) -> None:
        if not self.folder.is_dir():
            raise JobError(
                f"A node of the Ray cluster does not see {self.folder.parent}. "
                "Write to a shared file system that every node mounts at the same path."
            )

    @contextmanager
    def writer(self) -> Iterator[ResultWriter]:
        self.check_visible()
        writer = ResultWriter(self.folder, self.for_sinks)
        try:
            yield writer
        except OSError as error:
            raise StateError(
                f"A node of the Ray cluster cannot use {self.folder}: {error}. Check permissions and the free space."
            ) from error
        finally:
            writer.abandon()

    @property
    def scratch(self) -> Scratch:
        """A `Scratch` here. It removes only its own files, so a task that runs again finds all that it was given."""
        return Scratch(partial(staged_path, self.folder))

    def store(self, state: Iterable[TableRows], bucket: Bucket | None = None) -> Bucket:
        """Add state to a bucket of all key groups."""
        bucket, filled = bucket or Bucket(0, _core.KEY_GROUPS), (each for each in state if each[1].num_rows)
        if (first := next(filled, None)) is not None:
            with self.scratch.writer() as writer:
                bucket.saved += ((section, writer.add(rows)) for section, rows in chain([first], filled))
        return bucket


class Allowance(NamedTuple):
    """The memory that one owner may use."""

    limit: int | None = None
    """The limit on its state in memory."""
    room: int | None = None
    """With `spill`, the bytes of state that it keeps in memory."""

    @classmethod
    def of(cls, resources: Resources, owners: int) -> Self:
        if resources.spill is None:
            return cls(resources.memory_limit)
        return cls(resources.spill_limit, resources.room_beside(0) // owners)
