"""Tells a dict of a flow's logs from the source of its only log, which may be a dict of columns."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from engine._errors import JobError, suggest
from engine._plan.needs import needs_of
from engine._spec.flow_graph import FlowGraph
from engine._spec.quantities import show


def by_log(flow: FlowGraph, given: object) -> dict[int, object]:
    """Return what is given for each log, by the log's number."""
    logs = list(flow.logs.values())
    if len(logs) > 1:
        return _numbered([log.name for log in logs], given)
    name, job = logs[0].name, logs[0].job
    if not isinstance(given, Mapping) or list(given) != [name]:
        return {0: given}
    return {0: given if _is_column(given[name], may_be_text=name in needs_of(job).columns) else given[name]}


def _is_column(value: Any, *, may_be_text: bool) -> bool:
    """Whether a value is a column of scalars. A list of texts is one of paths, unless it `may_be_text`."""
    if isinstance(value, list | tuple):
        first = next((each for each in value if each is not None), "")
        is_source = isinstance(first, Mapping | os.PathLike) or hasattr(first, "columns")
        return may_be_text if isinstance(first, str) else not is_source
    return isinstance(value, pa.Array | pa.ChunkedArray | np.ndarray | range) or type(value).__name__ == "Series"


def _numbered(names: Sequence[str], given: object) -> dict[int, object]:
    if not isinstance(given, Mapping):
        example = ", ".join(f"{name!r}: ..." for name in names[:3])
        raise JobError(f"This flow has several logs, so it takes a dict by their names, such as {{{example}}}.")
    return {number_of(names, name): value for name, value in given.items()}


def number_of(names: Sequence[str], name: object) -> int:
    if name not in names:
        raise JobError(f"The flow has no log called {show(name)}. {suggest(str(name), names)}")
    return names.index(name)


def sources_of(flow: FlowGraph, given: object) -> list[object]:
    """Return the source of every log, in order."""
    found, logs = by_log(flow, given), list(flow.logs.values())
    if absent := [log.name for number, log in enumerate(logs) if number not in found]:
        raise JobError(f"The log {absent[0]!r} has no source. Give one for each of the flow's logs.")
    return [found[number] for number in range(len(logs))]


def schemas_by_log(names: Sequence[str], given: Any) -> list[Any]:
    """Return each log's schema, or None. The schema of an only log may itself be a dict, from columns to types."""
    if len(names) > 1:
        found = {} if given is None else _numbered(names, given)
        return [found.get(number) for number in range(len(names))]
    is_by_name = isinstance(given, Mapping) and list(given) == list(names)
    return [given[names[0]] if is_by_name and not isinstance(given[names[0]], pa.DataType | str) else given]
