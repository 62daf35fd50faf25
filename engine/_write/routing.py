"""Checks the option `to`, which sends tables of output to sinks, and fits a query to those sinks."""

from collections.abc import Mapping
from typing import Any, TypeVar

from engine._errors import JobError, suggest
from engine._graph.query import Query
from engine._write.sink import BuiltInSink, Layout, Sink, name_of

AnyQuery = TypeVar("AnyQuery", bound=Query[Any, Any])


def check_tables(query: Query[Any, Any], sinks: Mapping[str, Sink]) -> None:
    names = query.table_names
    if (unknown := next((table for table in sinks if table not in names), None)) is not None:
        raise JobError(f"to (--to) names the table {unknown!r}, and the output has none. {suggest(unknown, names)}")
    own = [sink for sink in sinks.values() if isinstance(sink, BuiltInSink)]
    if (shared := next((sink for at, sink in enumerate(own) if sink in own[:at]), None)) is not None:
        raise JobError(f"{name_of(shared)} is given for two tables. Make a sink for each.")


def fitted_to_sinks(query: AnyQuery, sinks: Mapping[str, Sink]) -> AnyQuery:
    """Return the query that serves these sinks: one that upserts needs a changelog of results that update."""
    sink, shape = sinks.get(query.output_name), query.output_shape()
    if sink is None or not sink.upserts or not shape.updates:
        return query
    if not shape.key:
        raise JobError(
            f"These results update, and {name_of(sink)} replaces each by its key, window_start and window_end. "
            "Keep those columns as they are, with one row for each window, or use emit='final'."
        )
    if shape.as_changelog is None:
        raise JobError(
            f"These results update, and {name_of(sink)} must get the withdrawal of each row that it has. So no step "
            "after the window may read _firing or the other columns that emit adds, and a function reads every column. "
            "Write that step as an expression over other columns, or use emit='final'."
        )
    return shape.as_changelog()  # type: ignore[return-value]


def layout_of(query: Query[Any, Any], sinks: Mapping[str, Sink], table: str, is_new: bool) -> Layout:
    if table != query.output_name:
        return Layout(is_new=is_new)
    shape = query.output_shape()
    return Layout(shape.key, shape.updates and sinks[table].upserts, shape.whole_micros, is_new)
