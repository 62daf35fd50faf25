"""What the executor knows of an operator before it runs. Every default is the cautious one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s
from engine._graph.contract import Context, Message, Operator
from engine._graph.edge import Edge, Inlet, key_batch
from engine._graph.growth import Forecast
from engine._graph.order import ResultOrder
from engine._graph.tables import StateTable
from engine._plan.timing import END, UNSET
from engine._run.counts import EMPTY, Size
from engine._run.log_state import LogState
from engine._run.steps import Moment, Steps
from engine._sources.schemas import conform

SPLIT_AT_GROUPS = 1 << 15
"""Routing rows to shards pays once the state has outgrown the cache, or when there are threads to spare."""
_SPLIT_AT_BYTES, _SPLIT_AT_ROWS, _SPARE_THREADS = 4 << 20, 1 << 20, 4


class Scope(Enum):
    """The rows that one instance of an operator must see."""

    ANY_ROWS = auto()
    ONE_KEY = auto()
    ALL_ROWS = auto()


class StepUse(IntEnum):
    """How much an operator must know of the steps of time."""

    LAST = auto()
    """Only where time stands after each batch."""
    AT_ROWS = auto()
    """Also the watermark that each row meets."""
    EVERY = auto()
    """Every step in its place among the rows, with the clock."""


class Deferral(NamedTuple):
    """What one input has brought since its rows began to wait on disk."""

    before: Moment
    after: Moment
    lowest_time: int
    has_rows_behind: bool
    """Whether a row lay before the watermark that it met."""


class Read(NamedTuple):
    """The start of a graph: the rows of one log."""

    log: int
    gives: Edge
    inlet: Inlet | None = None
    """What puts the rows on the edge, if the edge does not do that itself."""


class Outlet(NamedTuple):
    """One of the outputs of a `Fork`, as the input of another node."""

    fork: "Fork"
    number: int
    log: int
    gives: None = None


class Node(ABC):
    """One operator of a graph, fitted to the types of its inputs. Threads share it."""

    scope = Scope.ALL_ROWS
    gives: Edge | None = None
    """The edge of its output, if that is `KeyedRows`. Otherwise it gives tables."""
    order: ResultOrder | None = None
    """The order in which it must get the windows of all shards, if any."""
    holds_time_back = False
    """Whether its output's watermark depends on the `hold` of its state, although it has only one input."""

    keeps_batches = False
    """Whether its state shares memory with its input. A stream then copies pushed rows, which the caller may reuse."""

    # The shortcuts that it allows.
    step_use = StepUse.EVERY
    allows_combining = False
    """Whether rows ahead of the watermark may be aggregated apart, and their dump be loaded in their place."""
    allows_coarse_steps = False
    """Whether the scan may leave out the steps between the lines of `Timing.grain`."""

    def __init__(self, *inputs: "Source") -> None:
        self.inputs = inputs
        self.log: int = inputs[0].log
        """The log in whose account its losses count, if they are its first input's."""

    def edge(self, port: int = 0) -> Any:
        return self.inputs[port].gives

    @abstractmethod
    def operator(self, context: Context) -> Operator[Any, Any]:
        """Return an operator with no state."""

    def output_steps(self, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        """Return the steps of its output, and so its own watermark.

        `steps` have brought its inputs to `reached`. `hold` is that of the `Size` of all its shards together.
        """
        return steps

    def final_clock(self, logs: Sequence[LogState]) -> int | None:
        """Return the clock that its input is to show when it ends, if it needs its own."""
        return None

    @cached_property
    def tables(self) -> Mapping[str, StateTable]:
        """The tables of its state. Their names are their sections in a snapshot."""
        return {}

    def keys_of(self, table: str, rows: pa.RecordBatch) -> _core.Batch:
        """Return the keys of dumped state, which must hash as those of the rows that it came from."""
        return key_batch(rows.columns[: len(self.edge().keys)], rows.num_rows)

    def measure(self, table: str, rows: pa.RecordBatch) -> Size:
        """Return the size, but for its bytes, of state that is not in memory."""
        return EMPTY

    def viewable(self, table: str, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Return those rows of a part of a dump that an operator can load without the rest."""
        return rows

    def converted(self, table: str, rows: pa.RecordBatch, earlier: Self) -> pa.RecordBatch:
        """Convert dumped state from the node of an earlier plan, whose types were narrower."""
        return conform(rows, self.tables[table].schema, {}, "the saved state")

    def forecast(self) -> Forecast:
        """Return a new forecast for a state that is empty. Only a run with a memory limit asks for one."""
        return Forecast()

    def cause_of_size(self, size: Size) -> str:
        """Say what takes its memory, in words that follow "Most of it is" and end in a cure."""
        return "rows that wait for the watermark. Set one that moves, such as bounded(...)"

    def is_worth_splitting(self, size: Size, rows: int, threads: int) -> bool:
        """Whether its state should be shared among threads, after so many rows of the logs."""
        is_large = size.open_windows >= SPLIT_AT_GROUPS or size.state_bytes >= _SPLIT_AT_BYTES
        return is_large or (threads >= _SPARE_THREADS and rows >= _SPLIT_AT_ROWS)

    def visible_steps(self, steps: Steps) -> NDArray[np.bool_]:
        """Mark the steps of a batch that a shard, or a later node, needs even if that shard gets no rows."""
        visible = np.full(len(steps), self.step_use is StepUse.EVERY)
        visible[-1:] = True
        return visible

    def horizon(self, watermarks: Int64s) -> Int64s:
        """Return, for each watermark, the time after which a row is treated the same under any lower watermark."""
        return np.full_like(watermarks, UNSET if self.step_use is StepUse.LAST else END)

    def may_emit(self, deferral: Deferral) -> bool:
        """Whether the rows and steps that wait on disk could give a result or a late row."""
        return True


Source: TypeAlias = Node | Read | Outlet
"""What a node can take its rows from."""


class Fork(Node):
    """A node with several outputs, each with a watermark of its own. Its messages name their `outlet`."""

    @abstractmethod
    def outlet_moment(self, number: int, reached: Sequence[Moment], hold: int) -> Moment:
        """Return where time stands on one output. The other arguments are those of `output_steps`."""


class Stateless(Node):
    """A node that keeps nothing between messages."""


class Transform(Stateless, Operator[pa.Table, pa.Table]):
    """A node that changes each table by itself. It keeps no state, so it is its own operator."""

    scope = Scope.ANY_ROWS

    @abstractmethod
    def change(self, rows: pa.Table) -> pa.Table: ...

    def operator(self, context: Context) -> Self:
        return self

    def process(self, port: int, message: Message[pa.Table]) -> Iterator[Message[pa.Table]]:
        changed = None if message.rows is None else self.change(message.rows)
        steps = self.output_steps(message.steps, (), END)
        yield Message(changed if changed is not None and changed.num_rows else None, steps, message.last)
