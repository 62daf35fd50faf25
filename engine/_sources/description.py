"""The public description of files to read."""

import codecs
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa

from engine._errors import JobError, suggest

FORMATS = ("parquet", "arrow", "csv", "jsonl")
_OTHER_NAMES = {"ipc": "arrow", "feather": "arrow", "json": "jsonl", "ndjson": "jsonl"}
_TYPE_NAMES = {"text": "string", "int": "int64", "integer": "int64", "float": "float64"}

PathLike: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, init=False)
class Files:
    """Files to read, with what cannot be told from the files themselves.

    Args:
        paths: A path, folder, glob or URI, or a list of them. ``"-"`` is standard input.
        format: ``"parquet"``, ``"arrow"``, ``"csv"`` or ``"jsonl"``.
        delimiter: The character between the fields of a CSV file.
        encoding: The encoding of text files, if it is not UTF-8.
        null_values: The texts that stand for null in a CSV file, besides an empty field.
        column_types: Column name to Arrow type, or to its name, such as ``"string"`` or ``"decimal(12,2)"``.
        decimal_mark: ``"."`` or ``","``, for numbers such as ``1,234`` that could be read both ways.
    """

    paths: tuple[str, ...]
    format: str | None
    delimiter: str | None
    encoding: str | None
    null_values: tuple[str, ...] | None
    column_types: tuple[tuple[str, pa.DataType], ...]
    decimal_mark: str | None

    def __init__(
        self,
        paths: PathLike | Iterable[PathLike],
        *,
        format: str | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        null_values: str | Iterable[str] | None = None,
        column_types: Mapping[str, pa.DataType | str] | Iterable[tuple[str, pa.DataType | str]] | None = None,
        decimal_mark: str | None = None,
    ) -> None:
        if decimal_mark not in (None, ".", ","):
            raise JobError(f"decimal_mark is '.' or ',', not {decimal_mark!r}.")
        try:
            types = dict(column_types or {})
        except (TypeError, ValueError):
            raise JobError("column_types maps names to types, as in {'user': 'string'}.") from None
        checked = {
            "paths": _texts(paths, "paths"),
            "format": None if format is None else _format(format),
            "delimiter": None if delimiter is None else _delimiter(delimiter),
            "encoding": None if encoding is None else _encoding(encoding),
            "null_values": None if null_values is None else _texts(null_values, "null_values"),
            "column_types": tuple((name, _type(name, type)) for name, type in types.items()),
            "decimal_mark": decimal_mark,
        }
        if not checked["paths"]:
            raise JobError("Files needs at least one path.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def _texts(given: object, option: str) -> tuple[str, ...]:
    listed = given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    texts: tuple[Any, ...] = tuple(os.fspath(each) if isinstance(each, os.PathLike) else each for each in listed)
    for text in texts:
        if not isinstance(text, str):
            raise JobError(f"{option} takes text or a list of texts, not {type(text).__name__}.")
    return texts


def _format(given: str) -> str:
    name = _OTHER_NAMES.get(str(given).lower(), str(given).lower())
    if name not in FORMATS:
        raise JobError(f"The input format {given!r} is unknown. {suggest(name, FORMATS)}")
    return name


def _delimiter(given: str) -> str:
    character = "\t" if given in ("\\t", "tab") else given
    if not isinstance(character, str) or len(character) != 1 or not character.isascii() or character in '"\r\n\0':
        raise JobError(f"The delimiter must be one ASCII character, such as ';' or 'tab', not {given!r}.")
    return character


def _encoding(given: str) -> str:
    try:
        "a".encode(given)
        return codecs.lookup(given).name
    except (LookupError, TypeError, ValueError):
        raise JobError(f"The encoding {given!r} is unknown. Try 'utf-16', 'cp1252' or 'latin-1'.") from None


def _type(column: str, given: pa.DataType | str) -> pa.DataType:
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
