"""This module finds the least delay of `bounded` that stays within a loss. Delays are in the survey's ticks."""

from collections.abc import Callable, Sequence

import numpy as np

from engine._lab.tune.survey import Survey, losses, most_late
from engine._plan.timing import END

LateAt = Callable[[Sequence[int]], list[list[int]]]
"""This callback runs the log at each delay, and returns the late rows in its two halves."""

_DELAYS_A_PASS = 7


class BoundSearch:
    def __init__(self, survey: Survey, measure: LateAt, *, rows_may_be_saved: bool) -> None:
        self._measure = measure
        self._longest = END // survey.timing.tick
        delays, late = losses(survey.delays)
        self.allowed = most_late(survey.max_loss, survey.counted)
        self.late: dict[int, int] = dict(zip(delays.tolist(), late.tolist(), strict=True))
        self._at_most: dict[int, int] = {}
        """Upper bounds on the late rows at each delay, since merges may save some of the rows."""
        self._late_in_first_half: dict[int, int] = {}
        self.first_half = survey.half.bound
        enough = self.within(self.allowed)
        if rows_may_be_saved and len(delays) > 1:
            # A row that joins a session or is a duplicate is not late, so the survey gives only an upper bound.
            self.late = {int(delays[-1]): 0}
            if enough or self.first_half:
                spread = np.geomspace(1, float(delays[-1]), _DELAYS_A_PASS + 1)[:-1].astype(np.int64).tolist()
                self._run([0, enough, *spread])
                self._search(survey.allowed_by_half[0])
            else:
                self._at_most = {0: int(late[0])}
        elif enough <= survey.delays.rounded_up_to:
            self._search(None)

    def within(self, allowed: int) -> int:
        """Return the least delay that is known to lose at most `allowed` rows."""
        return min(delay for delay, late in (self._at_most | self.late).items() if late <= allowed)

    def within_half(self, half: int, allowed: int) -> int | None:
        """Return the least delay that was run and loses at most `allowed` rows of one half, if there is one."""
        late = {delay: self.late[delay] - first if half else first for delay, first in self._late_in_first_half.items()}
        return min((delay for delay, count in late.items() if count <= allowed), default=None)

    def _run(self, delays: Sequence[int]) -> None:
        delays = sorted({min(delay, self._longest) for delay in delays})
        for delay, halves in zip(delays, self._measure(delays), strict=True):
            self.late[delay], self._late_in_first_half[delay] = sum(halves), halves[0]

    def _search(self, allowed_in_first_half: int | None) -> None:
        """Narrow down the least delay, relying on loss falling with delay. The first half's is found to within 1%."""
        while True:
            high = min(self.within(self.allowed), self._longest + 1)
            delays = _delays_between(max((delay for delay in self.late if delay < high), default=-1), high)
            if allowed_in_first_half is not None:
                known = self._late_in_first_half
                high = min([self.first_half, *(delay for delay in known if known[delay] <= allowed_in_first_half)])
                self.first_half, low = high, max((delay for delay in known if delay < high), default=-1)
                if high <= self._longest and 100 * (high - low) > high:
                    delays += _delays_between(low, high)
            if not delays:
                return
            self._run(delays)


def _delays_between(low: int, high: int) -> list[int]:
    evenly = {low + (high - low) * part // (_DELAYS_A_PASS + 1) for part in range(1, _DELAYS_A_PASS + 1)}
    return sorted(evenly - {low})
