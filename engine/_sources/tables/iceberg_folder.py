"""Chooses the current metadata file of an Iceberg table from its folder alone, or says that only the catalog can."""

import gzip
import json
import re
from itertools import pairwise
from typing import Any, NoReturn

from pyarrow import fs

from engine._sources.tables.members import Storage


def current_metadata(folder: str, store: Storage) -> str:
    """Return the highest-numbered metadata file. Raise ValueError if another one may be the current one.

    `version-hint.text` is ignored, because it is written after the commit and may lag.
    """
    files = [each for each in store.children(f"{folder}/metadata") if _is_metadata(each.base_name)]
    highest = max(map(_number, files), default=-1)
    latest = [each for each in files if _number(each) == highest]
    if len(latest) != 1:
        _refuse("no single one has the highest number")
    metadata = _read_json(latest[0], store)
    written_to = metadata.get("properties", {}).get("write.metadata.path")
    if written_to and written_to.rstrip("/") != f"{metadata['location'].rstrip('/')}/metadata":
        _refuse("newer ones are written to another folder")
    ancestors = {each["metadata-file"].rpartition("/")[2] for each in metadata.get("metadata-log", ())}
    for other in _doubtful([each for each in files if each is not latest[0]], ancestors):
        rival = _read_json(other, store)
        if rival.get("table-uuid") != metadata.get("table-uuid"):
            _refuse(f"{other.base_name} belongs to another table")
        if rival["last-updated-ms"] > metadata["last-updated-ms"]:
            _refuse(f"{other.base_name} is newer than the one with the highest number")
    return latest[0].path


def _doubtful(others: list[fs.FileInfo], ancestors: set[str]) -> list[fs.FileInfo]:
    """Return the metadata files to compare with the latest: those that it does not list, with long runs sampled."""
    strays = sorted((each for each in others if each.base_name not in ancestors), key=_number)
    if not strays:
        return []
    listed_from = min((_number(each) for each in others if each.base_name in ancestors), default=_number(strays[-1]))
    # Two tables in one folder leave a number twice, or a gap in the numbers.
    breaks = [each for before, each in pairwise(strays) if _number(each) != _number(before) + 1]
    recent = [each for each in strays if _number(each) >= listed_from]
    newest = max(strays, key=lambda each: each.mtime_ns or 0)
    return list({each.path: each for each in (strays[0], newest, *breaks, *recent)}.values())


def _is_metadata(name: str) -> bool:
    return not name.startswith(".") and name.endswith((".metadata.json", ".metadata.json.gz"))


def _number(file: fs.FileInfo) -> int:
    """Return the version number in a metadata file's name, or -1 if it has none."""
    name = re.fullmatch(r"v?([0-9]+)(-[0-9a-zA-Z-]*)?(\.gz)?\.metadata\.json(\.gz)?", file.base_name)
    is_uuid_alone = re.match(r"[0-9]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\.", file.base_name)
    return -1 if name is None or is_uuid_alone else int(name[1])


def read_metadata(path: str, store: Storage) -> bytes:
    data = store.read(path)
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def _read_json(file: fs.FileInfo, store: Storage) -> Any:
    return json.loads(read_metadata(file.path, store))


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"only its catalog knows which metadata file is current, as {reason}. "
        "Give the catalog's table, or table.metadata_location, in place of the folder"
    )
