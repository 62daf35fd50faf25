"""The file whose replacement commits a checkpoint. docs/formats.md describes it."""

import json
import re
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, get_args

from engine._errors import StateError
from engine._snapshot.checks import typed
from engine._snapshot.pages import PageTable, files_of
from engine._spec.joins import SIDES
from engine._write.tables import TABLES

VERSION = 3
Status: TypeAlias = Literal["running", "waiting", "finished"]
"""A call is under way, or was cut short; it ended with `finish=False`; or it ended the log."""

PART = re.compile(r"part-[0-9]{6,}(-[0-9a-f]{8})?\.parquet")
STAGED = re.compile(r"[0-9a-f]{32}\.staged")
STATE = re.compile(r"(state|call)-[0-9]{6,}-[0-9a-f]{8}\.(snapshot|pages|json)")


@dataclass(frozen=True)
class Manifest:
    run: str
    """Tells this run's files from those of any other."""
    number: int
    status: Status
    job: dict[str, str]
    input: dict[str, Any]
    stats: dict[str, Any]
    output: dict[str, int]
    """Every committed file's path within the output folder, with its size."""
    staged: dict[str, str]
    """The files that this commit added or rewrote, with the names under which they wait to be published."""
    # Version 1 lacks the rest.
    before: dict[str, Any] = field(default_factory=dict)
    """The `stats` at the end of the last call that had completed when this one began."""
    unlisted: dict[str, int] = field(default_factory=dict)
    """By table, how many of its first files `output` has dropped."""
    pages: PageTable = field(default_factory=dict)
    calls: int = 0
    """How many have completed."""
    keeps: int = 1
    """For how many of the latest of them the state is kept."""
    kept: dict[str, list[str]] = field(default_factory=dict)
    """By the number of an earlier call, the files of its state."""
    before_leap: int | None = None
    """The last call before the watermark leapt. It is kept for as long as the watermark is far ahead of the log."""
    is_rewound: bool = False
    """Output that this run wrote later may still have to be removed."""
    # Version 2 lacks the rest.
    is_uniform: bool = False
    """Whether the files of each table are known to have one schema."""
    follows: bool = False
    """Whether the call that made this commit followed its log."""
    time: str | None = None
    """When the commit was made."""
    before_jump: int | None = None
    """While following, the call after which the watermark last rose by over a day at once. It is kept."""
    forgotten: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By kept call and by input, the `count` and the first `files` that were read after it and then forgotten."""

    @property
    def files(self) -> list[str]:
        """Those in the checkpoint folder that hold its state."""
        return [self.snapshot, *sorted(files_of(self.pages))]

    @property
    def has_ended(self) -> bool:
        return self.status != "running"

    @property
    def call(self) -> int | None:
        """The call that ends with this commit. Any commit of a run that follows may be the last of its call."""
        return self.calls if self.has_ended else self.calls + 1 if self.follows else None

    @property
    def places(self) -> dict[str, Any]:
        """The saved cursors, by the side of a join. That of a job has the name ""."""
        return {side: self.input.get(side, {}) for side in SIDES} if "match" in self.job else {"": self.input}

    @property
    def counts(self) -> Counter[str]:
        """By table, how many files the run has written."""
        return Counter(name.partition("/")[0] for name in self.output) + Counter(self.unlisted)

    def rows_of(self, side: str) -> int:
        """Return the count of rows that were taken from one of the `places`."""
        return int((self.stats[side] if side else self.stats)["rows"])

    def name_for(self, call: int | str) -> str:
        """Return the name of the copy of the manifest with which that call ended."""
        return f"call-{int(call):06}-{self.run}.json"

    @property
    def calls_kept(self) -> list[int]:
        return sorted({*map(int, self.kept), self.call or 0} - {0})

    def _place_of(self, name: str) -> tuple[str, int] | None:
        """Return the table and the number of a file that this run has named."""
        part = re.fullmatch(rf"(\w+)/part-([0-9]+)-{self.run}\.parquet", name)
        return None if part is None else (part[1], int(part[2]))

    def may_be_removed(self, name: str) -> bool:
        """Whether this is one of the files that `output` has dropped."""
        place = self._place_of(name)
        return place is not None and place[1] < self.unlisted.get(place[0], 0)

    def owns(self, name: str) -> bool:
        return name in self.output or self.may_be_removed(name)

    def discards(self, name: str) -> bool:
        """Whether this file is later output that a rewind removes."""
        return self.is_rewound and self._place_of(name) is not None and not self.owns(name)

    @property
    def snapshot(self) -> str:
        return f"state-{self.number:06}-{self.run}.snapshot"

    def to_bytes(self) -> bytes:
        body = vars(self)
        return (
            json.dumps(
                {"version": VERSION, "crc32": _checksum(body), "checkpoint": body}, indent=None if self.pages else 1
            ).encode()
            + b"\n"
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            saved = json.loads(path.read_bytes())
            if typed(saved["version"], int, "its version") > VERSION:
                raise StateError(
                    f"{path} has the format version {saved['version']}, which is newer than this Floodmark's "
                    f"{VERSION}. Upgrade Floodmark."
                )
            if saved["version"] < 1 or saved["crc32"] != _checksum(saved["checkpoint"]):
                raise ValueError("its checksum does not match")
            manifest = cls(**saved["checkpoint"])
            if saved["version"] == 1:
                manifest = replace(manifest, calls=int(manifest.has_ended))
            if saved["version"] < 3 and not manifest.has_ended:
                manifest = replace(manifest, follows=any(map(_was_followed, manifest.places.values())))
            manifest._check()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise StateError(
                f"{path} is damaged, or is not Floodmark's ({error}). Bring it back from a backup, or start afresh "
                "with another checkpoint folder."
            ) from error
        return manifest

    def _check(self) -> None:
        """Its names become paths that are renamed and removed."""
        for name in ("job", "input", "stats", "output", "staged", "before", "unlisted", "pages", "kept", "forgotten"):
            typed(getattr(self, name), dict, name)
        counts = *self.unlisted.values(), self.calls, self.keeps, self.before_leap or 0, self.before_jump or 0
        parts = [name.partition("/") for name in (*self.output, *self.staged)]
        if not (
            all(type(count) is int and count >= 0 for count in counts)
            and all(map(STATE.fullmatch, chain(self.files, *self.kept.values(), map(self.name_for, self.kept))))
            and self.status in get_args(Status)
            and all(table in TABLES and PART.fullmatch(name) for table, _, name in parts)
            and all(self.owns(name) and STAGED.fullmatch(staged) for name, staged in self.staged.items())
        ):
            raise ValueError("a name in it is not valid")


def _was_followed(place: dict[str, Any]) -> bool:
    return bool(place.get("follows")) or any(each["end"] is None for each in place.get("partitions", ()))


def _checksum(body: object) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
