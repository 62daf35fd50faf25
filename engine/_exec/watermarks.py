"""Works out the watermark of each segment's output from the watermarks of its inputs."""

from collections.abc import Sequence

import numpy as np

from engine._graph.graph import Graph, Link
from engine._graph.node import Fork
from engine._graph.segment import Segment
from engine._plan.timing import END, UNSET
from engine._run.log_state import LogState
from engine._run.steps import START, Moment, Steps, moment_after, step_to


class Watermarks:
    """The time between the segments of one run.

    `fill` depends on the last watermark before the end of its input. Where several inputs meet, that would depend on
    which of them ends first, and after a node that holds time back, on the cuts between batches. So it is replaced by
    the highest that the logs' own last watermarks allow.
    """

    def __init__(self, graph: Graph, logs: Sequence[LogState]) -> None:
        """`logs` is the run's own list, whose items are replaced as the run goes on."""
        self._graph, self._logs = graph, logs

    def steps_after(self, number: int, steps: Steps, reached: Sequence[Moment], hold: int) -> Steps:
        """Return the steps of a segment's output. The other arguments are those of `Node.output_steps`."""
        steps = self._graph.segments[number].output_steps(steps, reached, hold)
        return self.with_last_before_end(number, steps, reached)

    def moment_on(self, link: Link, reached: Sequence[Moment], hold: int) -> Moment:
        """Return where time stands on a link, given where it stands on the inputs of the link's producer."""
        if isinstance(fork := self._graph.segments[link.producer].nodes[-1], Fork):
            return fork.outlet_moment(link.outlet, reached, hold)
        return moment_after(self.steps_after(link.producer, step_to(*reached[0]), reached, hold), START)

    def with_last_before_end(self, number: int, steps: Steps, reached: Sequence[Moment]) -> Steps:
        """Make the steps that a segment has given the same, at its end, whichever of its inputs ended first."""
        segment = self._graph.segments[number]
        if all(watermark != END for watermark, _ in reached) or not (
            len(reached) > 1 or segment.nodes[0].holds_time_back
        ):
            return steps
        if isinstance(segment.nodes[-1], Fork) or _watermark_after(segment, reached) != END:
            return steps
        watermark, last = moment_after(steps, START)[0], self._last_before_end(number, reached)
        if watermark == END:
            return np.concatenate([step_to(last, UNSET), steps[-1:]])
        # Only rows that the segment holds keep its output from ending, and they may lie past that last watermark.
        return steps if last == UNSET or not len(steps) else step_to(min(watermark, last), UNSET)

    def _last_before_end(self, number: int, reached: Sequence[Moment]) -> int:
        marks = [[log.time.watermark_before_end for log in self._logs]]
        for consumer in range(1, number + 1):
            links = [link for link in self._graph.links if link.consumer == consumer]
            marks.append([self._highest_on(link, marks[link.producer]) for link in links])
        return _highest_after(self._graph.segments[number], marks[number], reached)

    def _highest_on(self, link: Link, marks: Sequence[int]) -> int:
        segment = self._graph.segments[link.producer]
        if isinstance(fork := segment.nodes[-1], Fork):
            return fork.outlet_moment(link.outlet, [(mark, UNSET) for mark in marks], END)[0]
        return _highest_after(segment, marks, [(END, UNSET)] * len(marks))


def _watermark_after(segment: Segment, reached: Sequence[Moment]) -> int:
    return moment_after(segment.output_steps(step_to(*reached[0]), reached, END), START)[0]


def _highest_after(segment: Segment, marks: Sequence[int], reached: Sequence[Moment]) -> int:
    """Return the highest watermark below END that a segment gives when any one input goes back to its mark."""
    choices = ([*reached[:port], (mark, UNSET), *reached[port + 1 :]] for port, mark in enumerate(marks))
    return max((mark for each in choices if (mark := _watermark_after(segment, each)) != END), default=UNSET)
