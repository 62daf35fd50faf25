"""A part of a graph within which rows need no exchange."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from operator import attrgetter

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine import _core
from engine._arrow.arrays import Int64s, int64_array
from engine._arrow.rows import take_rows
from engine._graph.edge import Edge
from engine._graph.node import Deferral, Node, Read, Scope, Source, Stateless, StepUse
from engine._graph.tables import TableRows
from engine._run.counts import Size
from engine._run.steps import START, Moment, Steps, moment_after


class Segment:
    """Nodes that rows pass through with no exchange. A keyed segment can be shared out by key, and another cannot.

    Only the last node with state may give a watermark of its own, so all its nodes have the time of its inputs.
    """

    def __init__(self, nodes: Sequence[Node], *, feeds_state: bool = False) -> None:
        """`feeds_state` says that a later keyed segment follows this one's watermark, even where no rows come out."""
        self._feeds_state = feeds_state
        self.nodes, self.is_keyed = nodes, nodes[0].scope is Scope.ONE_KEY
        self.stateful = [node for node in nodes if not isinstance(node, Stateless)]
        self.consumers = {source: (node, port) for node in nodes for port, source in enumerate(node.inputs)}
        """The node that takes the output of each node or log, and the port at which it does."""
        self.sources = sources = [each for each in self.consumers if each not in nodes]
        """The inputs of the segment, by port. The first segment's ports are the numbers of the logs."""
        if isinstance(sources[0], Read):
            sources.sort(key=attrgetter("log"))
        self.paths = [list(self._path_from(source)) for source in sources]
        """For each input of the segment, the nodes that its rows go through."""
        self._stateful_paths = [[node for node, _ in path if node in self.stateful] for path in self.paths]
        self._shared = [node for node in nodes if len(self.ports_of(node)) == len(sources)]
        self.edges: Sequence[Edge] = [source.gives for source in sources if source.gives is not None]
        self.can_split = self.is_keyed and bool(self.edges[0].keys)
        self.allows_combining = all(node.allows_combining for node in self.stateful)
        self.allows_coarse_steps = not feeds_state and all(node.allows_coarse_steps for node in self.stateful)
        orders = [node.order for node in nodes if node.order is not None]
        self.order = max(orders, key=attrgetter("whole_windows"), default=None)

    def _path_from(self, source: Source) -> Iterator[tuple[Node, int]]:
        while source in self.consumers:
            yield (step := self.consumers[source])
            source = step[0]

    @cached_property
    def owners(self) -> dict[str, Node]:
        """The node that keeps each table."""
        return {table: node for node in self.stateful for table in node.tables}

    def ports_of(self, node: Node) -> list[int]:
        """Return the inputs of the segment that lead to a node."""
        return [port for port, path in enumerate(self.paths) if any(each is node for each, _ in path)]

    def output_steps(self, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        """Return the steps of the segment's output. The arguments are those of `Node.output_steps`."""
        for node in self._shared:
            steps = node.output_steps(steps, reached, hold)
            reached = [moment_after(steps, START)]
        return steps

    def key_groups(self, table: str, rows: pa.RecordBatch) -> NDArray[np.uint16]:
        return _core.key_groups(self.owners[table].keys_of(table, rows))

    def shares(self, state: Iterable[TableRows], shards: int) -> Iterator[tuple[int, TableRows]]:
        """Yield each part of the state with the number of the shard that owns its keys."""
        for table, rows in state:
            if shards == 1:
                yield 0, (table, rows)
                continue
            for shard, positions in enumerate(_core.route(self.owners[table].keys_of(table, rows), shards)):
                if len(positions):
                    yield shard, (table, take_rows(rows, int64_array(positions)))

    def measure(self, table: str, rows: pa.RecordBatch) -> Size:
        return self.owners[table].measure(table, rows)

    def step_use(self, port: int) -> StepUse:
        return max(node.step_use for node in self._stateful_paths[port])

    def visible_steps(self, port: int, steps: Steps) -> NDArray[np.bool_]:
        return reduce(np.logical_or, (node.visible_steps(steps) for node in self._stateful_paths[port]))

    def horizon(self, port: int, watermarks: Int64s) -> Int64s:
        return reduce(np.maximum, (node.horizon(watermarks) for node in self._stateful_paths[port]))

    def may_emit(self, port: int, deferral: Deferral) -> bool:
        if self._feeds_state and deferral.after != deferral.before:
            return True
        return any(node.may_emit(deferral) for node in self._stateful_paths[port])
