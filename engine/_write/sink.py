"""The contract between `write` and a sink. A sink knows its own system, and `delivery` owns the protocol."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pyarrow as pa

from engine._errors import JobError

FILE_COMMIT_SECONDS = 30.0
"""The `commit_seconds` of the sinks to which each commit adds a file."""


@dataclass(frozen=True)
class Layout:
    """What a sink is told about its table of output before any row is read."""

    key: tuple[str, ...] = ()
    """The columns that identify a result, which are its key and its window's bounds. Other rows have none."""
    is_changelog: bool = False
    """Whether the sink asked for `upserts` and the results update. Each row then has `_diff`, which is +1 or -1."""
    whole_micros: tuple[str, ...] = ()
    """The columns whose times are whole microseconds, whatever their unit."""
    is_new: bool = True
    """Whether this run has yet to commit anything for the sink."""


class CheckpointNumber(int):
    """The number of a checkpoint, with what a sink needs in order to keep out a second copy of the run.

    Two copies of one checkpoint folder go on to make different checkpoints of the same number. A random `stamp` tells
    those apart, and a sink takes rows only while it holds the `previous` checkpoint.
    """

    stamp: int | None
    previous: int | None

    def __new__(cls, number: int, stamp: int | None = None, previous: int | None = None) -> Self:
        self = super().__new__(cls, number)
        self.stamp, self.previous = stamp, previous
        return self

    @classmethod
    def of(cls, number: int | None) -> Self:
        """Wrap a plain number, which has neither a stamp nor a predecessor. None becomes 0."""
        return number if isinstance(number, cls) else cls(max(int(number or 0), 0))

    def is_same(self, other: "CheckpointNumber") -> bool:
        return self == other and (not self.stamp or not other.stamp or self.stamp == other.stamp)

    def check_follows(self, held: int | None) -> None:
        """Raise unless this checkpoint is the next for a sink that holds `held`. The run then asks the sink again."""
        held = CheckpointNumber.of(held)
        if not (held < self if self.previous is None else held.is_same(CheckpointNumber.of(self.previous))):
            raise ConnectionError(f"it has meanwhile taken checkpoint {held} of this run")


class Sink(ABC):
    """A system that takes one table of output. Subclass it, and give an instance to `write(to=...)`.

    Only `publish` is required, and each row then arrives at least once. With `committed` it arrives exactly once.
    A method that raises `ConnectionError`, `TimeoutError` or another `OSError` that may be temporary is called again
    after a wait. Any other exception stops the run, and the same call of `write` later goes on with the same rows.
    """

    upserts: bool = False
    """Set this to get a changelog even under `emit="updates"`, and to refuse updates that have no key."""
    commit_seconds: float = 0.0
    """The mean time between the commits of a run that follows, once a burst is over, if its results go to this sink."""

    @abstractmethod
    def publish(self, run: str, number: int, rows: pa.Table) -> None:
        """Store the rows of one checkpoint, and `number` as the latest of `run`, in one transaction.

        `run` is a random id, which stays the same for as long as the checkpoint folder does. `number` rises from call
        to call, and skips the checkpoints that have no rows. `rows` is mapped from disk, so it may be larger than
        memory. It is empty only if a call of `write` ends before the table has had any row.
        """

    def committed(self, run: str) -> int | None:
        """Return the `number` that `publish` last stored for `run`, or None if there is none."""
        raise NotImplementedError

    def open(self, layout: Layout) -> None:  # noqa: B027
        """Prepare for a call of `write`. By default this does nothing."""

    def check(self, rows: pa.Table) -> None:  # noqa: B027
        """Raise if these rows could never be published. By default this does nothing.

        The run calls it with no rows before it reads any, and with each checkpoint's rows before it commits those.
        """

    def check_rewind(self, run: str, number: int) -> None:
        """Raise unless `rewind` would succeed. By default this raises unless a subclass has defined `rewind`."""
        if not defines(self, "rewind"):
            raise JobError(
                f"rewind_to (--rewind-to) needs every sink to go back, and {name_of(self)} cannot. "
                "Start afresh with a new table and a new checkpoint folder."
            )

    def rewind(self, run: str, number: int) -> None:
        """Remove what `run` published after `number`, which becomes its latest. 0 removes all. It may be repeated."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Release any connection at the end of a call of `write`. By default this does nothing."""


class BuiltInSink(Sink):
    """The base of the sinks that come with Floodmark. Each serves one table at a time, and its `repr` has no secret."""

    layout = Layout()
    folder: Path | None = None
    """The local folder that the sink writes to, if it has one."""

    def open(self, layout: Layout) -> None:
        self.layout = layout

    def note_written(self) -> None:
        """Note that the table is now this run's, so that later rows may add columns to it or widen them."""
        self.layout = replace(self.layout, is_new=False)


def defines(sink: Sink, method: str) -> bool:
    """Whether a sink has replaced one of the optional methods."""
    return getattr(getattr(sink, method), "__func__", None) is not getattr(Sink, method)


def name_of(sink: Sink) -> str:
    """Name a sink in a message. The `repr` of a user's class may show a password, so only its name is used."""
    return repr(sink) if isinstance(sink, BuiltInSink) else f"the sink {type(sink).__name__}"
