"""Checks that the output, the checkpoint, the sinks and the input do not overlap on disk."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pyarrow import fs

from engine._errors import JobError
from engine._sources.description import Files
from engine._sources.listing import is_hidden_folder
from engine._sources.locations import Location, local_path, real
from engine._sources.tables.kinds import kind_of
from engine._sources.tables.members import Storage
from engine._write.request import Request
from engine._write.sink import BuiltInSink

_SINKS_OF_TABLES = {
    "Delta": "to=Delta(PATH) (--to delta:PATH)",
    "Iceberg": "to=Iceberg(TABLE) (--to iceberg:NAMESPACE.TABLE)",
}


def check_not_a_table(store: Storage, folder: str, subject: str) -> None:
    """Raise JobError if plain files would go into the folder of a table, whose readers would never see them."""
    if (kind := kind_of(store, folder)) in _SINKS_OF_TABLES:
        raise JobError(
            f"{subject} is the folder of a table of {kind}, whose readers see only the files in its log. "
            f"Write to the table with {_SINKS_OF_TABLES[kind]}, and name another folder here."
        )


def check_output_folder(request: Request, tables: Sequence[str]) -> None:
    """Raise JobError if the output folder is a table's, or if a sink or the checkpoint lies among its files."""
    out, store = request.out, Storage(fs.LocalFileSystem())
    for name, folder in _other_folders(request).items():
        if any(real(folder).is_relative_to(real(out / table)) for table in tables):
            raise JobError(f"{name} ({folder}) lies among the output's Parquet files. Name another folder.")
    with suppress(OSError):  # Writing to a folder that cannot be listed fails later, with a message of its own.
        for folder in filter(Path.is_dir, (out, *(out / table for table in tables))):
            check_not_a_table(store, str(folder), f"out ({folder})")


def check_apart(request: Request, tables: Sequence[str], files: Files | None, locations: Sequence[Location]) -> None:
    """Raise JobError if the run could read its own output or checkpoint as input, or overwrite its input."""
    out = request.out
    prefixes = tuple(f"{real(out / name)}{os.sep}" for name in (*tables, "stats.json"))
    for location in locations:
        if location.is_local and f"{real(location.path)}{os.sep}".startswith(prefixes):
            raise JobError(
                f"The input {location.name} lies where the output goes, in {out}. "
                "Name another folder for the output, or leave this one out of the source."
            )
    for given in files.paths if files else ():
        source = local_path(given)
        for option, folder in {"out": out, **_other_folders(request)}.items():
            if source is None or not real(folder).is_relative_to(real(source)):
                continue
            if not any(map(is_hidden_folder, real(folder).relative_to(real(source)).parts)):
                raise JobError(
                    f"{option} ({folder}) lies within the source {given}, so its files would be read as part of the "
                    "log. Put it elsewhere, or start its name with _."
                )


def _other_folders(request: Request) -> Mapping[str, Path]:
    """Return the local folders besides `out` that the call writes to, by their names in messages."""
    folders = {repr(sink): sink.folder for sink in request.sinks.values() if isinstance(sink, BuiltInSink)}
    return {name: path for name, path in {"checkpoint": request.checkpoint, **folders}.items() if path is not None}
