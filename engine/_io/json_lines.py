"""JSON Lines. Arrow parses every stretch that is regular, and Python the few lines around each oddity."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from engine._columns import is_text
from engine._errors import InputError
from engine._io.blocks import ENCODING_CURE, Block
from engine._io.cells import Column, Converted, Role, convert
from engine._io.layouts import Layout, Path, same_name
from engine._io.pieces import Needs

MAX_NESTING = 16
"""Objects nested deeper than this are read as JSON text."""
_STRETCH_BYTES = 32 << 10
_JSON_TYPES = (pa.null(), pa.bool_(), pa.int64(), pa.float64())


def _records(text: bytes) -> Iterator[dict[str, Any] | str]:
    """Each line's object, or why it has none."""
    for line in text.splitlines():
        if not line.strip():
            continue
        try:
            record = json.loads(line.decode().removeprefix("\ufeff"))
        except UnicodeDecodeError:
            yield f"The line is not UTF-8: {line[:80]!r}. {ENCODING_CURE}"
            continue
        except (ValueError, RecursionError):
            record = None
        shown = "" if isinstance(record, dict) else line.strip()[:80].decode(errors="replace")
        yield f"The line is not a whole JSON object: {shown!r}." if shown else record


def _merge_shape(shape: dict[str, Any], record: Mapping[str, Any], depth: int = 0) -> None:
    """Adds a record's keys to a tree of all the keys seen."""
    for key, value in record.items():
        inner = shape.setdefault(key, {})
        if isinstance(value, dict) and depth < MAX_NESTING:
            _merge_shape(inner, value, depth + 1)


def _leaves(shape: Mapping[str, Any]) -> Iterator[Path]:
    for key, inner in shape.items():
        if key.encode(errors="replace").decode() == key:
            yield from ((key, *rest) for rest in _leaves(inner)) if inner else [(key,)]


def _resolve(name: str, shape: Mapping[str, Any]) -> tuple[Path, Path] | None:
    """The path to `name` in the job's spelling, and in the file's."""
    if matches := same_name(name, shape):
        return (name,), (matches[0],)
    for dot in (index for index, character in enumerate(name) if character == "."):
        for key in same_name(name[:dot], shape):
            if rest := _resolve(name[dot + 1 :], shape[key]):
                return (name[:dot], *rest[0]), (key, *rest[1])
    return None


def _value_at(record: Any, path: Path) -> Any:
    for key in path:
        record = record.get(key) if isinstance(record, dict) else None
    return record


def _spelled(value: Any) -> bytes | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def _struct_fields(leaves: Iterable[tuple[Path, pa.DataType]]) -> list[pa.Field]:
    groups: dict[str, list[tuple[Path, pa.DataType]]] = {}
    for path, type in leaves:
        groups.setdefault(path[0], []).append((path[1:], type))
    fields = []
    for key, members in groups.items():
        nested = [member for member in members if member[0]]
        if (nested and len(nested) < len(members)) or (not nested and len({type for _, type in members}) > 1):
            raise pa.ArrowInvalid(f"{key} is wanted in two shapes")
        fields.append(pa.field(key, pa.struct(_struct_fields(nested)) if nested else members[0][1]))
    return fields


def _arrow_copy(data: pa.Buffer) -> pa.Buffer:
    # Arrow's reader drops its input on a thread of its own, where Python's memory cannot safely be freed at exit.
    copy = pa.allocate_buffer(data.size)
    pa.FixedSizeBufferWriter(copy).write(data)
    return copy


