"""This module puts the recommendation and its alternatives into words."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from engine._api.wording import count, share, span
from engine._lab.outcome import effect, is_worse_in_both
from engine._lab.subjects import READING_OPTIONS
from engine._lab.tune.comparison import Comparison, grounds_of, traces_of
from engine._lab.tune.engines import ENGINES, SPARK
from engine._lab.tune.rounding import round_delays, rounded_up
from engine._spec.quantities import NANOS, Duration
from engine._spec.watermarks import Bounded, Hindsight, Strategy
from engine._spec.windows import Session

_REFIRED_SHARE = 0.05
"""When allowed lateness is suggested in place of delay, this share of the rows may come after a first result."""


def label(tuning: Comparison, strategy: Strategy | str) -> str:
    """Return the name under which a strategy is shown for the tuning's engine."""
    return (traces_of(tuning).labels or {}).get(str(strategy), str(strategy))


def _outcome(late_share: float, wait: float | None) -> str:
    return f"loses {share(late_share)}" + ("" if wait is None else f" and waits {span(wait)}")


def _row(tuning: Comparison, strategy: Strategy) -> dict[str, Any]:
    return traces_of(tuning).rows[str(strategy)]


def _outcome_of(tuning: Comparison, strategy: Strategy) -> str:
    return _outcome(_row(tuning, strategy)["late_share"], _row(tuning, strategy)["wait_mean"])


def headline(tuning: Comparison) -> str:
    engine = ENGINES[tuning.engine]
    if tuning.recommended is None:
        return "Nothing tried keeps all the limits."
    return f"Recommended for {engine.title}:" if engine.is_other else f"Recommended: {tuning.recommended}"


def text_to_paste(tuning: Comparison) -> str:
    """Return the text for the tuning's own engine. The others' texts have not been replayed under their rules."""
    return tuning.settings.get(tuning.engine, "")


def verdict(tuning: Comparison) -> list[str]:
    grounds, closest = grounds_of(tuning), label(tuning, grounds_of(tuning).closest)
    halves = " on each half of the log" if grounds.keeps_each_half or tuning.recommended is None else ""
    limits = [f"a loss of {share(tuning.max_loss)}{halves}"]
    if grounds.most_wrong is not None:
        limits.append(f"at most {count(grounds.most_wrong)} wrong windows")
    if grounds.most_wait is not None:
        limits.append(f"a mean wait of {span(grounds.most_wait)}")
    outcome, within = _outcome_of(tuning, grounds.closest), ", and ".join(limits)
    if tuning.recommended is None:
        first = f"The limits are {within}. The closest is {closest}, which {outcome}."
    else:
        first = f"That {outcome}, within {within}."
    return list(filter(None, [f"{first} {_wrong_windows(tuning)}".rstrip(), _change(tuning), _bound_note(tuning)]))


def _change(tuning: Comparison) -> str:
    before, after, job = tuning.before, tuning.after, traces_of(tuning).job
    if after is None:
        return ""
    text = effect(before, after)
    if not is_worse_in_both(after, before):
        return text
    if isinstance(job.watermark, Hindsight):
        return f"{text} No live job can match hindsight(), which looks ahead."
    if tuning.changes.keys() & {*READING_OPTIONS, "valid_range"}:
        return f"{text} The job as given misreads the log, so its own figures say little."
    if (engine := ENGINES[tuning.engine]).is_other:
        return f"{text} The job as given does not run as {engine.title} would."
    return f"{text} The job as given breaks another of the limits."


def _wrong_windows(tuning: Comparison) -> str:
    if traces_of(tuning).by_row:
        return ""
    grounds = grounds_of(tuning)
    row = _row(tuning, grounds.closest)
    if not (wrong := row["wrong_windows"] + row["missing_windows"]):
        return "Every window is right."
    if missing := row["missing_windows"]:
        detail = f", and {count(missing)} of those {'is' if missing == 1 else 'are'} missing altogether"
    else:
        detail = f": the worst lacks {share(row['worst_error'])} of its rows"
    text = f"{count(wrong)} of {count(tuning.windows)} windows {'is' if wrong == 1 else 'are'} wrong{detail}."
    if 100 * wrong <= tuning.windows:
        return text
    if grounds.right is None:
        return f"{text} No bound gets 99% of them right."
    was_run = str(grounds.right) in traces_of(tuning).rows
    outcome = f", and {_outcome_of(tuning, grounds.right)}" if was_run else ""
    return f"{text} {label(tuning, grounds.right)} gets 99% of them right{outcome}."


