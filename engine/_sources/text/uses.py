"""Chooses how to read a column of a text file, from what the job does with it."""

from dataclasses import replace

import pyarrow as pa

from engine._arrow.columns import column_type, search_fields
from engine._arrow.types import is_text
from engine._sources.contract import Needs
from engine._sources.description import Files
from engine._sources.text.cells import ColumnUse, TextColumn
from engine._sources.text.layouts import same_name
from engine._times.spelling import NULL_WORDS


def new_column(name: str, files: Files, needs: Needs) -> TextColumn:
    is_only_carried = needs.valued is not None and name not in needs.valued and not needs.as_in_format_2
    if name in needs.times:
        use = ColumnUse.TIME
    elif name in needs.numbers and name not in needs.labels:
        use = ColumnUse.NUMBER
    elif name in needs.ranked:
        use = ColumnUse.RANKED
    elif name in needs.labels:
        use = ColumnUse.VALUE if name in needs.numbers else ColumnUse.LABEL
    else:
        use = ColumnUse.VALUE if name in needs.columns and not is_only_carried else ColumnUse.CARRIED
    earlier = earlier_type(name, needs)
    if needs.as_in_format_2 and use is ColumnUse.RANKED and earlier == pa.string():
        use = ColumnUse.VALUE
    null_words = NULL_WORDS if files.null_values is None else ("", *files.null_values)
    computes = name in needs.numbers or name in needs.ranked
    column = TextColumn(
        name,
        use,
        decimal_mark=files.decimal_mark,
        null_words=null_words,
        is_paired=name in needs.paired,
        may_count=computes and use is ColumnUse.TIME,
        keeps_spelling=is_only_carried and use is ColumnUse.CARRIED,
    )
    given = dict(files.column_types)
    if pinned := same_name(name, given):
        return replace(column, type=given[pinned[0]], pinned=True)
    if earlier is not None:
        return replace(column, type=earlier)
    is_worded = name in needs.worded and not computes and use is not ColumnUse.TIME
    return replace(column, type=pa.string()) if is_worded else column


def earlier_type(name: str, needs: Needs) -> pa.DataType | None:
    """Return the type that earlier rows of the run gave the column, if text can be read as that type."""
    if needs.schema is None or (path := search_fields(needs.schema, name)) is None:
        return None
    type = column_type(needs.schema, path)
    return pa.string() if is_text(type) else type if type in (pa.bool_(), pa.int64(), pa.float64()) else None
