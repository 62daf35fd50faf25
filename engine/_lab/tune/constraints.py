"""A recommendation must meet these constraints on loss, wrong windows and wait."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from engine._errors import JobError
from engine._lab.tune.survey import Survey, by_half
from engine._lab.tune.trial import Trial
from engine._spec.quantities import DurationLike, parse_share, parse_span

DEFAULT_MAX_LOSS = 0.001


@dataclass(frozen=True)
class Constraints:
    loss: float
    wrong_windows: int | float | None
    """An int is a number of windows, and a float is a share of them."""
    wait: float | None
    """This limits the mean wait, in seconds."""

    @classmethod
    def parse(cls, loss: float | str | None, wrong: int | float | str | None, wait: DurationLike | None) -> Self:
        if isinstance(wrong, str) and wrong.strip().isdecimal():
            wrong = int(wrong)
        if type(wrong) is int and wrong < 0:
            raise JobError(f"max_wrong_windows cannot be {wrong}. Give a number of windows, or a share such as '1%'.")
        return cls(
            DEFAULT_MAX_LOSS if loss is None else parse_share(loss, "max_loss"),
            wrong if wrong is None or type(wrong) is int else float(parse_share(wrong, "max_wrong_windows")),
            None if wait is None else parse_span(wait, "max_wait", zero=True).total_seconds(),
        )

    def most_wrong(self, windows: int) -> int:
        limit = self.wrong_windows
        return windows if limit is None else limit if isinstance(limit, int) else int(Fraction(str(limit)) * windows)

    def excess(self, trial: Trial, windows: int) -> float:
        """Return the worse ratio of wrong windows or mean wait to its limit, or 1 if the trial meets both limits."""
        pairs = [(trial.inexact_windows, self.most_wrong(windows)), (trial.mean_wait() or 0, self.wait)]
        return max(
            1 if limit is None or value <= limit else value / limit if limit else math.inf for value, limit in pairs
        )


def keeps_loss(trial: Trial, survey: Survey) -> bool:
    """Return whether the trial stays within the allowed loss on each half of the log."""
    return all(late <= allowed for late, allowed in zip(by_half(trial.late), survey.allowed_by_half, strict=True))