def _bound_note(tuning: Comparison) -> str:
    grounds, exact = grounds_of(tuning), tuning.smallest_bound
    if exact is None:
        return "No fixed bound is long enough: some rows are centuries old. Reject them with valid_range."
    smallest, bound = grounds.smallest or exact, grounds.bound
    note = f"The smallest fixed bound, rounded up, is {label(tuning, smallest)}, which {_outcome_of(tuning, smallest)}."
    if isinstance(bound, Bounded) and bound.delay > exact.delay:
        spare = (
            f"{bound.delay.nanos / exact.delay.nanos - 1:,.0%}"
            if exact.delay.nanos
            else span(bound.delay.total_seconds())
        )
        note += f" {label(tuning, bound)} has {spare} of headroom"
        note += "." if bound == grounds.closest else f", and {_outcome_of(tuning, bound)}."
    return note


def confidence_notes(tuning: Comparison) -> list[str]:
    """Give the range of the loss on stretches that the choice did not see, and then any caveats."""
    if tuning.stretches is None or tuning.loss_range is None:
        return list(tuning.caveats)
    least, most = map(share, tuning.loss_range)
    loss = f"loses {most}" if least == most else f"loses from {least} to {most}"
    over = int(np.count_nonzero(tuning.stretches["late_share"].to_numpy() > tuning.max_loss))
    limit = f"{over} of {len(tuning.stretches)} {'is' if over == 1 else 'are'}" if over else "none is"
    picks = [label(tuning, each) for each in dict.fromkeys(reversed(tuning.stretches["strategy"].to_pylist()))]
    opening = f"Each half of the log alone picks {picks[0]}."
    if len(picks) > 1:
        opening = f"The first half of the log alone picks {picks[0]}, and the second {picks[-1]}."
    tenths = f"On the tenths that it did not see, a half's pick {loss}; {limit} over the limit."
    return [f"{opening} {tenths}", *tuning.caveats]


def other_notes(tuning: Comparison) -> list[str]:
    return [*_engine_notes(tuning), *_lateness_notes(tuning), *_per_key_notes(tuning)]


def _engine_notes(tuning: Comparison) -> Iterator[str]:
    engine, traces = ENGINES[tuning.engine], traces_of(tuning)
    if not engine.is_other:
        return
    note = f"The replay published the watermark every {traces.job.watermark_interval}, as {engine.title} would."
    if lacking := [name for name in engine.lacks if name in tuning.changes]:
        note += f" It ran without the job's {' and '.join(lacking)}, which {engine.title} lacks."
    yield note
    if traces.filters_after_watermarks:
        yield "The rows that WHERE drops moved the watermark, as they do in Flink SQL and not under a job's where."
    if engine is SPARK:
        yield "Spark uses each watermark one micro-batch later, so it may lose fewer rows and wait a trigger longer."
    if traces.by_row:
        yield f"{engine.title} judges the rows of several logs by their lowest watermark, so it may lose fewer."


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
    if (
        not grounds_of(tuning).may_trade_for_lateness
        or not isinstance(bound, Bounded)
        or isinstance(job.window, Session)
    ):
        return
    delays, shares = tuning.curve["delay"], tuning.curve["late_share"].to_numpy()
    nanos = delays.cast(pa.int64()).to_numpy() * float(NANOS[delays.type.unit])
    short = _round(nanos[np.argmax(shares <= _REFIRED_SHARE)])
    refired = shares[np.searchsorted(nanos, short.nanos, "right") - 1] - _row(tuning, bound)["late_share"]
    if 2 * short.nanos <= bound.delay.nanos and refired > 0:
        rest = _round(bound.delay.nanos - short.nanos)
        trade = f"{Bounded(short)} with allowed_lateness={rest} and emit='updates'"
        if ENGINES[tuning.engine].is_other:
            trade = f"a bound of {short} with an allowedLateness of {rest}"
        yield (
            f"If results may be corrected, {trade} loses no more rows than {bound}, and gives each first result "
            f"sooner. About {share(refired)} of the rows then fire their windows again."
        )


def _per_key_notes(tuning: Comparison) -> Iterator[str]:
    if (tried := tuning.per_key) is not None:
        options = ", ".join(f"{name}={value!r}" for name, value in tried["options"].items())
        yield f"With a watermark for each key ({options}), the job {_outcome(tried['late_share'], tried['wait_mean'])}."
    elif grounds_of(tuning).has_tried_keys:
        yield "A watermark for each key (watermark_per='key') would not halve the delay."
