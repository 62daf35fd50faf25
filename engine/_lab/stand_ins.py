"""Finds, for each log of a flow, a job that takes the same rows as late. The lab studies that job instead."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from engine._errors import JobError
from engine._plan.timing import gap_column
from engine._spec import flow_steps as steps
from engine._spec.expressions import Expression, parse_expression
from engine._spec.flow_graph import FlowGraph
from engine._spec.options import Options
from engine._spec.quantities import Duration
from engine._spec.windows import Session, length_of


class StandIn(NamedTuple):
    job: Options
    """This job reads the log. Its `where` is the log's own, whose rows do not move the watermark."""
    by_row: bool = False
    """Whether a row is judged by its own time, and not by its windows."""
    grace: Duration | None = None
    """Under a dedupe that judges alone, a row is late only once the watermark is this far past it."""
    later_where: Expression | None = None
    """The rows for which this is not true move the watermark, and are never late."""
    is_exact: bool = True
    """If this is False, the flow may drop, repeat or judge some rows in ways that the job does not."""
    needs_watermark: bool = True


def stand_in_for(flow: FlowGraph, at: int) -> StandIn:
    """Return the stand-in for the log at this position. Of several branches, the strictest decides."""
    log = flow.logs[at]
    found = [_of_branch(log, [flow[each] for each in branch]) for branch in _branches(flow, at)]
    if all(each == found[0] for each in found):
        return found[0]
    if plain := [each for each in found if each.by_row and each.is_exact and each.later_where is None]:
        return plain[0]
    return min(found, key=_patience)._replace(later_where=None, is_exact=False)


def both(first: Expression | None, second: Expression | None) -> Expression | None:
    if first is None or second is None:
        return first or second
    return parse_expression(f"({first}) and ({second})")


def _branches(flow: FlowGraph, at: int) -> Iterator[list[int]]:
    """Yield the steps from this one to each that first judges its rows, or else to the flow's end."""
    if not flow.consumers[at]:
        yield []
    for consumer, _ in flow.consumers[at]:
        for rest in [[]] if flow[consumer].judges_rows else _branches(flow, consumer):
            yield [consumer, *rest]


def _patience(stand_in: StandIn) -> int:
    """Return about how many nanoseconds behind the watermark a row may be."""
    job = stand_in.job
    if stand_in.by_row:
        return 0
    length = (job.window.gap or Duration(0)).nanos if isinstance(job.window, Session) else length_of(job.window) // 2
    return length + job.allowed_lateness.nanos


def _of_branch(log: steps.Log, branch: Sequence[steps.Step]) -> StandIn:
    judge = branch[-1] if branch and branch[-1].judges_rows else None
    dedupes = [each for each in branch if isinstance(each, steps.Dedupe)]
    if judge is None and not dedupes:
        return StandIn(log.job.replace(watermark=None), by_row=True, needs_watermark=False)
    before = branch[:-1] if judge else branch[: branch.index(dedupes[0])]
    job, condition, left = _folded(log.job, before)
    if not isinstance(judge, steps.Windows):
        if judge is None:  # A row that is far behind may yet be a duplicate, and then it is not late.
            return StandIn(job, True, dedupes[0].within, condition, is_exact=False)
        return StandIn(job, True, None, condition, is_exact=not any(map(_changes_rows, left)))
    stage = judge.stage
    options: dict[str, Any] = {name: getattr(stage, name) for name in ("window", "allowed_lateness", "emit")}
    if any(isinstance(each, steps.Columns | steps.Lookups | steps.Explode) for each in left):
        # The key and the gap may be columns that the job cannot make. Only sessions depend on them for lateness.
        if gap_column(stage) is not None:
            return StandIn(job, True, None, condition, is_exact=False)
        if isinstance(stage.window, Session):
            return StandIn(job, True, stage.window.gap, condition, is_exact=False)
        return StandIn(job.replace(**options), later_where=condition, is_exact=False)
    options |= {"key": stage.key, "watermark_per": log.watermark_per}
    if len(left) == 1 and isinstance(dedupe := left[0], steps.Dedupe) and set(stage.key) <= set(dedupe.on):
        options, left = options | {"dedupe": dedupe.on, "dedupe_for": dedupe.within}, []
    # After other steps, `adaptive` knows nothing of gaps that come from a column.
    is_exact = not any(map(_changes_rows, left)) and (gap_column(stage) is None or not before)
    return StandIn(job.replace(**options), later_where=condition, is_exact=is_exact)


def _changes_rows(step: steps.Step) -> bool:
    return isinstance(step, steps.Where | steps.Explode | steps.Dedupe)


def _folded(job: Options, before: Sequence[steps.Step]) -> tuple[Options, Expression | None, list[steps.Step]]:
    """Move leading steps into the job's own options. Return that job, the steps' condition, and the steps left over."""
    condition, before = None, [each for each in before if not isinstance(each, steps.Select)]
    for number, step in enumerate(before):
        try:
            if isinstance(step, steps.Where) and _can_combine([job.where, condition, step.condition]):
                condition = both(condition, step.condition)
            elif isinstance(step, steps.Columns) and not step.functions and _are_new(step.names, job, condition):
                job = job.replace(columns={**job.columns, **step.expressions})
            elif isinstance(step, steps.Lookups) and not step.stage.lookup.keys() & job.lookup.keys():
                job = job.replace(lookup={**job.lookup, **step.stage.lookup})
            else:
                return job, condition, before[number:]
        except JobError:  # Together they pass a limit, or form a cycle.
            return job, condition, before[number:]
    return job, condition, []


def _can_combine(conditions: Sequence[Expression | None]) -> bool:
    """Only conditions that were given as text can be joined by `and`."""
    given = list(filter(None, conditions))
    return len(given) == 1 or all(each.columns is not None for each in given)


def _are_new(names: Sequence[str], job: Options, condition: Expression | None) -> bool:
    """Whether nothing so far uses these names, so that the columns may as well be made first."""
    used = {job.time, job.arrival, job.partition, getattr(job.watermark, "column", None), *job.columns, *job.lookup}
    for expression in filter(None, [job.where, condition, *job.columns.values()]):
        if expression.columns is None:
            return False
        used.update(expression.columns)
    return used.isdisjoint(names)
