"""The scorer compares each trial's windows with the exact windows, while both are still being produced.

A trial's window lies within one exact window: it is the same grid window, or a piece of the same session. A window can
only gain rows, so its fullest firing tells how much of the exact window the trial has found.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import Int64s, int64_array, numbers_of
from engine._lab.tune.exact import ExactWindows

Firings = Int64s
"""Each column is a firing: its key's hash, end, row count and, optionally, the highest watermark that its rows met."""
KEY, ENDS, ROWS, MARK = range(4)

_LEAST_WORTH_SCORING = 1 << 18


@dataclass
class Score:
    wrong: int = 0
    missing: int = 0
    worst_error: float = 0.0


class Scorer:
    """The scorer takes the first trial's firings as the exact windows."""

    def __init__(self, trials: int, *, sessions: bool, reaches: NDArray[np.uint64] | None = None) -> None:
        """`reaches` are ascending distances for `overtaken`. If they are given, exact firings must carry marks."""
        self.scores = [Score() for _ in range(trials)]
        self.exact_windows = 0
        self._sessions = sessions
        self._waiting: list[list[Firings]] = [[np.empty((3, 0), np.int64)] for _ in range(trials)]
        self._reaches, self._by_reach = reaches, np.zeros(1 if reaches is None else len(reaches) + 1, np.int64)
        self._size, self._score_at = 0, _LEAST_WORTH_SCORING

    def add(self, trial: int, windows: Firings) -> None:
        self._waiting[trial].append(windows[:MARK])
        self._size += windows.shape[1]
        if self._reaches is not None and not trial:
            passed = windows.compress(windows[MARK] >= windows[ENDS], axis=1)
            reaches = np.searchsorted(self._reaches, (passed[MARK] - passed[ENDS]).view(np.uint64), "right")
            self._by_reach += np.bincount(reaches, minlength=len(self._by_reach))

    def overtaken(self) -> Int64s | None:
        """Count, for each of `reaches`, the windows with a row that met a watermark at least so far past the end."""
        return None if self._reaches is None else np.cumsum(self._by_reach[:0:-1])[::-1]

    @property
    def is_due(self) -> bool:
        """Return whether enough firings are waiting to make `complete_to` worth its cost."""
        return self._size >= self._score_at

    def complete_to(self, watermark: int) -> None:
        """Score the windows that end by `watermark`. Every trial must have reached it and added those firings."""
        self._score(watermark)
        self._size = sum(each.shape[1] for waiting in self._waiting for each in waiting)
        self._score_at = max(self._size * 3 // 2, _LEAST_WORTH_SCORING)

    def _score(self, watermark: int) -> None:
        exact = np.concatenate(self._waiting[0], axis=1)
        complete = exact[ENDS] <= watermark
        exact, self._waiting[0] = exact.compress(complete, axis=1), [exact.compress(~complete, axis=1)]
        self.exact_windows += exact.shape[1]
        if not exact.shape[1]:
            return
        windows = ExactWindows(exact)
        for number in range(1, len(self.scores)):
            found = np.zeros(exact.shape[1] + 1, np.int64)
            rest = np.concatenate([windows.credit(each, found) for each in self._waiting[number]], axis=1)
            if self._sessions and len(pieces := np.flatnonzero(rest[ENDS] <= watermark)):
                owners = _containing_sessions(exact, rest[:, pieces])
                np.maximum.at(found, owners, rest[ROWS, pieces])
                rest = np.delete(rest, pieces[owners >= 0], axis=1)
            self._waiting[number] = [rest]
            short = np.flatnonzero(found[:-1] < exact[ROWS])
            score, missing = self.scores[number], int(np.count_nonzero(found[short] == 0))
            score.missing += missing
            score.wrong += len(short) - missing
            score.worst_error = float(np.max(1 - found[short] / exact[ROWS, short], initial=score.worst_error))


def _containing_sessions(exact: Firings, pieces: Firings) -> NDArray[np.intp]:
    """Return the index of the exact session that contains each piece, or -1 if none of these does.

    A key's exact sessions are disjoint, so a piece lies in the first one that does not end before it.
    """
    candidates = numbers_of(pc.indices_nonzero(pc.is_in(int64_array(exact[KEY]), int64_array(pieces[KEY]))), np.int64)
    both = np.concatenate([pieces, exact[:, candidates]], axis=1)
    order = np.lexsort((both[ENDS], both[KEY]))
    count, places = pieces.shape[1], np.arange(len(order))
    following = order[np.minimum.accumulate(np.where(order >= count, places, places[-1])[::-1])[::-1]]
    owners = np.full(len(order), -1)
    matched = (following >= count) & (both[KEY, following] == both[KEY, order])
    owners[order[matched]] = candidates[following[matched] - count]
    return owners[:count]
