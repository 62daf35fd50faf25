"""What every operator offers to the executor, and the messages that pass between operators."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s
from engine._graph.tables import TableRows
from engine._kernels.windows import operator as kernels
from engine._run.counts import EMPTY, Counts, Size
from engine._run.scratch import Scratch
from engine._run.steps import Moment, Steps

In = TypeVar("In")
Out = TypeVar("Out")

OUTPUT_BYTES = 4 << 20
"""An operator yields after it has made, or worked through, about this many bytes."""


@dataclass(slots=True)
class Message(Generic[In]):
    """Rows on their way to an operator, with the steps of time among them.

    The position of a step means something only among `KeyedRows`, and in the tables that a `Fork` gives. With any
    other table, steps come after the rows.
    """

    rows: In | None
    steps: Steps
    last: bool = True
    """Whether this message ends the batch that it came from."""
    outlet: int = 0
    """The output of a `Fork` by which it leaves."""


class KeyedRows(NamedTuple):
    """Rows of a batch, in the form that keyed operators take."""

    batch: _core.Batch
    positions: NDArray[np.int32] | None
    """The rows of the batch that count, or None for all."""
    columns: Any = None
    """The Arrow data behind the batch, in a form that the rows' `Edge` chooses."""

    @property
    def count_of_rows(self) -> int:
        return self.batch.rows if self.positions is None else len(self.positions)

    def only(self, positions: NDArray[np.int32] | None) -> "KeyedRows":
        return KeyedRows(self.batch, positions, self.columns)

    def cut(self, count: int) -> tuple["KeyedRows | None", "KeyedRows | None"]:
        """Return the first rows and the others. None stands for no rows."""
        positions = np.arange(self.batch.rows, dtype=np.int32) if self.positions is None else self.positions
        head, rest = (self.only(each) if len(each) else None for each in (positions[:count], positions[count:]))
        return head, rest


class LateRows(NamedTuple):
    """The positions of the late rows in their batch, in order, and the watermark that each met."""

    positions: Int64s
    watermarks: Int64s


class Losses(NamedTuple):
    """The rows of one log that an operator did not take, or took only in part."""

    log: int
    counts: Counts
    late: LateRows | None = None


def late_among(losses: Iterable[Losses]) -> LateRows | None:
    """Merge the late rows that several operators or shards have found in one batch."""
    late = [each.late for each in losses if each.late is not None]
    if len(late) < 2:
        return late[0] if late else None
    positions, watermarks = map(np.concatenate, zip(*late, strict=True))
    order = np.argsort(positions, kind="stable")
    return LateRows(positions[order], watermarks[order])


class Disk(NamedTuple):
    """What an operator may use while it works on one bucket of spilled state, or on state that has no key."""

    scratch: Scratch
    room: int
    """The bytes of state that it should keep in memory."""
    limit: int
    """The bytes of state past which the run must stop."""


class Context(NamedTuple):
    """The circumstances in which an operator starts."""

    reached: Sequence[Moment]
    """Where time stands on each of its inputs."""
    consumer: "Operator[Any, Any] | None" = None
    """The operator of the same shard that takes its output."""
    disk: Disk | None = None
    has_limit: bool = False
    """Whether the run has a memory limit, so that small batches are worth their cost."""


class Operator(ABC, Generic[In, Out]):
    """The running form of a `Node`, for the keys of one shard. One thread calls it at a time."""

    @abstractmethod
    def process(self, port: int, message: Message[In]) -> Iterator[Message[Out]]:
        """Take a message of one input, and yield one or more of at most about OUTPUT_BYTES each.

        The final one is `last` if `message` is. Nothing else is called until the final one has been taken.
        """

    def bare_kernel(self) -> kernels.Operator | None:
        """Return its kernel, if a caller may give rows to `_core.apply` itself and call `process` only for output."""
        return None

    def flush(self) -> Iterator[Message[Out]]:
        """Yield any rows that it has held back only to make larger batches. They are no part of its state."""
        return iter(())

    def take_losses(self) -> Sequence[Losses]:
        """Return the losses since the last call."""
        return ()

    @property
    def size(self) -> Size:
        return EMPTY

    def large_parts(self, whole: Size) -> dict[str, int]:
        """Name the parts of its state that an error should blame before the node, each with its weight in bytes."""
        return {}

    def dump(self) -> Iterable[TableRows]:
        """Return a copy of its whole state, as batches of its node's tables."""
        return ()

    def load(self, table: str, rows: pa.RecordBatch) -> None:
        """Merge in some keys' rows of a dump, in their order. Raise ValueError for state that no run can have left."""
        raise NotImplementedError

    def make_room(self) -> bool:
        """Move what can wait to the `Disk`, since state that cannot be split is too large. Return whether it can."""
        return False
