"""The user sets a threshold for each of the four vital signs."""

from dataclasses import dataclass
from typing import Self

from engine._spec.quantities import Duration, parse_number, parse_share, parse_span


@dataclass(frozen=True)
class Limits:
    """The doctor's thresholds, before any allowance for the job's delay or the log's pace."""

    lag: Duration
    rate: float
    late: float
    spread: Duration

    @classmethod
    def parse(cls, lag: object, rate: object, late: object, spread: object) -> Self:
        return cls(
            parse_span(lag, "max_lag", zero=True),
            parse_number(rate, "min_rate"),
            parse_share(late, "max_late"),
            parse_span(spread, "max_spread", zero=True),
        )