class JsonLines(Layout):
    def __init__(self, name: str, head: bytes, needs: Needs) -> None:
        first_line = b"".join(head.lstrip().splitlines()[:1]).strip()
        if first_line.startswith(b"[") or first_line == b"{":
            raise InputError(
                f"{name} is one JSON document, not JSON Lines. Write one object on each line, as `jq -c '.[]'` does."
            )
        records = [record for record in _records(head) if isinstance(record, dict)]
        shape: dict[str, Any] = {}
        for record in records:
            _merge_shape(shape, record)
        leaves = list(_leaves(shape))
        self.names = [".".join(path) for path in leaves]
        self.found, self._paths = {}, {}
        for wanted in needs.columns:
            if paths := _resolve(wanted, shape):
                self.found[wanted], self._paths[wanted] = paths
        if needs.everything:
            taken = set(self._paths.values())
            for dotted, path in zip(self.names, leaves, strict=True):
                if not any(path[:length] in taken for length in range(len(path) + 1)) and dotted not in self.found:
                    self.found[dotted] = self._paths[dotted] = path
        self._quoted = {
            wanted
            for wanted, path in self._paths.items()
            if {type(_value_at(record, path)) for record in records} - {type(None)} == {str}
        }

    def cut(self, text: bytes, start: int) -> tuple[int, bool]:
        return max(start, (text.rfind(b"\n", start) + 1) or text.rfind(b"\r", start) + 1), False

    def _path(self, name: str) -> Path:
        # A field that the first lines lack may still come later.
        return self._paths.get(name) or tuple(name.split("."))

    def parse(self, block: Block, columns: Mapping[str, Column]) -> tuple[list[Converted], int, dict[int, str]]:
        if (whole := self._parse_with_arrow(block.data, columns)) is not None:
            return whole
        text, start = block.data.to_pybytes(), 0
        parts: list[list[Converted]] = []
        rows, broken = 0, {}
        while start < len(text):
            end = text.find(b"\n", start + _STRETCH_BYTES) + 1 or len(text)
            part, count, reasons = self._parse_with_arrow(block.data[start:end], columns) or self._parse_with_python(
                text[start:end], columns
            )
            if any(each.column.type != columns[each.column.name].type for each in part) and start:
                return self.parse(block, {each.column.name: each.column for each in part})
            columns = {each.column.name: each.column for each in part}
            for each in part:
                reasons = each.problems | reasons
            broken |= {rows + row: reason for row, reason in reasons.items()}
            parts.append(part)
            rows, start = rows + count, end
        joined = [
            Converted(same[-1].column, pa.concat_arrays([each.values for each in same]), {})
            for same in zip(*parts, strict=True)
        ]
        return joined, rows, broken

    def _parse_with_arrow(
        self, data: pa.Buffer, columns: Mapping[str, Column]
    ) -> tuple[list[Converted], int, dict[int, str]] | None:
        if not data[:64].to_pybytes().lstrip().startswith(b"{"):
            return None  # Some releases of Arrow crash on a block that starts with null.
        try:
            fields = _struct_fields((self._path(name), self._wire_type(column)) for name, column in columns.items())
            table = pyarrow.json.read_json(
                pa.BufferReader(_arrow_copy(data)),
                pyarrow.json.ReadOptions(use_threads=False, block_size=data.size + 1),
                pyarrow.json.ParseOptions(explicit_schema=pa.schema(fields), unexpected_field_behavior="ignore"),
            )
            table.validate(full=True)
        except pa.ArrowException:
            return None
        converted = []
        for name, column in columns.items():
            first, *rest = self._path(name)
            chunks = table.column(first)
            values = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
            for key in rest:
                values = pc.struct_field(values, values.type.get_field_index(key))
            converted.append(convert(column, values) if is_text(values.type) else _cast(column, values))
        return converted, table.num_rows, {}

    def _wire_type(self, column: Column) -> pa.DataType:
        if pa.types.is_null(column.type):
            return column.type
        if column.name in self._quoted:
            return pa.string()
        if column.type in _JSON_TYPES:
            return column.type
        return pa.int64() if column.pinned and pa.types.is_integer(column.type) else pa.string()

    def _parse_with_python(
        self, text: bytes, columns: Mapping[str, Column]
    ) -> tuple[list[Converted], int, dict[int, str]]:
        records = list(_records(text))
        converted = []
        for name, column in columns.items():
            path = self._path(name)
            values = [_value_at(record, path) for record in records]
            if pa.types.is_null(column.type):
                column = _first_guess(column, [value for value in values if value is not None])
            converted.append(convert(column, pa.array(map(_spelled, values), pa.string())))
        return converted, len(records), {row: why for row, why in enumerate(records) if isinstance(why, str)}


def _cast(column: Column, values: pa.Array) -> Converted:
    return Converted(column, values, {}) if values.type == column.type else convert(column, values.cast(pa.string()))


def _first_guess(column: Column, values: list[Any]) -> Column:
    """Unlike CSV, JSON says which values are text."""
    if not values:
        return column
    numbers = sum(type(value) in (int, float) for value in values)
    if numbers * 2 > len(values):
        has_fractions = column.role is Role.LABEL and any(type(value) is float for value in values)
        return replace(column, type=pa.float64() if has_fractions else column.type, decimal_mark=".")
    if all(type(value) is bool for value in values):
        return replace(column, type=pa.bool_()) if column.role is not Role.TIME else replace(column, type=pa.string())
    return column if column.role is Role.NUMBER else replace(column, type=pa.string())
