"""What every stage offers, and all that threads, snapshots and Ray know of one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s
from engine._run.counts import EMPTY, NOTHING, Counts, Size
from engine._run.steps import Steps

In = TypeVar("In")
Out = TypeVar("Out")

OUTPUT_BYTES = 4 << 20
"""About how much a stage gives, or works through, before it yields."""


@dataclass(slots=True)
class Flow(Generic[In]):
    """Rows on their way from one stage to the next, with the steps among them."""

    rows: In | None
    steps: Steps
    last: bool = True
    """No more comes of the batch that these rows came from."""


class KeyedRows(NamedTuple):
    """One shard's rows of a prepared batch."""

    batch: _core.Batch
    positions: NDArray[np.int32] | None
    """None for all."""


class LateRows(NamedTuple):
    positions: Int64s
    """In the batch, in order."""
    watermarks: Int64s
    """Those that they met."""


class Losses(NamedTuple):
    """The rows of a batch that a stage did not take, or took only in part."""

    counts: Counts = NOTHING
    late: LateRows | None = None


NO_LOSSES = Losses()


class Stage(ABC, Generic[In, Out]):
    """One link in the chain, for the keys of one shard. One thread calls it at a time.

    A stage that keeps no state defines `process` alone.
    """

    section: ClassVar[str | None] = None
    """The name of its state in a snapshot."""

    @abstractmethod
    def process(self, flow: Flow[In]) -> Iterator[Flow[Out]]:
        """One flow or more, each of about OUTPUT_BYTES at most. The final one is `last` if `flow` is.

        Nothing else is called until the final one has been taken.
        """

    def take_losses(self) -> Losses:
        """Since the last call."""
        return NO_LOSSES

    @property
    def size(self) -> Size:
        return EMPTY

    def causes_of_size(self, open_windows: int) -> dict[str, int]:
        """What takes the memory, in words that end in a cure, each with its weight in bytes."""
        return {}

    def dump(self) -> pa.RecordBatch:
        """The whole state, which goes on as it was. The key comes first, so that rows can be shared out by it."""
        raise NotImplementedError

    def load(self, state: pa.RecordBatch) -> None:
        """Merge in some keys' rows of a `dump`, in their order. Raises ValueError for what no run can have left."""
        raise NotImplementedError
