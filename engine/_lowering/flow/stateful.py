"""Fits the steps of one input that keep state to their rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import pyarrow as pa

from engine._arrow.layouts import plain_type
from engine._errors import InputError
from engine._graph.node import Read, Source
from engine._graph.row_type import RowType
from engine._graph.ticks import moment_in_ticks
from engine._lowering.flow.demands import ORDER
from engine._lowering.flow.site import Site, narrowed
from engine._lowering.flow.wiring import AtLog, InFront, Stream
from engine._lowering.job import after_windows, window_stages
from engine._operators.branches import Deduping, ExitToWindows, Sessions
from engine._operators.dedupe import SortedDedupeNode
from engine._operators.dedupe_memory import DedupeRules
from engine._operators.entries import CarriedEntry, LogOrderEntryNode, PreparedEntry
from engine._operators.exits import WindowsExit
from engine._operators.key_by import CarriedRows
from engine._operators.rolling import RollingNode
from engine._operators.row_steps import Computing
from engine._operators.sequence import SequenceNode
from engine._operators.sort import SortNode
from engine._operators.window_rows import WindowRows
from engine._operators.windows_node import WindowsNode
from engine._plan.demands import copied_columns
from engine._plan.lineage import exported_type
from engine._plan.plan import Plan
from engine._plan.timing import END, UNSET
from engine._plan.values import Values
from engine._run.log_state import LogState
from engine._spec import flow_steps as steps
from engine._spec.joins import sees_order
from engine._spec.options import STAGE_TIME
from engine._spec.windows import Session, Window


def _by_key(stream: Stream, key: Sequence[str], site: Site) -> tuple[Source, RowType]:
    """Return what a node takes these rows from by key, and their type, which has a column for each nested key."""
    stream = site.with_fields(stream, key)
    rows = stream.rows
    if name := next((name for name in key if not Values(rows.columns.field(name).type).supported), None):
        raise InputError(
            f"The column {name!r} has the type {rows.columns.field(name).type}, which cannot be a key. "
            "Name a column of numbers, strings or times, or a field of this one."
        )
    return site.wiring.keyed(stream, CarriedEntry(site.name, rows, CarriedRows(rows.schema, STAGE_TIME, key))), rows


def _sorted(stream: Stream, key: Sequence[str], site: Site) -> tuple[SortNode, RowType]:
    source, rows = _by_key(stream, key, site)
    return SortNode(source, [STAGE_TIME, *rows.order.names], f"{site.text} waiting"), rows


def _without_added(stream: Stream, given: RowType, made: Sequence[str], site: Site) -> Stream:
    """Drop the columns that were made only because a nested field is the key, and those that are not wanted."""
    rows = narrowed(stream.rows.only({*given.columns.names, *made}), site.after)
    return stream if rows.schema == stream.rows.schema else stream.then(Computing(site.name, rows))


def sort(step: steps.Sort, stream: Stream, site: Site) -> Stream:
    node, rows = _sorted(stream, (), site)
    return site.narrowed(Stream(rows, node))


def rolling(step: steps.RollingStep, stream: Stream, site: Site) -> Stream:
    source, rows = _by_key(stream, step.spec.key, site)
    node = RollingNode(source, step.spec, rows, site.plan, site.text)
    node.step_name = site.name
    return _without_added(Stream(node.output, node), stream.rows, list(step.spec.columns), site)


class _SequenceOfLogs(SequenceNode):
    """A sequence whose input ends with the latest time of its logs for a clock."""

    logs: Sequence[int]

    def final_clock(self, logs: Sequence[LogState]) -> int:
        latest = [UNSET]
        for log in (logs[each] for each in self.logs if logs[each].is_typed):
            numbers = log.time.dump().numbers
            latest += moment_in_ticks(
                (numbers["highest_time"], numbers["watermark"]), log.plan.timing.tick, self.output.tick
            )
        return min(max(latest), END - 1)


def sequence(step: steps.SequenceStep, stream: Stream, site: Site, logs: Sequence[int]) -> Stream:
    """`logs` are the numbers of the logs that the rows come from."""
    source, rows = _by_key(stream, step.spec.key, site)
    node = _SequenceOfLogs(source, step.spec, rows, site.plan, site.text, partial(narrowed, asked=site.after))
    node.logs, node.step_name = logs, site.name
    return site.narrowed(Stream(node.output, node))


def dedupe(step: steps.Dedupe, stream: Stream, site: Site, longest: Window | None) -> Stream:
    """`longest` is the longest of the windows that follow, which tells the default of `within`."""
    window: Any = {"window": longest} if step.within is None else {}
    stage = steps.row_stage(dedupe=step.on, dedupe_for=step.within, **window)
    if isinstance(stream.origin, InFront):
        return site.narrowed(site.wiring.branch(stream, partial(Deduping, site.plan(stage, stream.rows), site.text)))
    node, rows = _sorted(stream, step.on, site)
    rules = DedupeRules(site.plan(stage, rows), knows_windows=False)
    return _without_added(Stream(rows, SortedDedupeNode(node, rules, site.text)), stream.rows, (), site)


def table_prefix(state_name: str) -> str:
    """The first window's tables have the names that a job gives them."""
    return "" if state_name == "window 1" else f"{state_name} "


