"""Selects messages by their own timestamps.

Timestamps need not rise with offsets, so no offset separates the messages before a time from those after it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s


@dataclass
class Selection:
    """Times are in milliseconds. A message with no timestamp has a negative one, and is always selected."""

    since: int | None = None
    until: int | None = None
    taken: Mapping[int, Sequence[Sequence[int]]] = field(default_factory=dict)
    """Pairs of an offset and a time, by partition. Earlier calls took the messages that lie below both of a pair."""
    first_deferred: dict[int, tuple[int, int]] = field(default_factory=dict, compare=False)
    """The offset and the time of each partition's first message that was left for a call with a later end."""

    def selects(self, partition: int, offsets: Int64s, times: Int64s) -> NDArray[np.bool_]:
        """Return which of a partition's next messages to read, and note the first that is deferred."""
        is_selected = np.ones(len(times), np.bool_) if self.since is None else (times >= self.since) | (times < 0)
        for offset, time in self.taken.get(partition, ()):
            is_selected &= (offsets >= offset) | (times >= time)
        if self.until is not None and len(deferred := np.flatnonzero(is_selected & (times >= self.until))):
            self.first_deferred.setdefault(partition, (int(offsets[deferred[0]]), int(times[deferred[0]])))
            is_selected[deferred] = False
        return is_selected
