"""The shortcuts that a node can offer for the rows of a log, if it is the first node that those rows meet."""

from abc import ABC, abstractmethod

from engine._arrow.arrays import Int64s
from engine._graph.node import Node
from engine._graph.segment import Segment
from engine._kernels.windows.combiner import Combiner


class TakesLogRows(Node, ABC):
    """A node that may take the batches of a log as its `Preparer` makes them, with no rows or steps changed."""

    @abstractmethod
    def reads_log(self) -> bool:
        """Whether this node does take them so. Otherwise none of the shortcuts applies."""

    def combiner(self) -> Combiner | None:
        """Return a new kernel that aggregates rows for its operators on any thread, if there can be one."""
        return None

    def combining_horizon(self, watermarks: Int64s) -> Int64s:
        """Return, for each watermark, the time after which its `combiner` may take a row."""
        return self.horizon(watermarks)


def first_node(segment: Segment, log: int) -> TakesLogRows | None:
    """Return the node that alone takes a log's rows in this segment, if it offers shortcuts."""
    node = segment.paths[log][0][0]
    return node if isinstance(node, TakesLogRows) and node.reads_log() else None
