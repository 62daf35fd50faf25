"""Writes the state of a run as a snapshot, and reads it back."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from operator import methodcaller
from types import MappingProxyType
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import buffer_of, numbers_of
from engine._graph.graph import Graph
from engine._graph.query import Query, RunState
from engine._graph.segment import Segment
from engine._graph.tables import StateTable, mapped
from engine._migrations.guessed_types import without_guessed_types
from engine._migrations.snapshots import in_plain_layouts, open_snapshot
from engine._plan.plan import Plan
from engine._snapshot.checks import check_same_job, checked, integers, reading_snapshot, typed
from engine._snapshot.container import Section, pack
from engine._snapshot.lanes import realigned
from engine._snapshot.pages import Pages, PageWriter
from engine._snapshot.saved_log import LOG_SECTIONS, OTHER_COLUMNS, SavedLog, saved_form
from engine._snapshot.upgrade import Probe, not_upgradable

KEY_GROUP = pa.field("key_group", pa.uint16())


def write_snapshot(file: BinaryIO, state: RunState, pages: PageWriter | None = None) -> None:
    """Write a snapshot. With `pages`, the large sections go there, and the snapshot has only their schemas."""
    query, graph, sections = state.query, state.graph, dict[str, Section]()
    headers, own_sections = zip(*map(saved_form, state.logs), strict=True)
    for name, own in zip(query.log_names, own_sections, strict=True):
        sections |= {f"{name} {section}".lstrip(): rows for section, rows in own.items()}
    for segment in graph.segments if sections else ():
        for table, node in segment.owners.items():
            schema, batches = node.tables[table].schema, state.tables.get(table, [])
            if segment.is_keyed:
                batches = mapped(partial(_with_key_groups, segment, table), batches)
                sections[table] = Section(schema.append(KEY_GROUP), batches, _key_groups)
            else:
                sections[table] = Section(schema, batches)
    header = headers[0] if not query.log_names[0] else {"job": query.describe(), "logs": headers}
    header["counts"] = header.get("counts", {}) | {"emitted": state.emitted}
    if (learned := graph.learned) is not None:
        header["later"] = learned
    if pages is not None:
        sections, header["paged"] = pages.take(sections)
    pack(file, header | {"sections": list(sections)}, sections.values())


def _with_key_groups(segment: Segment, table: str, rows: pa.RecordBatch) -> pa.RecordBatch:
    groups = segment.key_groups(table, rows)
    return rows.append_column(KEY_GROUP, pa.Array.from_buffers(KEY_GROUP.type, len(groups), [None, buffer_of(groups)]))


def _key_groups(rows: pa.RecordBatch) -> NDArray[np.uint16]:
    return numbers_of(rows[KEY_GROUP.name], np.uint16)


def _without_key_groups(section: Section) -> Section:
    """Drop the column of key groups, which only orders the stored rows. A reader works them out again."""
    if section.schema.names[-1:] != [KEY_GROUP.name]:
        return section
    kept = range(len(section.schema) - 1)
    return Section(section.schema.remove(len(kept)), mapped(methodcaller("select", kept), section.batches))


def read_snapshot(
    query: Query[Any, Any],
    data: bytes,
    pages: Pages | None = None,
    *,
    upgrade: bool = False,
    probes: Mapping[int, Probe] = MappingProxyType({}),
) -> RunState:
    """Return saved state that has been checked against the query. `probes` are by log."""
    with reading_snapshot():
        header, sections = open_snapshot(data, pages)
        changed = check_same_job(query.describe(), typed(header["job"], dict, "the job"), "snapshot", upgrade=upgrade)
        sections = {
            name: each if name.endswith("input") else _without_key_groups(each) for name, each in sections.items()
        }
        emitted = integers(header["counts"], ["emitted"])["emitted"]
        parts = list(zip(query.jobs, query.log_names, header.get("logs", [header]), strict=True))
    logs, learned = [], header.get("later")
    for number, (job, name, own_header) in enumerate(parts):
        prefix = f"{name} ".lstrip()
        own = {each: sections[prefix + each] for each in LOG_SECTIONS if prefix + each in sections}
        if query.has_job_windows and "windows" in sections:
            own["windows"] = sections["windows"]
        with reading_snapshot():
            own_header = own_header | {"job": query.saved_job(number, own_header["job"], learned)}
        logs.append(SavedLog(job, own_header, own, upgrade, probes.get(number), "steps" in changed).state())
        sections |= {"windows": own["windows"]} if "windows" in own else {}
    # A changed query may have faults of its own.
    with nullcontext() if changed else reading_snapshot():
        graph = query.lower(logs, learned=learned)
    with reading_snapshot():
        if "steps" in changed:
            _check_same_tables(graph, sections, query.log_names)
        are_all_saved = any(log.is_typed for log in logs) and not (
            header.get("omits_empty_tables") or "steps" in changed
        )
        tables = {
            name: _checked_table(sections[name], node.tables[name], logs[0].plan, is_upgraded=bool(changed))
            for name, node in graph.owners.items()
            if name in sections or are_all_saved
        }
    state = RunState(query, logs, graph, tables, emitted)
    for number, (_, _, own_header) in enumerate(parts):
        if own_header.get("may_have_guessed_types") and number in probes:
            state = without_guessed_types(state, number, probes[number])
    return state


def _check_same_tables(graph: Graph, sections: Mapping[str, Section], log_names: Iterable[str]) -> None:
    """Refuse a change of a flow's steps after which some of its saved state would have no place."""
    known = {*graph.owners, *(f"{name} {each}" for name in log_names for each in LOG_SECTIONS)}
    if any(rows.num_rows for name, section in sections.items() if name not in known for rows in section.batches):
        raise not_upgradable("a step would keep its state in another way")


def _checked_table(section: Section, table: StateTable, plan: Plan, *, is_upgraded: bool) -> Iterable[pa.RecordBatch]:
    """Return a section's batches with the columns that the node keeps. Each is checked as it is read."""
    try:
        if len(section.schema) != len(table.schema):
            raise KeyError("its columns are not those that the job keeps")
        section = realigned(in_plain_layouts(section, table.schema), table.schema, plan.rules.is_column)
    except KeyError:
        if is_upgraded:
            raise not_upgradable(OTHER_COLUMNS) from None
        raise
    return mapped(partial(checked, table.schema, table.nullable), section.batches)
