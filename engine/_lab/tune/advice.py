"""This module puts the recommendation and its alternatives into words."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from engine._api.wording import count, share, span
from engine._lab.tune.comparison import Comparison, grounds_of, traces_of
from engine._lab.tune.rounding import round_delays, rounded_up
from engine._spec.changes import upgrade_note
from engine._spec.quantities import NANOS, Duration
from engine._spec.watermarks import Bounded, Strategy
from engine._spec.windows import Session

_REFIRED_SHARE = 0.05
"""When allowed lateness is suggested in place of delay, this share of the rows may come after a first result."""


def _outcome(late_share: float, wait: float | None) -> str:
    return f"loses {share(late_share)}" + ("" if wait is None else f" and waits {span(wait)}")


def _row(tuning: Comparison, strategy: Strategy) -> dict[str, Any]:
    return traces_of(tuning).rows[str(strategy)]


def _outcome_of(tuning: Comparison, strategy: Strategy) -> str:
    return _outcome(_row(tuning, strategy)["late_share"], _row(tuning, strategy)["wait_mean"])


def headline(tuning: Comparison) -> str:
    return "Nothing tried keeps all the limits." if tuning.recommended is None else f"Recommended: {tuning.recommended}"


def verdict(tuning: Comparison) -> str:
    grounds = grounds_of(tuning)
    limits = [f"a loss of {share(tuning.max_loss)} on each half of the log"]
    if grounds.most_wrong is not None:
        limits.append(f"at most {count(grounds.most_wrong)} wrong windows")
    if grounds.most_wait is not None:
        limits.append(f"a mean wait of {span(grounds.most_wait)}")
    outcome, windows = _outcome_of(tuning, grounds.closest), _wrong_windows(tuning)
    if tuning.recommended is None:
        return f"They are {', and '.join(limits)}. The closest is {grounds.closest}, which {outcome}. {windows}"
    return f"It {outcome}, within {', and '.join(limits)}. {windows}"


def _wrong_windows(tuning: Comparison) -> str:
    grounds = grounds_of(tuning)
    row = _row(tuning, grounds.closest)
    if not (wrong := row["wrong_windows"] + row["missing_windows"]):
        return "Every window is right."
    if row["missing_windows"]:
        detail = f", and {count(row['missing_windows'])} of those are missing altogether"
    else:
        detail = f": the worst lacks {share(row['worst_error'])} of its rows"
    text = f"{count(wrong)} of {count(tuning.windows)} windows {'is' if wrong == 1 else 'are'} wrong{detail}."
    if 100 * wrong <= tuning.windows:
        return text
    if grounds.right is None:
        return f"{text} No bound gets 99% of them right."
    was_run = str(grounds.right) in traces_of(tuning).rows
    outcome = f", and {_outcome_of(tuning, grounds.right)}" if was_run else ""
    return f"{text} {grounds.right} gets 99% of them right{outcome}."


def bound_note(tuning: Comparison) -> str:
    smallest, bound = tuning.smallest_bound, grounds_of(tuning).bound
    if smallest is None:
        return "No fixed bound is long enough: some rows are centuries old. Reject them with valid_range."
    note = f"The smallest fixed bound is {smallest}, which {_outcome_of(tuning, smallest)}."
    if isinstance(bound, Bounded) and bound.delay > smallest.delay:
        spare = f"{bound.delay.nanos / smallest.delay.nanos - 1:,.0%}" if smallest.delay.nanos else bound.delay
        note += f" {bound} has {spare} of headroom over that"
        note += "." if bound == grounds_of(tuning).closest else f", and {_outcome_of(tuning, bound)}."
    return note


def other_notes(tuning: Comparison) -> list[str]:
    return [*_lateness_notes(tuning), *_partition_notes(tuning), *_per_key_notes(tuning)]


def _round(nanos: float) -> Duration:
    return Duration(rounded_up(nanos, round_delays(1)) or int(nanos))


def _lateness_notes(tuning: Comparison) -> Iterator[str]:
    """Advise on trading delay for allowed lateness. Only the sum of the two decides which rows are lost."""
    job, bound = traces_of(tuning).job, grounds_of(tuning).bound
    if job.allowed_lateness.nanos:
        if job.emit == "final":
            yield (
                f"With emit='final', a result waits for the allowed_lateness of {job.allowed_lateness} too, on top of "
                "these waits. As a delay it would lose the same rows; emit='updates' gives a result before it."
            )
        return
    if not isinstance(bound, Bounded) or isinstance(job.window, Session):
        return
    delays, shares = tuning.curve["delay"], tuning.curve["late_share"].to_numpy()
    nanos = delays.cast(pa.int64()).to_numpy() * float(NANOS[delays.type.unit])
    short = _round(nanos[np.argmax(shares <= _REFIRED_SHARE)])
    refired = shares[np.searchsorted(nanos, short.nanos, "right") - 1] - _row(tuning, bound)["late_share"]
    if 2 * short.nanos <= bound.delay.nanos and refired > 0:
        rest = Duration(bound.delay.nanos - short.nanos)
        yield (
            f"If results may be corrected, {Bounded(short)} with allowed_lateness={rest} and emit='updates' loses the "
            f"same rows as {bound}, and gives each first result {rest} sooner. {share(refired)} of the rows "
            "then fire their windows again."
        )


def _partition_notes(tuning: Comparison) -> Iterator[str]:
    job, grounds = traces_of(tuning).job, grounds_of(tuning)
    wait = _row(tuning, grounds.closest)["wait_mean"]
    if not len(holdups := grounds.holdups) or not wait or job.max_hold is not None or holdups.mean() < wait / 2:
        return
    usual, worst = float(np.quantile(holdups, 0.25)), float(holdups.max())
    cause = f"Most of the wait is for the slowest partition, which trails by {span(holdups.mean())} on average"
    if worst > 10 * usual and job.idle_after is None:
        hold = _round(max(10 * usual, 1) * 1e9)
        cure = f"idle_after={hold} stops the wait while one is silent, and max_hold={hold} while it is slow"
    else:
        cure = f"A max_hold under {span(usual)} shortens it, at the price of that partition's rows"
    yield f"{cause} and {span(worst)} at most. {cure}. floodmark doctor names it. {upgrade_note(['max_hold'])}"


def _per_key_notes(tuning: Comparison) -> Iterator[str]:
    if (tried := tuning.per_key) is not None:
        options = ", ".join(f"{name}={value!r}" for name, value in tried["options"].items())
        outcome = _outcome(tried["late_share"], tried["wait_mean"])
        yield f"With a watermark for each key ({options}), the job {outcome}. {upgrade_note(['watermark_per'])}"
    elif grounds_of(tuning).has_tried_keys:
        yield "A watermark for each key (watermark_per='key') would need much the same delay."


def holdout_notes(tuning: Comparison) -> list[str]:
    rows = tuning.holdout.to_pylist()
    return [
        f"{opening} {row['strategy']}, which {_outcome(row['first_late_share'], row['first_wait_mean'])} there. "
        f"On the second half it {_outcome(row['second_late_share'], row['second_wait_mean'])}"
        + (", which is over the limit." if row["second_late_share"] > tuning.max_loss else ".")
        for opening, row in zip(("The first half of the log picks", "Its smallest bound is"), rows, strict=False)
    ]
