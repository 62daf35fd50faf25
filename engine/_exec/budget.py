"""Charges each message for the state that it is about to make, and cuts it where that would pass the room."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from engine._graph.contract import KeyedRows, Message
from engine._graph.edge import steps_among
from engine._graph.segment import Segment
from engine._graph.tables import TableRows
from engine._run.counts import Size
from engine._run.scratch import Scratch
from engine._run.steps import POSITION, Moment, Steps


def headroom() -> int:
    """Return the bytes by which one message may take the state past its room. An ordinary batch adds fewer."""
    return 16 * Scratch.LEAST_ROOM


class Cut(NamedTuple):
    head: Message[KeyedRows]
    """The first rows and steps, as many as fit, and at least one of either."""
    rest: Message[KeyedRows] | None
    fits: bool
    """If not, the state should be moved or split before it takes the head."""


class Budget:
    """The forecasts of a keyed segment's nodes, for the state that is in memory together."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self._forecasts = segment, {node: node.forecast() for node in segment.stateful}
        self._paths = [[self._forecasts[node] for node, _ in path if node in self._forecasts] for path in segment.paths]
        self.depends_on_state = any(each.depends_on_state for each in self._forecasts.values())

    def noting(self, state: Iterable[TableRows]) -> Iterator[TableRows]:
        for table, rows in state:
            self._forecasts[self._segment.owners[table]].note_state(table, rows)
            yield table, rows

    def note(self, port: int, rows: KeyedRows | None) -> None:
        if rows is not None:
            for forecast in self._paths[port]:
                forecast.note_rows(rows)

    def growth(self, port: int, size: Size, before: Moment, rows: int, steps: Steps) -> int:
        return sum(forecast.growth(size, before, rows, steps) for forecast in self._paths[port])

    def cut(self, port: int, message: Message[KeyedRows], size: Size, before: Moment, room: int) -> Cut:
        """The message's rows must have been noted. `before` is where time stands on its port."""
        rows, steps, has_room = message.rows, message.steps, size.state_bytes <= room
        count, allowed = 0 if rows is None else rows.count_of_rows, max(room - size.state_bytes, 0) + headroom()
        if self.growth(port, size, before, count, steps) <= allowed:
            return Cut(message, None, has_room)
        # Rows and steps are numbered together, in the order in which they take effect.
        among = steps_among(None if rows is None else rows.positions, steps)[:, POSITION]
        numbers, total = np.minimum(among, count) + np.arange(len(steps)), count + len(steps)

        def growth_of_first(events: int) -> int:
            taken = int(np.searchsorted(numbers, events))
            return self.growth(port, size, before, events - taken, steps[:taken])

        fitting = bisect_right(range(1, total), allowed, key=growth_of_first)
        if total <= 1:
            return Cut(message, None, False)
        taken = int(np.searchsorted(numbers, events := max(fitting, 1)))
        head, rest = (None, None) if rows is None else rows.cut(events - taken)
        return Cut(_message(head, steps[:taken]), _message(rest, steps[taken:]), has_room and fitting > 0)


def _message(rows: KeyedRows | None, steps: Steps) -> Message[KeyedRows]:
    """Steps that come with no rows have the position 0."""
    return Message(rows, steps * np.array([0, 1, 1]) if rows is None else steps)
