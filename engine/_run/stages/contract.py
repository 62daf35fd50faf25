"""What every stage offers, and all that threads, snapshots and Ray know of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import add
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s
from engine._run.counts import EMPTY, NOTHING, Counts, Size
from engine._run.steps import Steps

In = TypeVar("In")
Out = TypeVar("Out")
Dumps: TypeAlias = Mapping[str, Iterable[pa.RecordBatch]]
"""Stages' state, by section, in the order in which it is to be loaded."""

OUTPUT_BYTES = 4 << 20
"""About how much a stage gives, or works through, before it yields."""


@dataclass(frozen=True)
class OnDisk:
    """Batches that are read as they are asked for, mostly in the order of key groups. They may not fit in memory."""

    read: Callable[[], Iterator[pa.RecordBatch]]

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return self.read()


def mapped(
    change: Callable[[pa.RecordBatch], pa.RecordBatch], batches: Iterable[pa.RecordBatch]
) -> Iterable[pa.RecordBatch]:
    """What is on disk stays there."""
    return OnDisk(lambda: map(change, batches)) if isinstance(batches, OnDisk) else list(map(change, batches))


@dataclass(slots=True)
class Flow(Generic[In]):
    """Rows on their way from one stage to the next, with the steps among them.

    After the windows, rows are results, and the positions of steps mean nothing: see `Gathering`.
    """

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


def joined_losses(parts: Iterable[Losses]) -> Losses:
    """Of stages or of shards."""
    some = [each for each in parts if each is not NO_LOSSES]
    if len(some) < 2:
        return some[0] if some else NO_LOSSES
    counts, late = sum((each.counts for each in some), NOTHING), [each.late for each in some if each.late is not None]
    if not late:
        return Losses(counts)
    positions, watermarks = map(np.concatenate, zip(*late, strict=True))
    order = np.argsort(positions, kind="stable")
    return Losses(counts, LateRows(positions[order], watermarks[order]))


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

    def parts(self) -> dict[str, "Stage[Any, Any]"]:
        """The stages that hold its state, by section."""
        return {} if self.section is None else {self.section: self}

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
        """The whole state, which goes on as it was. The key comes first, as key0, key1 and so on."""
        raise NotImplementedError

    def load(self, state: pa.RecordBatch) -> None:
        """Merge in some keys' rows of a `dump`, in their order. Raises ValueError for what no run can have left."""
        raise NotImplementedError


class Chain:
    """Stages in a row."""

    def __init__(self, stages: Sequence[Stage[Any, Any]]) -> None:
        self.stages = stages

    def flows(self, flow: Flow[Any]) -> Iterator[Flow[Any]]:
        flows = iter([flow])
        for stage in self.stages:
            flows = chain.from_iterable(map(stage.process, flows))
        return flows

    @property
    def size(self) -> Size:
        return reduce(add, [stage.size for stage in self.stages]) if self.stages else EMPTY

    def parts(self) -> dict[str, Stage[Any, Any]]:
        return {section: part for stage in self.stages for section, part in stage.parts().items()}

    def dump(self) -> dict[str, list[pa.RecordBatch]]:
        return {section: [stage.dump()] for section, stage in self.parts().items()}

    def load(self, dumps: Dumps) -> None:
        """Its own sections, of those that there are."""
        for section, stage in self.parts().items():
            for state in dumps.get(section, ()):
                stage.load(state)

    def causes_of_size(self, open_windows: int) -> dict[str, int]:
        return {text: size for stage in self.stages for text, size in stage.causes_of_size(open_windows).items()}
