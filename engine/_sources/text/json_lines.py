"""Reads JSON Lines: finds the fields in the first lines, and turns blocks into columns."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine._arrow.arrays import view_of
from engine._arrow.types import Array, is_number, is_text
from engine._errors import InputError
from engine._kernels.text.json import (
    ABSENT,
    BOOLEAN,
    CONTAINER,
    FRACTION,
    INTEGER,
    MAX_DEPTH,
    find_fields,
    gather_fields,
)
from engine._sources.contract import Needs
from engine._sources.description import Files
from engine._sources.text.blocks import ENCODING_CURE, Block
from engine._sources.text.cells import ColumnUse, Converted, TextColumn, cells_array, convert
from engine._sources.text.dropped_rows import convert_block
from engine._sources.text.layouts import FieldPath, TextLayout, same_name
from engine._sources.text.uses import earlier_type, new_column
from engine._spec.outcomes import Flags

MAX_NESTING = 16
"""Objects nested deeper than this are read as JSON text."""
MAX_LATE_FIELDS = 2000
"""A job that reads every column accepts at most this many fields that the first lines lack."""


def _records(text: bytes) -> Iterator[dict[str, Any]]:
    for line in text.splitlines():
        with suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line.decode("utf-8-sig")), dict):
                yield record


def _merge_shape(shape: dict[str, Any], record: Mapping[str, Any], depth: int = 0) -> None:
    """Add a record's keys to a tree of all the keys seen."""
    for key, value in record.items():
        inner = shape.setdefault(key, {})
        if isinstance(value, dict) and depth < MAX_NESTING:
            _merge_shape(inner, value, depth + 1)


def _is_unicode(key: str) -> bool:
    """Return False for a key with half of a surrogate pair, which JSON allows and a column's name does not."""
    return key.encode(errors="replace").decode() == key


def _leaves(shape: Mapping[str, Any]) -> Iterator[FieldPath]:
    for key, inner in shape.items():
        if _is_unicode(key):
            yield from ((key, *rest) for rest in _leaves(inner)) if inner else [(key,)]


def _without_text_objects(shape: Mapping[str, Any], needs: Needs, prefix: str = "") -> dict[str, Any]:
    """Remove the inner keys of each object that the run has so far read as JSON text."""
    return {
        key: {} if earlier_type(prefix + key, needs) else _without_text_objects(inner, needs, f"{prefix}{key}.")
        for key, inner in shape.items()
    }


def _other_keys(shape: Mapping[str, Any], known: Collection[FieldPath]) -> Iterator[FieldPath]:
    """Yield the shortest paths of `shape` that neither lead to a known field nor lie within one."""
    for key, inner in shape.items():
        below = {path[1:] for path in known if path[0] == key}
        if not below and _is_unicode(key):
            yield (key,)
        elif below and () not in below:
            yield from ((key, *rest) for rest in _other_keys(inner, below))


def check_late_fields(count: int) -> None:
    if count > MAX_LATE_FIELDS:
        raise InputError(
            f"More than {MAX_LATE_FIELDS:,} fields first come after the first lines, and the job reads every column. "
            "Name the columns that it needs, as in keep=['id', 'user']."
        )


def _resolve(name: str, shape: Mapping[str, Any]) -> tuple[FieldPath, FieldPath] | None:
    """Return the path to `name` as the job spells it and as the file spells it, or None if it is absent."""
    if matches := same_name(name, shape):
        return (name,), (matches[0],)
    for dot in (index for index, character in enumerate(name) if character == "."):
        for key in same_name(name[:dot], shape):
            if rest := _resolve(name[dot + 1 :], shape[key]):
                return (name[:dot], *rest[0]), (key, *rest[1])
    return None


