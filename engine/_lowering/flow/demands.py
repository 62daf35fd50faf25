"""Traces what the steps of a flow need back to its logs, so that no other column is read or carried."""

from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate

from engine._join.sides import own_names
from engine._plan.demands import ANY_COLUMN, Demands, copied_columns, stage_demands, through_columns
from engine._plan.derivation import CallColumns
from engine._plan.needs import needs_of
from engine._plan.ordered_steps import rolling_demands, sequence_demands
from engine._spec import flow_steps as steps
from engine._spec.flow_graph import FlowGraph
from engine._spec.joins import RIGHT, sees_order
from engine._spec.options import STAGE_TIME, Options

ORDER = "\0order"
"""Stands, among the wanted columns, for the hidden ones that order the rows of one time."""
_HIDDEN = {STAGE_TIME, ORDER}
_CERTAIN = ("required", "checked")
"""The uses that hold only while every row of the log reaches the step, and its columns come from nowhere else."""


def holders_of(name: str) -> Iterator[str]:
    """Yield the names of the columns of which a name may be a nested field, and then the name itself."""
    return accumulate(name.split("."), "{}.{}".format)


def _is_within(name: str, columns: Collection[str]) -> bool:
    return any(holder in columns for holder in holders_of(name))


class FlowDemands:
    """What is asked of the rows `after` each step, and of the rows `before` it on each of its ports."""

    def __init__(self, flow: FlowGraph) -> None:
        self.own = [_own(flow[at]) for at in range(len(flow))]
        """What each step itself asks of its first input."""
        self.after = [Demands() for _ in range(len(flow))]
        self.before: list[list[Demands]] = [[] for _ in range(len(flow))]
        self.after[-1].ask([ANY_COLUMN], "wanted")
        for at in reversed(range(len(flow))):
            if not flow.is_judged[at]:
                self.after[at].ask([STAGE_TIME], "wanted")
            for port, source in enumerate(flow.inputs(at)):
                asked = passed_on(flow[at], port, self.after[at])
                asked.add(self.own[at] if port == 0 else _of_other_inputs(flow[at]))
                asked.ask(asked["read"] | asked["required"] | _hidden(flow, at, source), "wanted")
                self.before[at].append(asked)
                self.after[source].add(asked)


def _hidden(flow: FlowGraph, at: int, source: int) -> set[str]:
    """Return the hidden columns that a step itself needs."""
    step = flow[at]
    if isinstance(step, steps.Sort | steps.RollingStep | steps.SequenceStep):
        return _HIDDEN
    if isinstance(step, steps.Dedupe) or (isinstance(step, steps.Windows) and sees_order(step.stage)):
        return _HIDDEN if flow.is_judged[source] else {STAGE_TIME}
    return {STAGE_TIME} if isinstance(step, steps.Windows | steps.JoinStep) or not flow.is_judged[source] else set()


def _of_stages(stages: list[Options]) -> Demands:
    found, needs = stage_demands(stages), needs_of(stages[0])
    found.ask(set(needs.required) - {STAGE_TIME}, "required")
    found.ask(set(needs.given(lambda name: False).columns) - {STAGE_TIME}, "read")
    found.ask(needs.labels, "labels")
    return found


def _own(step: steps.Step) -> Demands:
    found = Demands()
    match step:
        case steps.Where():
            found = _of_stages([steps.row_stage(where=step.condition)])
        case steps.Columns():
            found = _of_stages([steps.row_stage(columns=step.expressions)])
            found["required"] = {name for name in found["required"] if not _is_within(name, step.functions)}
            found.ask([ANY_COLUMN] if step.functions else [], "read")
        case steps.Select():
            found.ask(step.names, "required")
        case steps.Explode():
            found.ask([step.column], "required", "read")
        case steps.Lookups():
            found = _of_stages([step.stage])
        case steps.RollingStep():
            found = rolling_demands(step.spec)
        case steps.SequenceStep():
            found = sequence_demands(step.spec)
        case steps.Windows():
            found = _of_stages(step.stages)
        case steps.JoinStep():
            found = _of_side(step, 0, Demands.of(step.condition))
    found.ask(step.labels, "labels", "read", "required")
    return found


def _of_other_inputs(step: steps.Step) -> Demands:
    if not isinstance(step, steps.JoinStep):
        return Demands()
    found = _of_side(step, RIGHT, Demands.of(step.condition))
    found.ask(step.right_key, "labels", "read", "required")
    return found


def _of_side(step: steps.JoinStep, side: int, asked: Demands) -> Demands:
    """Turn demands on joined rows into demands on one side, which may or may not have each column."""

    def names(name: str) -> Iterator[str]:
        # The left side needs the name without its suffix too, or the right side's column would not get the suffix.
        for own in own_names(name, side, step.suffix):
            yield from (holder.removesuffix(step.suffix) + own[len(holder) :] for holder in holders_of(own))
            yield own

    return _without(asked.renamed(names), _CERTAIN)


def _without(demands: Demands, uses: Iterable[str]) -> Demands:
    found = demands.renamed(lambda name: [name])
    for use in uses:
        found.pop(use, None)
    return found


def _apart_from(demands: Demands, made: Collection[str]) -> Demands:
    """Leave out the demands on these columns, which a step makes, and on their fields."""
    return demands.renamed(lambda name: () if _is_within(name, made) else [name])


def passed_on(step: steps.Step, port: int, later: Demands) -> Demands:
    """Return what later steps ask of one input, by way of this step."""
    match step:
        case steps.Where() | steps.Dedupe():
            return _without(later, ["checked"])
        case steps.Columns():
            found = through_columns(_without(_apart_from(later, step.functions), ["required"]), step.expressions)
            found["required"] = _apart_from(later, dict(step.columns))["required"]
            return found
        case steps.Select():
            related = {*_HIDDEN, *(holder for name in step.names for holder in holders_of(name))}
            found = later.renamed(lambda name: [name] if name in related or _is_within(name, step.names) else ())
            found.ask(step.names if ANY_COLUMN in later["read"] else (), "read")
            return _without(found, ["required"])
        case steps.Explode():
            return _without(_apart_from(later, [step.column]), ["checked"])
        case steps.Lookups():
            found = later.renamed(lambda name: [name])
            found["required"] = {
                name for name in found["required"] if not _is_within(name.rpartition(".")[0], step.stage.lookup)
            }
            return found
        case steps.RollingStep():
            return _apart_from(later, step.spec.columns)
        case steps.SequenceStep():
            prefixes = [f"{name}." for name in step.spec.steps]
            own = later.renamed(lambda name: {name.removeprefix(prefix) for prefix in prefixes})
            return _without(own, _CERTAIN)
        case steps.Windows():
            return of_window_results(step, later)
        case steps.JoinStep():
            is_shown = port != RIGHT or step.how not in ("semi", "anti")
            return _of_side(step, port, later) if is_shown else Demands()
        case steps.Union():
            return _without(later, ["required"])
    return later.renamed(lambda name: [name])


def of_window_results(step: steps.Windows, later: Demands) -> Demands:
    """Return what later steps ask of the columns whose values the windows give, as keys or by `last` and the like."""
    found = _without(later, [*_CERTAIN, "wanted", "worded"])
    for stage in reversed(step.stages):
        copied = copied_columns(stage, CallColumns(stage, lambda name: True).calls)
        found = found.renamed(lambda name, copied=copied: [copied[name]] if name in copied else [])  # type: ignore[misc]
        found["ranked"] -= set(stage.key)  # A key stays a label unless it is plainly a number.
    return found