def window(step: steps.Windows, stream: Stream, site: Site) -> Stream:
    is_judged, wiring, prefix = not isinstance(stream.origin, AtLog | InFront), site.wiring, table_prefix(site.text)
    stage = step.stage.replace(allowed_lateness=0) if is_judged else step.stage
    if is_judged and sees_order(stage):
        sorting, rows = _sorted(stream, stage.key, site)
        stream = Stream(rows, sorting)
    rows = stream.rows
    plan = site.plan(stage, rows)
    entry = PreparedEntry(site.name, rows, plan, WindowRows(plan))
    node: Source
    if not isinstance(stream.origin, InFront):
        node = window_stages(wiring.keyed(stream, entry), [plan], prefix)
    elif isinstance(stage.window, Session):
        sessions = WindowsNode(Read(stream.origin.log, entry.edge), [plan], f"{prefix}windows")
        node = after_windows(wiring.exit(stream, lambda outlet: Sessions(outlet, entry, sessions)), [plan], prefix)
    else:
        outlet = wiring.exit(stream, lambda outlet: ExitToWindows(outlet, rows, plan))
        node = window_stages(LogOrderEntryNode(outlet, entry), [plan], prefix)
    return window_results(node, plan, rows, site)


def window_results(node: Source, plan: Plan, given: RowType, site: Site) -> Stream:
    """Return the rows that the last stage of a plan gives at this node, from rows of the `given` type."""
    rows, schema = given.without_hidden(), plan.windows_schema
    site.wiring.window_plans[site.text] = plan
    while True:
        rows = _results_of(plan, rows)
        if plan.next is None:
            break
        plan = plan.next
    rows = replace(
        site.wiring.in_flow_ticks(rows), columns=pa.schema([(each.name, plain_type(each.type)) for each in schema])
    )
    if STAGE_TIME not in site.after["wanted"]:
        return site.narrowed(Stream(rows, node))
    key = [name for name in plan.job.key if name in rows.columns.names] if ORDER in site.after["wanted"] else []
    order = {site.hidden(at): name for at, name in enumerate(key)}
    types = [(name, rows.columns.field(own).type) for name, own in order.items()]
    output = narrowed(replace(rows, has_time=True, order=pa.schema(types)), site.after)
    copied = {name: name for name in output.columns.names} | order
    return Stream(output, WindowsExit(node, output, plan.timing, copied))


def _results_of(plan: Plan, rows: RowType) -> RowType:
    @cache
    def computed() -> pa.RecordBatch | None:
        with suppress(InputError):  # The row at fault reports the error in its turn.
            return None if (sample := rows.sample()) is None else plan.rules.kept_rows(sample)
        return None

    schema, sources = plan.outputs.ranked, plan.rules.arguments.sources
    copied = {name: sources.get(each, each) for name, each in copied_columns(plan.job, plan.calls).items()}
    types = {name: exported_type(name, plan.outputs.spelling) for name in schema.names}
    return replace(rows, sample=computed).derived(schema, copied, types)
