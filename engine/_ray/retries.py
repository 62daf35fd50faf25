"""Starts a call on Ray again, from its last checkpoint, when a worker meets rows that need wider types."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from engine._plan.widening import WiderTypes

Outcome = TypeVar("Outcome")


def until_types_hold(attempt: Callable[[Sequence[WiderTypes]], Outcome]) -> Outcome:
    """Repeat the attempt, each time with all the widenings that the earlier ones have asked for."""
    widenings: list[WiderTypes] = []
    while True:
        try:
            return attempt(widenings)
        except WiderTypes as wider:
            if any(each.schema == wider.schema and each.sample.equals(wider.sample) for each in widenings):
                raise  # Another attempt would stop at the same rows.
            widenings.append(wider)
