"""`Files`, the public description of files to read, and the validation of its options."""

import codecs
import os
import re
import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeAlias

import pyarrow as pa

from engine._errors import JobError, suggest
from engine._sources.tables.objects import TablePath, table_path
from engine._spec.quantities import Duration, DurationLike, parse_span, show
from engine._spec.redaction import redacted_repr

if TYPE_CHECKING:
    from deltalake import DeltaTable
    from pyiceberg.table import Table as IcebergTable

FORMATS = ("parquet", "arrow", "csv", "jsonl")
_OTHER_NAMES = {"ipc": "arrow", "feather": "arrow", "json": "jsonl", "ndjson": "jsonl"}
_TYPE_NAMES = {"text": "string", "int": "int64", "integer": "int64", "float": "float64"}

PathLike: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, init=False, repr=False)
class Files:
    r"""These are files to read, with the options that the files themselves do not show.

    A plain path is enough for most logs. On the command line, each argument is a flag of the same name, except
    `--input-format` and `--column-type`.

    Args:
        paths: A path, folder, glob or URI, a `DeltaTable` or a pyiceberg `Table`, or a list of them. `"-"` is standard
            input.
        format: `"parquet"`, `"arrow"`, `"csv"`, or `"jsonl"` for JSON in any layout. By default the extension tells, or
            else the first bytes.
        delimiter: The character between the fields of a CSV file, or `"tab"`. By default it is the comma, semicolon,
            tab or vertical bar that shows the job's columns.
        encoding: Any of Python's encodings. The default is UTF-8, with or without a BOM.
        null_values: What means null in every CSV column, and among numbers and times in JSON. A number matches by
            value, so `-200` is also `-200.0`. An empty CSV field is always null. By default, so are `NA`, `N/A`, `n/a`,
            `#N/A`, `null`, `NULL`, `None`, `NaT` and `\N` among numbers and times, but not in keys and other text.
        column_types: A dict from columns to Arrow types, or to names such as `"string"`, `"float64"` or
            `"decimal(12,2)"`. By default the files' schemas or values tell the types.
        decimal_mark: `"."` or `","`. This is needed only if every number could be read both ways, as `1,234` can.
        column_names: The columns of a CSV file that has no header.
        quote: The character that encloses a CSV field. The default is the double quote, and `""` means none.
        escape: The character that makes a quote, a delimiter, a line end or itself plain text. By default there is
            none. Spark writes a backslash.
        records: The path to the list of rows in a JSON document, such as `"Records"` or `"data.items"`.
        version: The version of a Delta table, or a snapshot's id, a branch or a tag of an Iceberg table. The default is
            the latest.
        follow: True keeps reading new files, rows or commits as they appear, without end.
        exclude: Globs for the files or folders to leave out, such as `"*.partial"` or `"archive"`. Each is tried on
            every part of the path.
        min_age: Leave out a file until it has been unchanged for this long.
        skip_changes: True skips a table's commits that delete or change rows which have been read. By default such a
            commit is an `InputError`.
    """

    paths: tuple[str, ...]
    format: str | None
    delimiter: str | None
    encoding: str | None
    null_values: tuple[str, ...] | None
    column_types: tuple[tuple[str, pa.DataType], ...]
    decimal_mark: str | None
    # These defaults apply to pickles that were made before the arguments existed.
    column_names: tuple[str, ...] | None = None
    quote: str | None = None
    escape: str | None = None
    records: str | None = None
    version: int | str | None = None
    follow: bool = False
    exclude: tuple[str, ...] = ()
    min_age: Duration | None = None
    skip_changes: bool = False

    def __init__(
        self,
        paths: "PathLike | DeltaTable | IcebergTable | Iterable[PathLike | DeltaTable | IcebergTable]",
        *,
        format: str | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        null_values: str | float | Iterable[str | float] | None = None,
        column_types: Mapping[str, pa.DataType | str] | Iterable[tuple[str, pa.DataType | str]] | None = None,
        decimal_mark: str | None = None,
        column_names: Iterable[str] | None = None,
        quote: str | None = None,
        escape: str | None = None,
        records: str | None = None,
        version: int | str | None = None,
        follow: bool = False,
        exclude: str | Iterable[str] | None = None,
        min_age: DurationLike | None = None,
        skip_changes: bool = False,
    ) -> None:
        if decimal_mark not in (None, ".", ","):
            raise JobError(f"decimal_mark is '.' or ',', not {decimal_mark!r}.")
        if records is not None and not (isinstance(records, str) and 0 < len(records) <= 200):
            raise JobError(f"records is the path to a list, such as 'Records' or 'data.items', not {show(records)}.")
        checked = {
            "paths": _parse_paths(paths),
            "skip_changes": bool(skip_changes),
            "format": None if format is None else _parse_format(format),
            "delimiter": None if delimiter is None else _parse_delimiter(delimiter),
            "encoding": None if encoding is None else _parse_encoding(encoding),
            "null_values": None if null_values is None else _parse_texts(null_values, "null_values", Real),
            "column_types": parse_column_types(column_types),
            "decimal_mark": decimal_mark,
            "column_names": None if column_names is None else _parse_column_names(column_names),
            "quote": _parse_character(quote, "quote"),
            "escape": None if escape in ("", quote or '"') else _parse_character(escape, "escape"),
            "records": records,
            "version": None if version is None else _parse_version(version),
            "follow": bool(follow),
            "exclude": () if exclude is None else _parse_texts(exclude, "exclude"),
            "min_age": None if min_age is None else parse_span(min_age, "min_age", zero=True),
        }
        if checked["delimiter"] is not None and checked["delimiter"] in (checked["quote"], checked["escape"]):
            raise JobError("The delimiter must differ from quote and from escape.")
        if follow and isinstance(checked["version"], int):
            raise JobError("One version of a table never changes, so it cannot be followed. Remove one of the two.")
        if not checked["paths"]:
            raise JobError("Files needs at least one path.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        names = [each.name for each in fields(self)]
        return f"Files({', '.join(f'{name}={redacted_repr(getattr(self, name))}' for name in names)})"


def parse_column_types(given: Any) -> tuple[tuple[str, pa.DataType], ...]:
    try:
        types = dict(given or {})
    except (TypeError, ValueError):
        raise JobError("column_types maps names to types, as in {'user': 'string'}.") from None
    return tuple((name, _parse_type(name, type)) for name, type in types.items())


def _parse_texts(given: object, option: str, also: type = str) -> tuple[str, ...]:
    """Convert one value or an iterable to a tuple of strings. Paths and values of the type `also` are allowed."""
    listed = given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    texts: tuple[Any, ...] = tuple(os.fspath(each) if isinstance(each, os.PathLike) else each for each in listed)
    for text in texts:
        if not isinstance(text, str | also):
            raise JobError(f"{option} takes text or a list of texts, not {type(text).__name__}.")
    return tuple(map(str, texts))


def _parse_paths(given: object) -> tuple[str, ...]:
    listed = given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    paths = (table_path(each) or each for each in listed)
    return tuple(each if isinstance(each, TablePath) else _parse_texts([each], "paths")[0] for each in paths)


def _parse_column_names(given: Iterable[str]) -> tuple[str, ...]:
    names = _parse_texts(given.split(",") if isinstance(given, str) else given, "column_names")
    if not any(name.strip() for name in names):
        raise JobError("column_names needs a name for each field of a row, such as ['ts', 'amount'].")
    return names


def _parse_character(given: object, option: str) -> str | None:
    if given is None or (isinstance(given, str) and given in ("", *string.punctuation)):
        return given
    raise JobError(f"{option} must be one ASCII punctuation mark, or '' for none, not {show(given)}.")


def _parse_version(given: object) -> int | str:
    if isinstance(given, str) and given and not re.fullmatch("-?[0-9]{1,19}", given):
        return given
    if isinstance(given, Integral | str) and not isinstance(given, bool) and given != "" and 0 <= int(given) < 2**63:
        return int(given)
    raise JobError(f"version is a number from 0 up, or the name of a branch or a tag, not {show(given)}.")


def _parse_format(given: str) -> str:
    name = _OTHER_NAMES.get(str(given).lower(), str(given).lower())
    if name not in FORMATS:
        raise JobError(f"The input format {given!r} is unknown. {suggest(name, FORMATS)}")
    return name


def _parse_delimiter(given: str) -> str:
    character = "\t" if given in ("\\t", "tab") else given
    if not isinstance(character, str) or len(character) != 1 or not character.isascii() or character in '"\r\n\0':
        raise JobError(f"The delimiter must be one ASCII character, such as ';' or 'tab', not {given!r}.")
    return character


def _parse_encoding(given: str) -> str:
    try:
        "a".encode(given)
        return codecs.lookup(given).name
    except (LookupError, TypeError, ValueError):
        raise JobError(f"The encoding {given!r} is unknown. Try 'utf-16', 'cp1252' or 'latin-1'.") from None


def _parse_type(column: str, given: pa.DataType | str) -> pa.DataType:
    if isinstance(given, pa.DataType):
        return given
    name = str(given).strip().lower()
    try:
        if decimal := re.fullmatch(r"decimal(?:128)?\((\d{1,2}), ?(\d{1,2})\)", name):
            return pa.decimal128(int(decimal[1]), int(decimal[2]))
        return pa.type_for_alias(_TYPE_NAMES.get(name, name))  # type: ignore[call-overload, no-any-return]
    except ValueError:
        raise JobError(
            f"The type {given!r} of the column {column!r} is unknown. "
            "Choose from string, int64, float64, bool, decimal(12,2) and Arrow's other type names."
        ) from None
