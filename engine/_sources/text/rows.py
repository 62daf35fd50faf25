"""Settles the types of the columns of text, and turns its blocks into rows of those types."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import nulls_of
from engine._arrow.bad_cells import BadCells
from engine._arrow.rows import take_rows
from engine._arrow.types import Array, is_number
from engine._errors import InputError
from engine._sources.contract import BATCH_ROWS, Chunk, Needs, Piece
from engine._sources.text.blocks import MAX_ROW_BYTES, Block
from engine._sources.text.cells import ColumnUse, TextColumn
from engine._sources.text.layouts import FieldPath, TextLayout
from engine._sources.text.uses import settled_type


@dataclass(frozen=True)
class ParsedBlock:
    columns: dict[str, TextColumn]
    """As the block shows them to be."""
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

    def misfit(self, columns: Mapping[str, TextColumn]) -> TextColumn | None:
        """A column whose values here are not of the type in `columns`."""
        for name, values in self.values.items():
            if not pa.types.is_null(values.type) and values.type != columns[name].type:
                return self.columns[name]
        return None


def _assemble(values: Mapping[FieldPath, Array]) -> pa.RecordBatch:
    """Puts nested fields back into their structs."""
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
        rows = self.parsed or ParsedBlock.parse(str(self.file), self.layout, self.block, self.columns)
        if wider := rows.misfit(self.columns):
            wanted = "float64" if is_number(wider.type) else "string"
            raise InputError(
                f"The column {wider.name!r} of {self.file} began as {self.columns[wider.name].type}, and later holds "
                f"values that need {wanted}. Say so from the start: --column-type '{wider.name}={wanted}', "
                f"or column_types={{{wider.name!r}: {wanted!r}}}."
            )
        values = {}
        for name, column in self.columns.items():
            array = rows.values.get(name)
            if array is None or pa.types.is_null(array.type):
                array = nulls_of(rows.count, column.type)
            values[self.places[name]] = array
        batch = _assemble(values) if values else pa.record_batch({"": nulls_of(rows.count)}).select([])
        if rows.broken:
            unreadable = np.zeros(rows.count, np.bool_)
            unreadable[list(rows.broken)] = True
            batch = take_rows(batch, pa.array(np.arange(rows.count), mask=unreadable))
        if batch.num_rows:
            broken = dict(sorted(rows.broken.items()))
            yield from Chunk(batch, self.file, broken, bad_cells=rows.bad_cells).cut(2 * BATCH_ROWS)


def schema_of(columns: Mapping[str, TextColumn], places: Mapping[str, FieldPath]) -> pa.Schema:
    return _assemble({places[name]: nulls_of(0, column.type) for name, column in columns.items()}).schema


def settle_columns(
    columns: dict[str, TextColumn], places: dict[str, FieldPath], needs: Needs, **circumstances: bool
) -> None:
    """Gives each column its final type and its place, and drops those that the survey did not meet."""
    for name, column in list(columns.items()):
        if name not in places and pa.types.is_null(column.type):
            del columns[name]
            continue
        places.setdefault(name, tuple(name.split(".")))
        columns[name] = _final(column, **circumstances) if settled_type(name, needs) is None else column
    for name, place in list(places.items()):
        if any(place[:length] in places.values() for length in range(1, len(place))):
            places[name] = (name,)  # Its parent is wanted whole, as text.


def _final(column: TextColumn, *, seen_all: bool, has_csv: bool, read_once: bool) -> TextColumn:
    """The type to hold a column to. Where rows are yet unseen, it is the one least likely to prove too narrow."""
    if pa.types.is_null(column.type):
        # Text among numbers is reported, whereas numbers taken for text would be ranked wrongly in silence.
        return replace(column, type=pa.float64() if column.use in (ColumnUse.NUMBER, ColumnUse.RANKED) else pa.string())
    if seen_all or column.settled:
        return column
    if column.use is ColumnUse.LABEL and has_csv:
        return replace(column, type=pa.string())
    # A file can be read again with the type given, but a pipe's rows would be gone.
    if column.use is ColumnUse.NUMBER and read_once:
        return replace(column, type=pa.float64())
    return column
