"""Refuses a rewind that would lose rows, because a file that was read after the call to go back to is gone.

It works on the lists of files that cursors save, which docs/reference/formats.md describes.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from engine._errors import InputError
from engine._sources.listing import list_files
from engine._sources.locations import Location, reading, real
from engine._write.inputs import Input
from engine._write.manifest import Manifest
from engine._write.store import CheckpointFolder

_Saved: TypeAlias = Mapping[str, Any]
"""One file's record in a saved cursor."""
_MOST_NAMED = 16
"""A manifest keeps the records of at most this many forgotten files for each call and input."""


def _identity(file: _Saved) -> tuple[Any, ...]:
    """Return what stays the same when a file is moved, or grows while it is followed."""
    return tuple(file.get("origin") or (file["size"], file["modified_ns"], file.get("ends")))


def _read_since(files: Iterable[_Saved], earlier: _Saved) -> list[_Saved]:
    """Return the files from which rows were consumed after the saved cursor `earlier`."""
    taken = Counter((_identity(file), file["rows"]) for file in earlier.get("files", ()))
    unfinished = []
    for file in files:
        if taken[key := (_identity(file), file["rows"])]:
            taken[key] -= 1
        elif file["rows"]:
            unfinished.append(file)
    return unfinished


class ForgottenFiles:
    """Records, for each kept call, the files that were read after it and that the cursor has since dropped."""

    def __init__(self, store: CheckpointFolder) -> None:
        self._store = store
        self._places: dict[str, dict[str, _Saved]] = {}

    def after(self, manifest: Manifest, last: Manifest | None) -> dict[str, dict[str, Any]]:
        """Return `Manifest.forgotten` for the commit that follows `last`."""
        if last is None or not manifest.kept:
            return {}
        self._places = {call: places for call, places in self._places.items() if call in manifest.kept}
        forgotten = {call: dict(sides) for call, sides in last.forgotten.items() if call in manifest.kept}
        for side, place in last.places.items():
            listed = {_identity(file) for file in manifest.places[side].get("files", ())}
            dropped = [file for file in place.get("files", ()) if file["rows"] and _identity(file) not in listed]
            if not dropped or "files" not in manifest.places[side]:
                continue
            for call in manifest.kept:
                if new := _read_since(dropped, self._cursors_at(call, last)[side]):
                    known = forgotten.setdefault(call, {}).get(side, {"files": [], "count": 0})
                    files = [*known["files"], *new][:_MOST_NAMED]
                    forgotten[call][side] = {"files": files, "count": known["count"] + len(new)}
        return forgotten

    def _cursors_at(self, call: str, last: Manifest) -> dict[str, _Saved]:
        if call not in self._places:
            self._places[call] = dict(self._store.manifest_of_call(last, int(call)).places)
        return self._places[call]


def check_rereadable(folder: Path, now: Manifest, then: Manifest, side: str, input: Input) -> None:
    """Raise InputError unless every file that was read between the commits `then` and `now` still exists.

    A file exists if its path does, whatever it now holds, or if the source has it under another name.
    """
    earlier, listed = then.places[side], now.places[side].get("files")
    if listed is None:
        return
    forgotten = now.forgotten.get(str(then.call), {}).get(side, {"files": [], "count": 0})
    needed = [*forgotten["files"], *_read_since(listed, earlier)]
    folder = real(folder)
    at_hand = {
        os.path.relpath(real(each.path), folder) if each.is_local else each.name: each for each in input.locations
    }
    known = {file["path"] for file in (*listed, *needed)}
    unknown = [location for path, location in at_hand.items() if path not in known]
    # A followed folder may have had several files under one name, and that name now stands for the last of them.
    missing, last_at = [], {file["path"]: file for file in needed}
    for file in needed:
        if last_at[file["path"]] is file and (file["path"] in at_hand or _exists(folder, file["path"], input)):
            continue
        if (moved := next((each for each in unknown if _is_copy(each, file)), None)) is None:
            missing.append(file["path"] if "://" in file["path"] else os.path.normpath(folder / file["path"]))
        else:
            unknown.remove(moved)
    unnamed = forgotten["count"] - len(forgotten["files"])
    lost = f"was read after call {then.call}, and is gone, so going back to that call would lose its rows."
    if missing:
        more = f" The same holds for {len(missing) - 1:,} more." if len(missing) > 1 else ""
        raise InputError(f"{missing[0]} {lost}{more} Bring it back, or put a file with no rows in its place.")
    # Version 2 kept no record of the files that it forgot, but their rows are missing from the list.
    is_all_files = now.follows and not now.places[side].get("tables")
    if is_all_files and not unnamed and now.rows_of(side) - then.rows_of(side) > sum(file["rows"] for file in needed):
        unnamed = 1
    if unnamed > len(unknown):
        raise InputError(
            f"A file that was removed from the followed folder {lost} The checkpoint no longer has its name. "
            f"Bring back all the files since that call, which are at least {len(needed) + unnamed:,}."
        )


def _exists(folder: Path, path: str, input: Input) -> bool:
    if "://" not in path:
        return os.path.lexists(os.path.normpath(folder / path))
    try:
        return input.files is not None and bool(list_files(replace(input.files, paths=(path,))))
    except InputError:
        return False


def _is_copy(location: Location, file: _Saved) -> bool:
    if location.size != file["size"]:
        return False
    with reading(location.name), location.open() as opened:
        return bool(location.checksum_of_ends(opened) == file.get("ends"))
