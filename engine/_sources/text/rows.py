"""Chooses the final types of text columns, and turns blocks into rows of those types."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._arrow.bad_cells import BadCells
from engine._arrow.columns import column_names, names_along, search_fields
from engine._arrow.rows import take_rows
from engine._arrow.types import Array
from engine._errors import InputError
from engine._sources.contract import BATCH_ROWS, Chunk, Needs, Piece
from engine._sources.description import Files
from engine._sources.text.blocks import MAX_ROW_BYTES, Block
from engine._sources.text.cells import ColumnUse, TextColumn
from engine._sources.text.delimited import Delimited
from engine._sources.text.json_lines import check_late_fields
from engine._sources.text.layouts import FieldPath, TextLayout
from engine._sources.text.uses import earlier_type, new_column


@dataclass(frozen=True)
class ParsedBlock:
    columns: dict[str, TextColumn]
    """The columns, with types that are wide enough for this block."""
    values: dict[str, Array]
    count: int
    broken: dict[int, str]
    bad_cells: Sequence[BadCells] = ()

    @classmethod
    def parse(cls, file: str, layout: TextLayout, block: Block, columns: Mapping[str, TextColumn]) -> "ParsedBlock":
        if block.too_long:
            start = block.data.to_pybytes().decode(errors="replace")
            return cls({}, {}, 1, {0: f"The line is longer than the limit of {MAX_ROW_BYTES >> 20} MiB: {start!r}."})
        try:
            converted, count, broken = layout.parse(block, columns)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        except pa.ArrowException as error:
            raise InputError(f"{file} cannot be read: {error}. Check its format and delimiter.") from None
        return cls(
            {each.column.name: each.column for each in converted},
            {each.column.name: each.values for each in converted},
            count,
            broken,
            [cells for each in converted for cells in each.bad_cells],
        )

    def has_types_of(self, columns: Mapping[str, TextColumn]) -> bool:
        return all(pa.types.is_null(each.type) or each.type == columns[name].type for name, each in self.values.items())


def _assemble(values: Mapping[FieldPath, Array]) -> pa.RecordBatch:
    """Put nested fields back into their structs."""
    groups: dict[str, dict[FieldPath, Array]] = {}
    for path, array in values.items():
        groups.setdefault(path[0], {})[path[1:]] = array
    arrays = [group[()] if () in group else _assemble(group).to_struct_array() for group in groups.values()]
    return pa.RecordBatch.from_arrays(arrays, names=list(groups))


@dataclass
class TextPiece(Piece):
    layout: TextLayout
    block: Block
    columns: Mapping[str, TextColumn]
    places: Mapping[str, FieldPath]
    parsed: ParsedBlock | None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "parsed": None}

    def chunks(self) -> Iterator[Chunk]:
        """Yield the rows. A column whose cells do not fit its type comes in a wider one."""
        rows = self.parsed or ParsedBlock.parse(str(self.file), self.layout, self.block, self.columns)
        if isinstance(self.layout, Delimited):
            for name, column in rows.columns.items():
                _check_boolean_label(column, self.columns[name].type)
        values = {}
        late = {name: column for name, column in rows.columns.items() if name not in self.columns and column.late_path}
        for name, column in {**self.columns, **late}.items():
            array = rows.values.get(name)
            if array is None or pa.types.is_null(array.type):
                array = nulls_of(rows.count, column.type)
            values[self.places.get(name, column.late_path)] = array
        batch = _assemble(values) if values else pa.record_batch({"": nulls_of(rows.count)}).select([])
        if rows.broken:
            unreadable = np.zeros(rows.count, np.bool_)
            unreadable[list(rows.broken)] = True
            batch = take_rows(batch, pa.array(np.arange(rows.count), mask=unreadable))
        if batch.num_rows:
            broken = dict(sorted(rows.broken.items()))
            yield from Chunk(batch, self.file, broken, bad_cells=rows.bad_cells).cut(2 * BATCH_ROWS)


def _check_boolean_label(column: TextColumn, type_so_far: pa.DataType | None) -> None:
    """Refuse to widen a boolean key to text, because CSV may have spelled the earlier ones as True or as true."""
    if column.use is ColumnUse.LABEL and type_so_far == pa.bool_() != column.type:
        raise InputError(
            f"The column {column.name!r} began with true and false, and later holds other text. Say so from the "
            f"start: --column-type '{column.name}=string', or column_types={{{column.name!r}: 'string'}}."
        )


def schema_of(columns: Mapping[str, TextColumn], places: Mapping[str, FieldPath]) -> pa.Schema:
    return _assemble({places[name]: nulls_of(0, column.type) for name, column in columns.items()}).schema


def finalize_columns(
    columns: dict[str, TextColumn], places: dict[str, FieldPath], needs: Needs, **circumstances: bool
) -> None:
    """Give each column its final type and its path, and drop the columns that the sampled rows lack."""
    for name, column in list(columns.items()):
        if needs.schema is not None and (path := search_fields(needs.schema, name)) is not None:
            # In any other place, its values would lie beside the column that the job reads.
            places[name] = names_along(needs.schema, path)
        if name not in places and pa.types.is_null(column.type) and not column.late_path:
            del columns[name]
            continue
        places.setdefault(name, column.late_path or tuple(name.split(".")))
        if circumstances["has_csv"]:
            _check_boolean_label(column, earlier_type(name, needs))
        columns[name] = _final(column, **circumstances) if earlier_type(name, needs) is None else column
    for name, place in list(places.items()):
        if any(place[:length] in places.values() for length in range(1, len(place))):
            places[name] = (name,)  # The job reads the enclosing object as text, so this field cannot lie within it.


def widened_columns(
    columns: Mapping[str, TextColumn], places: Mapping[str, FieldPath], files: Files, needs: Needs, is_open_ended: bool
) -> tuple[dict[str, TextColumn], dict[str, FieldPath]]:
    """Return the columns in the types of `needs.schema`, and their places.

    Rows that are `is_open_ended`, as JSON objects are, also get the columns of that schema that they lack so far.
    """
    schema, needs, widened = needs.schema, needs.given(bool), dict(columns)
    assert schema is not None
    if is_open_ended:
        check_late_fields(len(list(column_names(schema))) - len(list(column_names(schema_of(columns, places)))))
    for name in dict.fromkeys([*columns, *needs.columns]):
        if name not in columns and not (is_open_ended and search_fields(schema, name)):
            continue
        column = new_column(name, files, needs)
        if name not in columns:
            widened[name] = column
        elif not pa.types.is_null(column.type) and column.type != columns[name].type:
            widened[name] = replace(column, decimal_mark=columns[name].decimal_mark)
    return widened, {name: places.get(name, (name,)) for name in widened}


def _final(column: TextColumn, *, seen_all: bool, has_csv: bool, read_once: bool) -> TextColumn:
    """Choose a column's first type. If some rows are still unread, prefer a type that seldom has to widen."""
    if seen_all or column.is_final or pa.types.is_null(column.type):
        return column
    if column.use is ColumnUse.LABEL and has_csv:
        return replace(column, type=pa.string())
    # The results of a pipe are often printed as they come, and should all be of one type.
    if column.use is ColumnUse.NUMBER and read_once:
        return replace(column, type=pa.float64())
    return column
