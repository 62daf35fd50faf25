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
    """A strategy says how far a partition's event time has come. To write your own, override `watermarks`.

    - Each partition gets a deep copy of the job's instance, which itself never changes. Keep state in attributes.
    - `str()` of the strategy is its name in `tune`'s table, and a snapshot compares it to know that the job is the
      same. By default it is the class and the attributes that the instance starts with.
    - Calls come one at a time, but not always on the caller's thread.
    - An exception, or a result of the wrong shape, stops the stream with a `StateError`.
    - The cost is one Python call for each partition in each batch, so a built-in strategy suits many partitions better.
    """

    def watermarks(self, times: NDArray[np.datetime64], clocks: NDArray[np.datetime64]) -> NDArray[np.datetime64]:
        """Return the partition's watermark after each of its next rows, as a `datetime64` array in any unit.

        This is called once for each batch in which the partition has rows. `NaT`, or a value below an earlier one,
        leaves the watermark as it is.

        A row's watermark may depend on that row and earlier ones only. `times.max()` looks ahead, and so makes the
        result depend on where batches end; `np.maximum.accumulate(times)` does not.

        Args:
            times: The rows' event times after `confirm_rows`, as a `datetime64` array. Zoned times are in UTC.
            clocks: The clock at each of those rows.
        """
        raise NotImplementedError

    def on_clock(self, clock: np.datetime64) -> np.datetime64 | None:
        """Return the watermark after `advance(clock=)` has moved the clock, or None, the default, to leave it.

        This is called for each partition that has had a row. It is not called when another partition's rows move the
        clock; use `idle_after` for that. Under `watermark_per`, it takes effect at the key's next row.
        """
        return None

    def save(self) -> Any:
        """Return the state for a snapshot, as a value that JSON can hold.

        The default is the instance's attributes, which may be JSON or NumPy values.
        """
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
    """`never()` gives no watermark, so all windows fire at the end, as in a batch query, and no row is late."""

    def __str__(self) -> str:
        return "never()"


@dataclass(frozen=True, repr=False)
class Monotonic(Strategy):
    """`monotonic()` sets the watermark to the highest event time so far. This suits logs that are in order."""

    def __str__(self) -> str:
        return "monotonic()"


@dataclass(frozen=True, init=False, repr=False)
class Bounded(Strategy):
    """`bounded(delay)` sets the watermark to the highest event time so far, minus `delay`."""

    delay: Duration

    def __init__(self, delay: DurationLike) -> None:
        set_attributes(self, delay=parse_span(delay, "The delay of bounded()", zero=True))

    def __str__(self) -> str:
        return call_text("bounded", self.delay)


@dataclass(frozen=True, repr=False)
class Punctuated(Strategy):
    """`punctuated(column)` sets the watermark to the highest value of that column so far.

    A null leaves the watermark as it is. A value outside the job's `valid_range` or past its `max_future` is ignored,
    and is counted in `Stats.ignored_marks`.
    """

    column: str

    def __post_init__(self) -> None:
        column_name(self.column, "The argument of punctuated()")

    def __str__(self) -> str:
        return call_text("punctuated", quote(self.column))


@dataclass(frozen=True, init=False, repr=False)
class BehindClock(Strategy):
    """`behind_clock(delay)` sets the watermark to the clock minus `delay`, once the partition has had a row.

    The watermark thus moves while the source is quiet. The job needs `arrival`.
    """

    delay: Duration

    def __init__(self, delay: DurationLike) -> None:
        set_attributes(self, delay=parse_span(delay, "The delay of behind_clock()", zero=True))

    def __str__(self) -> str:
        return call_text("behind_clock", self.delay)


@dataclass(frozen=True, init=False, repr=False)
class Percentile(Strategy):
    """`percentile(99%, rows=1000)` trails the highest event time by a percentile of the recent lags.

    The percentile is the nearest rank. It is exact up to 128 ticks, and beyond that is rounded up by under 1/64. A
    partition's state takes 2 bytes for each lag and, from 32 rows on, 256 bytes for each doubling of the longest lag.

    Args:
        share: The percentile, as text such as `"99%"`, which is the default, or as a fraction.
        rows: The number of latest rows whose lags count, up to 1,000,000. The default is 1,000.
    """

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
    """`lag_stddev(k, over=1m)` trails the highest event time by `k` standard deviations of the recent lags.

    A partition's state takes up to 240 bytes.

    Args:
        k: The number of standard deviations.
        over: The span of the clock whose lags count. It moves on in up to eight steps. The default is a minute.
    """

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
    """`by_rate(rate, busy=5s, quiet=2s)` trails the highest event time by more while many rows arrive.

    Args:
        rate: A partition is busy while this second of the clock, or the one before, has more rows than this. Below a
            rate of 1, the period is `1 / rate` seconds.
        busy: The delay while it is busy. The default is 5 seconds.
        quiet: The delay at other times. The default is 2 seconds.
    """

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
    """`adaptive(loss=0.1%)` steers its delay so that about this share of the rows ends up late.

    The delay is a high percentile of the lags. The strategy moves that percentile until nine tenths of `loss` are
    really late for the job's windows. It follows short-term changes in the percentile only if past changes predicted
    late rows. It gives no watermark until the log is older than the percentile, since a young log cannot show long
    lags, and then keeps a margin that wears off. It believes a sudden leap of event time only when 8 rows in a row
    agree. A partition's state takes 192 bytes.

    - It beats a fixed bound where delays change slowly, and about ties where they are steady.
    - It may start after only 8 rows. If these show no disorder and the next ones much, it loses rows early, and waits
      long to make up for them.
    - It cannot foresee. A partition that first appears 45 s behind has lost its rows already, and a fixed bound waits
      less for rare stalls. A run that loses over 1.25 times its target, and over 10 rows, gives a warning.
    - It loses less than it may with several partitions, each of which judges by its own watermark, and with sessions,
      where it does not know that a merge saved a row.
    - If more than `loss` of the rows are years old, it waits for them. Reject them with `valid_range`.

    Args:
        loss: The share of the rows that may be late, as text or as a fraction. The default is `"0.1%"`.
    """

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
    """`hindsight()` reads ahead, and keeps the watermark one tick below the lowest time of any later row.

    It gives the windows of `never()` and loses no row, in memory that follows the log's disorder. It ignores
    partitions. It needs a source that can be read twice, so `start` refuses it.
    """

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
