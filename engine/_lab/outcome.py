"""Advice is judged by what a run with it loses, and by how long its results wait."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._api import wording
from engine._api.flow import Flow, query_for
from engine._errors import FloodmarkError
from engine._exec.executor import Executor
from engine._exec.replay import Replay, begun
from engine._graph.query import Query, RunState
from engine._lab.subjects import Subject, without_state
from engine._lowering.flow.query import FlowQuery
from engine._lowering.job import JobQuery
from engine._run.log import Log
from engine._run.resources import Resources
from engine._run.result_base import tables_of
from engine._run.results import Stats
from engine._spec.flow_steps import LOG_OPTION_NAMES
from engine._spec.flows import graph_of
from engine._spec.options import Options, windows_alone
from engine._spec.quantities import NANOS
from engine._spec.watermarks import Never

INEXACT = (
    "The flow filters, repeats or judges this log's rows in ways that a replay of the log alone does not. So only the "
    "late rows before and after are the flow's own, and only if the whole flow could be run on the logs again."
)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """An outcome tells what one run over a whole log lost, and how long it waited."""

    rows: int
    """This many rows passed `where`."""
    late: int
    """This many rows were late."""
    rejected: int
    """This many rows were rejected."""
    wait_mean: float | None
    """The mean seconds on the clock from a window's end to its on-time firing, as in the table of `tune`.

    The wait is None under `never()`, if no window ended before the log did, or if the state passed the memory limit.
    """

    @property
    def late_share(self) -> float:
        """This fraction of `rows` was late."""
        return self.late / max(self.rows, 1)

    @property
    def lost(self) -> int:
        """This many rows reached no result, as they were late or rejected."""
        return self.late + self.rejected


def outcome_from(stats: Stats, wait_mean: float | None) -> Outcome:
    rows = stats.rows - stats.filtered + stats.duplicates
    return Outcome(rows=rows, late=stats.late, rejected=stats.rejected, wait_mean=wait_mean)


def waits_longer(after: Outcome, before: Outcome) -> bool:
    return after.wait_mean is not None and before.wait_mean is not None and after.wait_mean > before.wait_mean


def is_worse_in_both(after: Outcome | None, before: Outcome | None) -> bool:
    """Return whether `after` has more late rows and a longer mean wait."""
    return after is not None and before is not None and after.late > before.late and waits_longer(after, before)


def _results(query: Query[Any, Any], sources: Sequence[object], resources: Resources) -> Iterator[Any]:
    """Replay the logs without the warning of late rows, which the lab reports itself."""
    logs = [Log(job, source, resources) for job, source in zip(query.jobs, sources, strict=True)]
    state = RunState.begin(query, [begun(job, log) for job, log in zip(query.jobs, logs, strict=True)])
    with closing(Executor[Any, Any](state, resources)) as executor, closing(Replay(executor, logs).read()) as turns:
        yield from (result for _, result, _ in turns)


def outcome_of(subject: Subject, job: Options, resources: Resources) -> Outcome:
    """Run a variant of the subject's job through the ordinary executor. Raise whatever such a run raises."""
    never_fires = isinstance(job.watermark, Never)
    job = without_state(job) if never_fires or subject.by_row else windows_alone(job)
    job, source = job.replace(emit="updates", early=None, keep=None), subject.open(job, resources)
    if subject.by_row:
        job = subject.for_rows(job, Log(job.replace(order="input", align=None), source, resources).plan.timing.tick)
    query = JobQuery(job) if subject.stand_in.later_where is None else _with_later_where(subject, job)
    total, count = 0.0, 0
    for result in _results(query, [source], resources):
        firings = next(iter(tables_of(result).values()))
        if firings.num_rows:
            waits = _waits_of(firings, by_row=subject.by_row)
            total, count = total + float(waits.sum()), count + len(waits)
    return outcome_from(result.stats, total / count if count and not never_fires else None)


def _with_later_where(subject: Subject, job: Options) -> FlowQuery:
    options: Any = {name: getattr(job, name) for name in LOG_OPTION_NAMES} | {"where": subject.stand_in.job.where}
    assert subject.stand_in.later_where is not None
    flow = Flow(**options).where(subject.stand_in.later_where)
    if job.dedupe:
        flow = flow.dedupe(job.dedupe, within=job.dedupe_for)
    return FlowQuery(
        graph_of(flow.window(job.window, key=job.key, allowed_lateness=job.allowed_lateness, emit="updates"))
    )


def with_counts_of_flow(
    outcomes: Mapping[str, Outcome | None], flow: object, subjects: Sequence[Subject], resources: Resources
) -> Mapping[str, Outcome | None]:
    """Where a log's stand-in is not exact, put the counts of a run of the whole flow into its outcome, if that runs."""
    inexact = [each.name for each in subjects if not each.stand_in.is_exact and outcomes[each.name] is not None]
    if not inexact or not isinstance(flow, Flow) or not all(each.can_be_opened_again for each in subjects):
        return outcomes
    try:
        query, sources = query_for(flow, {each.name: each.source for each in subjects})
        (last,) = deque(_results(query, sources, resources), maxlen=1)
    except FloodmarkError:
        return outcomes
    real = {name: outcome_from(last.stats.logs[name], getattr(outcomes[name], "wait_mean", None)) for name in inexact}
    return {**outcomes, **real}


def _waits_of(firings: pa.Table, *, by_row: bool) -> NDArray[np.float64]:
    """Return the seconds that each on-time firing, or each row in one, waited.

    The end of the log also fires windows that have not ended, which do not count.
    """
    firings = firings.select(["window_end", "_firing", "_watermark", "_fired_at", *(["count"] if by_row else [])])
    firings = firings.filter((pc.field("_firing") == "on_time") & pc.field("_fired_at").is_valid())
    ends, clocks = firings["window_end"], firings["_fired_at"]
    tick = NANOS[clocks.type.unit]
    end_ticks = ends.cast(pa.int64()).to_numpy() * float(NANOS[ends.type.unit] // tick)
    waits: NDArray[np.float64] = (clocks.cast(pa.int64()).to_numpy() - end_ticks) * (tick / 1e9)
    has_ended = (waits >= 0) | firings["_watermark"].is_valid().to_numpy()
    return np.repeat(waits, firings["count"].to_numpy() * has_ended) if by_row else waits[has_ended]


def _late_rows(outcome: Outcome) -> str:
    return f"{outcome.late:,} ({wording.share(outcome.late_share)})"


def effect(before: Outcome | None, after: Outcome) -> str:
    """Return a sentence that compares two outcomes. `before` is None if the job as it was given cannot run."""
    wait = "unknown" if after.wait_mean is None else wording.span(after.wait_mean)
    if before is None:
        rejected = f", rejected rows {after.rejected:,}" if after.rejected else ""
        return (
            f"The job as given stops with an error. With the changes, late rows are {_late_rows(after)}{rejected}, "
            f"and the mean wait is {wait}."
        )
    parts = [f"late rows go from {_late_rows(before)} to {_late_rows(after)}"]
    if before.rejected != after.rejected:
        parts.append(f"rejected rows from {before.rejected:,} to {after.rejected:,}")
    if before.wait_mean is not None:
        parts.append(f"the mean wait from {wording.span(before.wait_mean)} to {wait}")
    elif after.wait_mean is not None:
        parts.append(f"the mean wait is then {wait}")
    if len(parts) > 1:
        parts[-1] = f"and {parts[-1]}"
    return f"Replayed on this log, {', '.join(parts)}."
