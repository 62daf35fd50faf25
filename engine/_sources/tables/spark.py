"""Reads the log of Spark's structured streaming, whose output folder also holds the files of failed batches."""

import json
import re
from urllib.parse import unquote, urlsplit

from pyarrow import fs

from engine._sources.tables.members import Storage, TableFolder


def committed_files(table: TableFolder, store: Storage) -> list[str]:
    """Return the paths of the committed files, in the order of their batches."""
    batches = {
        int(name[1]): each.path
        for each in store.children(f"{table.path}/_spark_metadata")
        if (name := re.fullmatch(r"([0-9]+)(\.compact)?", each.base_name))
    }
    # A compact file repeats all that came before it.
    first = max((number for number, path in batches.items() if path.endswith(".compact")), default=0)
    present = {each.path for each in store.filesystem.get_file_info(fs.FileSelector(table.path, recursive=True))}
    files: dict[str, None] = {}
    for number in range(first, max(batches, default=-1) + 1):
        if number not in batches:
            raise ValueError(f"the record of batch {number} is missing")
        format, *lines = store.read(batches[number]).splitlines() or [b""]
        if format.strip() != b"v1":
            raise ValueError(f"the record of batch {number} is not in Spark's format v1")
        for entry in map(json.loads, filter(bytes.strip, lines)):
            path = _found_in(table.path, entry["path"], present)
            if entry.get("action") == "delete":
                files.pop(path, None)
            else:
                files[path] = None
    return list(files)


def _found_in(folder: str, uri: str, present: set[str]) -> str:
    """Find a logged URI's file within `folder`, which may have been moved or mounted elsewhere since."""
    parts = unquote(urlsplit(uri).path).split("/")
    candidates = ["/".join([folder, *parts[start:]]) for start in range(len(parts))]
    return next((path for path in candidates if path in present), candidates[-1])
