"""A graph of nodes, cut into segments wherever rows must be exchanged."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import pyarrow as pa

from engine._graph.edge import Inlet
from engine._graph.node import Node, Outlet, Read, Scope, Source
from engine._graph.order import ResultOrder
from engine._graph.segment import Segment
from engine._graph.tables import Tables, mapped
from engine._plan.plan import Plan


class Link(NamedTuple):
    """Leads from an output of one segment to a port of a later one. Segments are given by their numbers."""

    producer: int
    outlet: int
    consumer: int
    port: int


class Graph:
    """A query fitted to the types of its logs.

    The first segment reads all the logs, each other one takes the output of earlier ones, and the last has the results.
    """

    awaits_text: Collection[int] = ()
    """The logs from whose rows some step makes text that has no type yet. See `Query.with_text_settled`."""

    def __init__(
        self, last: Node, plans: Sequence[Plan], no_results: Callable[[], pa.Table], later: Plan | None = None
    ) -> None:
        """`plans` are those of the logs. `later` is a plan of its own, if any, whose conventions must be saved."""
        self.plans, self.no_results, self.later = plans, no_results, later
        parts = _cut(_in_order(last))
        last_keyed = max((at for at, nodes in enumerate(parts) if nodes[0].scope is Scope.ONE_KEY), default=0)
        self.segments = [Segment(nodes, feeds_state=at < last_keyed) for at, nodes in enumerate(parts)]
        reads = (each for each in self.segments[0].sources if isinstance(each, Read))
        self.edges: Sequence[Inlet] = [each.inlet or each.gives for each in reads]
        """How the rows of each log enter the graph."""
        self.links = _links(self.segments)
        self._undecided = [plan for plan in plans if not plan.timing.readers["time"].decided]

    @property
    def learned(self) -> Any:
        """What has been learned for the steps after the logs, as JSON for `Query.lower`, or None."""
        return None if self.later is None else self.later.learned.to_json()

    def order_after(self, number: int) -> ResultOrder | None:
        """Return the order in which a later segment must get this segment's output, if one must."""
        orders = (self.segments[link.consumer].order for link in self.links if link.producer == number)
        return next(filter(None, orders), None)

    @property
    def is_stale(self) -> bool:
        """Whether text has shown the zone of its times since the graph was made, so that it must be made again."""
        return bool(self._undecided) and any(plan.timing.readers["time"].decided for plan in self._undecided)

    @cached_property
    def owners(self) -> dict[str, Node]:
        return {table: node for segment in self.segments for table, node in segment.owners.items()}

    def converted(self, tables: Tables, earlier: "Graph") -> Tables:
        """Convert the state of an earlier graph of the same query. State on disk is converted as it is read."""
        return {
            table: mapped(partial(node.converted, table, earlier=earlier.owners[table]), tables[table])
            for table, node in self.owners.items()
            if table in tables
        }


def _in_order(last: Node) -> list[Node]:
    """List each node once, after all the nodes that feed it."""
    found, waiting = dict[Node, None](), [last]
    while waiting:
        inputs = (each.fork if isinstance(each, Outlet) else each for each in waiting[-1].inputs)
        unlisted = [each for each in inputs if isinstance(each, Node) and each not in found]
        if unlisted:
            waiting += reversed(unlisted)
        else:
            found[waiting.pop()] = None
    return list(found)


def _cut(nodes: Sequence[Node]) -> list[list[Node]]:
    """Put a node in the segment of its inputs, if nothing else takes those and that segment meets its scope."""
    consumers = Counter(source for node in nodes for source in node.inputs)
    segments: list[list[Node]] = [[]]
    homes: dict[Source, int] = {source: 0 for source in consumers if isinstance(source, Read)}
    for node in nodes:
        home = homes.get(node.inputs[0], -1)
        follows_alone = all(homes.get(each) == home and consumers[each] == 1 for each in node.inputs)
        if not follows_alone or (segments[home] and node.scope not in (Scope.ANY_ROWS, segments[home][0].scope)):
            home = len(segments)
            segments.append([])
        segments[home].append(node)
        homes[node] = home
    return segments


def _links(segments: Sequence[Segment]) -> list[Link]:
    numbers: dict[Source, int] = {segment.nodes[-1]: number for number, segment in enumerate(segments)}
    return [
        Link(numbers[source.fork], source.number, consumer, port)
        if isinstance(source, Outlet)
        else Link(numbers[source], 0, consumer, port)
        for consumer, segment in enumerate(segments[1:], 1)
        for port, source in enumerate(segment.sources)
    ]