def _lists_of_objects(record: Mapping[str, Any], depth: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the path to each list of objects in the record, with the list's first object."""
    for key, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield key, value[0]
        elif isinstance(value, dict) and depth < MAX_NESTING:
            yield from ((f"{key}.{path}", first) for path, first in _lists_of_objects(value, depth + 1))


def _holds_columns(record: Mapping[str, Any], needs: Needs) -> bool:
    if isinstance(record.get("columns"), list) and "data" in record and not needs.times <= record.keys():
        return True
    return any(name in record for name in needs.times) and all(
        isinstance(each, dict | list) for each in record.values()
    )


class JsonLines(TextLayout):
    one_row_a_line = False
    """If this is set, a line that is blank or holds several objects is a bad row."""

    def __init__(self, name: str, head: bytes, files: Files, needs: Needs) -> None:
        shape: dict[str, Any] = {}
        records = list(_records(head))
        for record in records:
            _merge_shape(shape, record)
        if needs.schema is not None:
            shape = _without_text_objects(shape, needs)
        needs = needs.given(lambda name: _resolve(name, shape))
        self._files, self._needs = files, needs
        if len(records) == 1 and _holds_columns(records[0], needs):
            raise InputError(
                f"{name} holds a JSON object of columns, and not one for each row. "
                "Write it again as rows: in pandas, with to_json(orient='records', date_format='iso')."
            )
        if lists := dict(found for record in records[:1] for found in _lists_of_objects(record)):
            likely = max(lists, key=lambda path: sum(name in lists[path] for name in needs.columns))
            self.advice = f"If the rows are the list at {likely!r}, set records={likely!r} (--records)."
        leaves = list(_leaves(shape))
        self.names = [".".join(path) for path in leaves]
        self.found, self._paths, self._relevance = {}, {}, needs.relevance
        for wanted in needs.columns:
            if paths := _resolve(wanted, shape):
                self.found[wanted], self._paths[wanted] = paths
        if needs.everything:
            taken = set(self._paths.values())
            for dotted, path in zip(self.names, leaves, strict=True):
                if not any(path[:length] in taken for length in range(len(path) + 1)) and dotted not in self.found:
                    self.found[dotted] = self._paths[dotted] = path

    def cut(self, text: bytes, start: int) -> tuple[int, bool]:
        return max(start, (text.rfind(b"\n", start) + 1) or text.rfind(b"\r", start) + 1), False

    def parse(self, block: Block, columns: Mapping[str, TextColumn]) -> tuple[list[Converted], int, dict[int, str]]:
        text = view_of(block.data.to_pybytes() + b"\n" if block.damaged else block.data, np.uint8)
        columns = dict(columns)
        fields, places, bad_lines = self._find(text, columns)

        def convert_rows(column: TextColumn, rows: Flags | None) -> Converted:
            own = fields[places[column.name]]
            if rows is not None:
                own = np.where(rows[:, None], own, np.array([0, 0, ABSENT], np.int32))
            # JSON says which values are numbers, so their spelling need not be kept.
            converted = _convert(replace(column, keeps_spelling=False), text, own)
            return converted._replace(column=replace(converted.column, keeps_spelling=column.keeps_spelling))

        converted = convert_block(columns.values(), convert_rows, fields.shape[1], self._relevance)
        broken = {row: _why_bad(text[start:end].tobytes()) for row, start, end in bad_lines.tolist()}
        return converted, fields.shape[1], broken

    def _find(
        self, text: NDArray[np.uint8], columns: dict[str, TextColumn]
    ) -> tuple[NDArray[np.int32], dict[str, int], NDArray[np.int32]]:
        """Return the fields, the place of each column among them, and the bad lines.

        For a job that reads every column, the fields that the first lines lack are added to `columns`.
        """
        objects_to_read = 1
        while True:
            paths = {
                name: self._paths.get(name) or column.late_path or tuple(name.split("."))
                for name, column in columns.items()
            }
            slots = {path: slot for slot, path in enumerate(dict.fromkeys(paths.values()))}
            keys = [tuple(key.encode(errors="surrogatepass") for key in path) for path in slots]
            fields, bad_lines, with_other_keys = find_fields(text, keys, self.one_row_a_line)
            spans = with_other_keys if self._needs.everything else with_other_keys[:0]
            late = {
                name: replace(columns.get(name) or new_column(name, self._files, self._needs), late_path=path)
                for name, path in _other_fields(text, spans[:objects_to_read], slots).items()
                if name not in self._paths and not (name in columns and columns[name].late_path)
            }
            if not late and objects_to_read >= len(spans):
                return fields, {name: slots[path] for name, path in paths.items()}, bad_lines
            columns |= late
            check_late_fields(sum(bool(column.late_path) for column in columns.values()))
            objects_to_read *= 4


def _other_fields(
    text: NDArray[np.uint8], spans: NDArray[np.int32], known: Collection[FieldPath]
) -> dict[str, FieldPath]:
    """Find the fields of these objects that are not `known`.

    An object among them is one field of JSON text, since another block may show it as null or as a number.
    """
    shape: dict[str, Any] = {}
    for record in _records(b"\n".join(text[start:end].tobytes() for start, end in spans.tolist())):
        _merge_shape(shape, record)
    return {".".join(path): path for path in _other_keys(shape, known)}


def _why_bad(line: bytes) -> str:
    brackets = np.frombuffer(re.sub(rb'"(?:[^"\\]|\\.)*+"?|[^][{}"]+', b"", line), np.uint8)
    if np.cumsum(np.where(brackets & 2, 1, -1)).max(initial=0) > MAX_DEPTH:
        return f"The line nests deeper than the limit of {MAX_DEPTH}: {line[:80]!r}."
    try:
        return f"The line is not a whole JSON object: {line.decode().strip()[:80]!r}."
    except UnicodeDecodeError:
        return f"The line is not UTF-8: {line[:80]!r}. {ENCODING_CURE}"


def _convert(column: TextColumn, text: NDArray[np.uint8], fields: NDArray[np.int32]) -> Converted:
    kinds = np.bincount(fields[:, 2], minlength=CONTAINER + 1)
    cells = cells_array(*gather_fields(text, fields), fields[:, 2] != ABSENT)
    present, numbers = len(cells) - kinds[ABSENT], kinds[INTEGER] + kinds[FRACTION]
    if present and pa.types.is_null(column.type):
        column = replace(column, type=_first_type(column, kinds))
    elif column.use is ColumnUse.LABEL and column.type == pa.int64() and kinds[FRACTION] and not column.pinned:
        # As text, the keys 1 and 1.0 would differ, though they are one key where they come in one block.
        column = replace(column, type=pa.float64())
    if 0 < numbers < present and column.use is not ColumnUse.LABEL and not is_text(column.type):
        cells = _with_decimal_points(column, cells, np.isin(fields[:, 2], (INTEGER, FRACTION)))
    elif numbers * 2 <= present:
        return convert(column, cells)
    # A decimal mark that the user gave is for numbers written as text.
    converted = convert(replace(column, decimal_mark="."), cells)
    return converted._replace(column=replace(converted.column, decimal_mark=column.decimal_mark))


def _with_decimal_points(column: TextColumn, cells: Array, are_numbers: NDArray[np.bool_]) -> Array:
    """Rewrite the numbers that are JSON strings with a decimal point, since they may use a comma."""
    if column.decimal_mark != "," and not pc.match_substring(cells, ",").true_count:
        return cells
    alone = TextColumn(column.name, ColumnUse.NUMBER, decimal_mark=column.decimal_mark)
    values = convert(alone, pc.if_else(are_numbers, None, cells)).values
    return pc.coalesce(values.cast(cells.type), cells) if is_number(values.type) else cells


def _first_type(column: TextColumn, kinds: NDArray[np.intp]) -> pa.DataType:
    """Choose a type from the kinds of the JSON values. The null type leaves the choice to `convert`."""
    use, present = column.use, kinds.sum() - kinds[ABSENT]
    if (kinds[INTEGER] + kinds[FRACTION]) * 2 > present:
        return pa.float64() if use is ColumnUse.LABEL and kinds[FRACTION] else pa.null()
    if kinds[BOOLEAN] == present:
        return pa.string() if use is ColumnUse.TIME else pa.bool_()
    return pa.null() if use in (ColumnUse.NUMBER, ColumnUse.RANKED) or column.may_count else pa.string()
