"""The operator that passes on the rows of several inputs, under the lowest of their watermarks."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from engine._graph.contract import Context, Message, Operator
from engine._graph.node import Node
from engine._plan.timing import END, UNSET
from engine._run.steps import NO_STEPS, Moment, Steps, moment_after, step_to


class UnionNode(Node):
    """A union passes on the rows of all its inputs, which must have one schema.

    The node saves no state, since the watermarks of its inputs follow from those of the logs.
    """

    def operator(self, context: Context) -> "Union":
        return Union(self, context.reached)

    def output_steps(self, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        return step_to(min(watermark for watermark, _ in reached), UNSET)


class Union(Operator[pa.Table, pa.Table]):
    def __init__(self, node: UnionNode, reached: Sequence[Moment]) -> None:
        self._node, self._reached = node, list(reached)

    def process(self, port: int, message: Message[pa.Table]) -> Iterator[Message[pa.Table]]:
        before, steps = min(self._reached)[0], NO_STEPS
        self._reached[port] = moment_after(message.steps, self._reached[port])
        if min(self._reached)[0] > before:
            steps = self._node.output_steps(message.steps, self._reached, END)
        yield Message(message.rows, steps, message.last)
