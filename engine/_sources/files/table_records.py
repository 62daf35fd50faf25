"""Finds a table's files in a checkpoint's list of files.

Checkpoints before version 3 listed the files of tables, and a folder of Parquet files can be made into a table.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from engine._errors import AFRESH, InputError
from engine._sources.files.records import FileRecord, SavedPaths
from engine._sources.locations import Location
from engine._sources.tables.history import TableLog
from engine._sources.tables.increments import History

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def records_of_table(
    log: TableLog, folder: str, records: Sequence[FileRecord], paths: SavedPaths
) -> tuple[dict[str, FileRecord], bool]:
    """Return the records that describe a table's files, by key, and whether some of its history has expired.

    `folder` is the table's saved path. The table may have been elsewhere when the records were saved.
    """
    history, keys_by_name = History(log), defaultdict(list)
    for key in history.all_keys():
        keys_by_name[os.path.basename(key)].append(key)
    folders, outside = {folder}, {}
    for record in records:
        name = os.path.basename(record.path)
        may_have_moved = _UUID.search(name) or not os.path.lexists(paths.shown(record.path))
        for key in keys_by_name.get(name, ()):
            if key.startswith("/"):
                outside[paths.of(Location(log.name_of(key), log.path_of(key), log.store.filesystem))] = key
                if may_have_moved and record.path.endswith(key):
                    outside[record.path] = key
            elif may_have_moved and record.path.endswith(f"/{key}"):
                folders.add(record.path.removesuffix(f"/{key}"))
    found = {}
    for record in records:
        within = (record.path.removeprefix(f"{each}/") for each in folders if f"{record.path}/".startswith(f"{each}/"))
        if key := outside.get(record.path) or min(within, key=len, default=""):
            found[key] = record
    return found, bool(history.base)


def check_unrelated(log: TableLog, records: Sequence[FileRecord], paths: SavedPaths) -> None:
    """Raise InputError if a record may be of a file that the table had in the expired part of its history."""
    doubtful = [each for each in records if each.rows and _UUID.search(os.path.basename(each.path))]
    if doubtful:
        raise InputError(
            f"The checkpoint has read {paths.shown(doubtful[0].path)}, and the history of {log} no longer says whether "
            f"that was one of its files, so the new rows cannot be told from the old. To go on, {AFRESH}."
        )
