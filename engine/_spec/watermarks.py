"""The classes behind `engine.watermarks`, and the parsing of their text."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine._errors import JobError, StateError
from engine._spec.attributes import attributes_of, from_json, set_attributes, stable_text, to_json
from engine._spec.grammar import call_text, column_name, parse_call, quote
from engine._spec.quantities import (
    Duration,
    DurationLike,
    number_text,
    parse_count,
    parse_number,
    parse_share,
    parse_span,
    share_text,
    show,
)

_MOST_RECENT_ROWS = 1_000_000


class Strategy:
    """Says how far a partition's event time has come. Subclass it, and override `watermarks`, to write your own.

    Each partition gets a deep copy of the job's instance, so state belongs in attributes.
    """

    def watermarks(self, times: NDArray[np.datetime64], clocks: NDArray[np.datetime64]) -> NDArray[np.datetime64]:
        """Return the partition's watermark after each of its next rows. NaT leaves it as it is, and it never falls.

        `times` are the rows' event times and `clocks` the clock at each. A row's watermark may depend on that row
        and earlier ones only, or the result would depend on where batches end.
        """
        raise NotImplementedError

    def on_clock(self, clock: np.datetime64) -> np.datetime64 | None:
        """Return the watermark after `advance(clock=)` has moved the clock with no row, or None to leave it."""
        return None

    def save(self) -> Any:
        """Return the state for a snapshot, as a value that JSON can hold. The default is the instance's attributes."""
        saved = {}
        for name, value in attributes_of(self).items():
            try:
                saved[name] = to_json(value)
            except (TypeError, RecursionError) as error:
                raise StateError(
                    f"Cannot save {type(self).__name__}.{name} in a snapshot ({error}): only JSON and NumPy values "
                    "are saved by default. Override save() and load()."
                ) from None
        return saved

    def load(self, state: Any) -> None:
        """Restore, in a fresh copy, the state that `save` returned."""
        set_attributes(self, **{name: from_json(value) for name, value in state.items()})

    def __str__(self) -> str:
        """Snapshots compare this text, so it is the same in every process."""
        return stable_text(self)

    def __repr__(self) -> str:
        return f"<{self}>"


@dataclass(frozen=True, repr=False)
class Never(Strategy):
    """No watermark: everything fires at the end, as in a batch query, and no row is late."""

    def __str__(self) -> str:
        return "never()"


@dataclass(frozen=True, repr=False)
class Monotonic(Strategy):
    """The watermark is the highest event time so far. This suits logs that are in order."""

    def __str__(self) -> str:
        return "monotonic()"


@dataclass(frozen=True, init=False, repr=False)
class Bounded(Strategy):
    """The watermark is the highest event time so far, minus `delay`."""

    delay: Duration

    def __init__(self, delay: DurationLike) -> None:
        set_attributes(self, delay=parse_span(delay, "The delay of bounded()", zero=True))

    def __str__(self) -> str:
        return call_text("bounded", self.delay)


@dataclass(frozen=True, repr=False)
class Punctuated(Strategy):
    """The watermark is the highest value of `column` so far. Nulls leave it as it is."""

    column: str

    def __post_init__(self) -> None:
        column_name(self.column, "The argument of punctuated()")

    def __str__(self) -> str:
        return call_text("punctuated", quote(self.column))


@dataclass(frozen=True, init=False, repr=False)
class BehindClock(Strategy):
    """The watermark is the clock minus `delay`, once the partition has had a row.

    It moves while the source is quiet.
    """

    delay: Duration

    def __init__(self, delay: DurationLike) -> None:
        set_attributes(self, delay=parse_span(delay, "The delay of behind_clock()", zero=True))

    def __str__(self) -> str:
        return call_text("behind_clock", self.delay)


@dataclass(frozen=True, init=False, repr=False)
class Percentile(Strategy):
    """The delay is a percentile of the lags of the last `rows` rows. `share` is kept as a fraction."""

    share: float
    rows: int

    def __init__(self, share: float | str = "99%", rows: int | str = 1000) -> None:
        set_attributes(
            self,
            share=parse_share(share, "The share of percentile()"),
            rows=parse_count(rows, "The rows of percentile()", _MOST_RECENT_ROWS),
        )

    def __str__(self) -> str:
        return call_text("percentile", share_text(self.share), rows=self.rows)


@dataclass(frozen=True, init=False, repr=False)
class LagStddev(Strategy):
    """The delay is `k` standard deviations of the lags in the last `over` of the clock."""

    k: float
    over: Duration

    def __init__(self, k: float | str, over: DurationLike = "1m") -> None:
        set_attributes(
            self, k=parse_number(k, "The k of lag_stddev()"), over=parse_span(over, "The period of lag_stddev()")
        )

    def __str__(self) -> str:
        return call_text("lag_stddev", number_text(self.k), over=self.over)


@dataclass(frozen=True, init=False, repr=False)
class ByRate(Strategy):
    """The delay is `busy` while more than `rate` rows a second arrive, and otherwise `quiet`."""

    rate: float
    busy: Duration
    quiet: Duration

    def __init__(self, rate: float | str, busy: DurationLike = "5s", quiet: DurationLike = "2s") -> None:
        set_attributes(
            self,
            rate=parse_number(rate, "The rate of by_rate()"),
            busy=parse_span(busy, "The busy delay of by_rate()", zero=True),
            quiet=parse_span(quiet, "The quiet delay of by_rate()", zero=True),
        )

    def __str__(self) -> str:
        return call_text("by_rate", number_text(self.rate), busy=self.busy, quiet=self.quiet)


@dataclass(frozen=True, init=False, repr=False)
class Adaptive(Strategy):
    """Steers its delay so that about the share `loss` of the rows ends up late. `loss` is kept as a fraction."""

    loss: float

    def __init__(self, loss: float | str = "0.1%") -> None:
        set_attributes(self, loss=parse_share(loss, "The loss of adaptive()"))
        if not 0 < self.loss < 1:
            raise JobError(
                f"The loss of adaptive() must lie between 0% and 100%, not at {share_text(self.loss)}. "
                "To lose nothing, use hindsight() or never()."
            )

    def __str__(self) -> str:
        return call_text("adaptive", loss=share_text(self.loss))


@dataclass(frozen=True, repr=False)
class Hindsight(Strategy):
    """Looks ahead in a source that can be read twice, so that windows close as early as they can and no row is late."""

    def __str__(self) -> str:
        return "hindsight()"


_KINDS: dict[str, type[Strategy]] = {
    "never": Never,
    "monotonic": Monotonic,
    "bounded": Bounded,
    "punctuated": Punctuated,
    "behind_clock": BehindClock,
    "percentile": Percentile,
    "lag_stddev": LagStddev,
    "by_rate": ByRate,
    "adaptive": Adaptive,
    "hindsight": Hindsight,
}


def parse_strategy(value: object) -> Strategy:
    if isinstance(value, str):
        return parse_call(value, "watermark strategy", _KINDS, "bounded(5s)")
    if not isinstance(value, Strategy):
        raise JobError(f"watermark cannot be {show(value)}. Give text such as 'bounded(5s)', or a Strategy instance.")
    built_in, own = isinstance(value, tuple(_KINDS.values())), type(value).watermarks is not Strategy.watermarks
    if built_in == own:
        raise JobError(f"{type(value).__name__} must subclass Strategy itself, and override watermarks(times, clocks).")
    return value
