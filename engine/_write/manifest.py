"""The manifest, whose atomic replacement commits a checkpoint. docs/reference/formats.md describes its format."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, get_args

from engine._errors import StateError
from engine._migrations.checkpoints import upgraded_manifest
from engine._snapshot.checks import typed
from engine._snapshot.pages import PageTable, files_of
from engine._spec.joins import SIDES
from engine._write.sink import CheckpointNumber
from engine._write.tables import TABLE

VERSION = 3
Status: TypeAlias = Literal["running", "waiting", "finished"]
"""A call is "running" until it ends. Then it is "waiting" if it had `finish=False`, and "finished" otherwise."""

PART = re.compile(r"part-[0-9]{6,}(-[0-9a-f]{8})?\.parquet")
STAGED = re.compile(r"[0-9a-f]{32}\.staged")
STATE = re.compile(r"(state|call)-[0-9]{6,}-[0-9a-f]{8}\.(snapshot|pages|json)")
_RUN = re.compile("[0-9a-f]{16}")
_NUMBERS = ("acknowledged", "discarded", "pending")


@dataclass(frozen=True)
class Delivery:
    """What one table's sink holds of a run, and what a commit has yet to give it."""

    run: str
    """A random id by which the sink knows this table of this run."""
    acknowledged: CheckpointNumber = field(default=CheckpointNumber(0))
    """The latest checkpoint that the sink is known to hold, and is to keep."""
    discarded: CheckpointNumber | None = None
    """After a rewind, the checkpoint from which the sink has yet to go back to `acknowledged`."""
    pending: CheckpointNumber | None = None
    """The checkpoint whose rows the sink has yet to acknowledge."""
    files: dict[str, int] = field(default_factory=dict)
    """The staged files that hold those rows, in order, with their sizes."""

    @property
    def is_done(self) -> bool:
        return self.pending is None and self.discarded is None

    @property
    def latest(self) -> CheckpointNumber:
        """The checkpoint that the sink holds once this delivery is done."""
        return self.acknowledged if self.pending is None else self.pending

    def to_json(self) -> dict[str, Any]:
        numbers = {name: getattr(self, name) for name in _NUMBERS}
        return vars(self) | {name: None if each is None else [int(each), each.stamp] for name, each in numbers.items()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        numbers = {name: CheckpointNumber(*saved[name]) for name in _NUMBERS if saved[name] is not None}
        delivery = cls(saved["run"], files=typed(saved["files"], dict, "files"), **numbers)
        has_valid_names = _RUN.fullmatch(delivery.run) and all(map(STAGED.fullmatch, delivery.files))
        if not has_valid_names or (delivery.pending is None) == bool(delivery.files):
            raise ValueError("a delivery in it is not valid")
        return delivery


@dataclass(frozen=True)
class Manifest:
    run: str
    """A random id that tells this run's files from those of any other run."""
    number: int
    status: Status
    job: dict[str, str]
    input: dict[str, Any]
    stats: dict[str, Any]
    output: dict[str, int]
    """Every committed file's path within the output folder, with its size."""
    staged: dict[str, str]
    """The files that this commit added or rewrote, with the names under which they wait to be published."""
    # Version 2 added the following fields.
    before: dict[str, Any] = field(default_factory=dict)
    """The `stats` at the end of the last call that had completed when this one began."""
    unlisted: dict[str, int] = field(default_factory=dict)
    """For each table, the number of its earliest files that `output` no longer lists."""
    pages: PageTable = field(default_factory=dict)
    calls: int = 0
    """The number of calls of `write` that have completed."""
    keeps: int = 1
    """The number of latest calls whose state is kept for a rewind."""
    kept: dict[str, list[str]] = field(default_factory=dict)
    """Maps the number of each kept earlier call to the files of its state."""
    before_leap: int | None = None
    """The last call before the watermark leapt. It is kept for as long as the watermark is far ahead of the log."""
    is_rewound: bool = False
    """Whether this commit follows a rewind, so that output of the discarded calls may still have to be removed."""
    # Version 3 added the following fields.
    is_uniform: bool = False
    """Whether the files of each table are known to have one schema."""
    follows: bool = False
    """Whether the call that made this commit followed its input."""
    time: str | None = None
    """When the commit was made, in ISO 8601."""
    before_jump: int | None = None
    """In a run that follows, the kept call after which the watermark last rose by over a day at once."""
    forgotten: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each kept call and input, the `count` and first `files` that were read later and have since been removed."""
    deliveries: dict[str, Delivery] = field(default_factory=dict)
    """The tables that go to sinks, each with the state of its delivery."""
    output_rows: dict[str, int] = field(default_factory=dict)
    """The rows of each file in `output` that a run wrote while following. Appending does not change a file's size."""

    @property
    def is_delivered(self) -> bool:
        return all(each.is_done for each in self.deliveries.values())

    def has_written(self, table: str, *, for_sink: bool) -> bool:
        """Whether the run has committed anything to a table's sink, or else to its folder, even with no rows."""
        return bool(table in self.deliveries and self.deliveries[table].latest if for_sink else self.counts[table])

    @property
    def files(self) -> list[str]:
        """The names of the files in the checkpoint folder that hold this commit's state."""
        return [self.snapshot, *sorted(files_of(self.pages))]

    @property
    def has_ended(self) -> bool:
        return self.status != "running"

    @property
    def call(self) -> int | None:
        """The number of the call that may end with this commit. In a run that follows, any commit may end a call."""
        return self.calls if self.has_ended else self.calls + 1 if self.follows else None

    @property
    def places(self) -> dict[str, Any]:
        """The saved cursor of each input, by a join's side or a flow's log. The key of a job's only input is ""."""
        if "steps" in self.job:
            return {name: self.input.get(name, {}) for name in self.stats["logs"]}
        return {side: self.input.get(side, {}) for side in SIDES} if "match" in self.job else {"": self.input}

    @property
    def counts(self) -> Counter[str]:
        """The number of files that the run has written to each table."""
        return Counter(name.partition("/")[0] for name in self.output) + Counter(self.unlisted)

    def rows_of(self, side: str) -> int:
        """Return the number of rows consumed from an input, which is named as in `places`."""
        return int((self.stats.get("logs", self.stats)[side] if side else self.stats)["rows"])

    def name_for(self, call: int | str) -> str:
        """Return the file name under which the last manifest of a kept call is saved."""
        return f"call-{int(call):06}-{self.run}.json"

    @property
    def calls_kept(self) -> list[int]:
        return sorted({*map(int, self.kept), self.call or 0} - {0})

    def _table_and_number(self, name: str) -> tuple[str, int] | None:
        """Return the table and the number of an output file, or None if its name is not of this run."""
        part = re.fullmatch(rf"([\w-]+)/part-([0-9]+)-{self.run}\.parquet", name)
        return None if part is None else (part[1], int(part[2]))

    def may_be_removed(self, name: str) -> bool:
        """Whether this output file is of this run but no longer listed, so that a consumer may delete it."""
        place = self._table_and_number(name)
        return place is not None and place[1] < self.unlisted.get(place[0], 0)

    def owns(self, name: str) -> bool:
        """Whether this output file belongs to this commit, listed or not."""
        return name in self.output or self.may_be_removed(name)

    def discards(self, name: str) -> bool:
        """Whether this output file was written by a call that a rewind has discarded."""
        return self.is_rewound and self._table_and_number(name) is not None and not self.owns(name)

    @property
    def snapshot(self) -> str:
        return f"state-{self.number:06}-{self.run}.snapshot"

    def to_bytes(self) -> bytes:
        fields = vars(self) | {"deliveries": {table: each.to_json() for table, each in self.deliveries.items()}}
        saved = {"version": VERSION, "crc32": _checksum(fields), "checkpoint": fields}
        return json.dumps(saved, indent=None if self.pages else 1).encode() + b"\n"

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
            fields = upgraded_manifest(saved["checkpoint"], saved["version"])
            deliveries = {table: Delivery.from_json(each) for table, each in fields.pop("deliveries", {}).items()}
            manifest = cls(**fields, deliveries=deliveries)
            manifest._check()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise StateError(
                f"{path} is damaged, or is not Floodmark's ({error}). Bring it back from a backup, or start afresh "
                "with another checkpoint folder."
            ) from error
        return manifest

    def _check(self) -> None:
        """Raise unless the fields are well formed. The names in a manifest become paths to rename and delete."""
        for name in ("job", "input", "stats", "output", "staged", "before", "unlisted", "pages", "kept", "forgotten"):
            typed(getattr(self, name), dict, name)
        counts = *self.unlisted.values(), self.calls, self.keeps, self.before_leap or 0, self.before_jump or 0
        counts += tuple(typed(self.output_rows, dict, "output_rows").values())
        parts = [name.partition("/") for name in (*self.output, *self.staged)]
        if not (
            all(type(count) is int and count >= 0 for count in counts)
            and all(map(STATE.fullmatch, chain(self.files, *self.kept.values(), map(self.name_for, self.kept))))
            and self.status in get_args(Status)
            and all(TABLE.fullmatch(table) and PART.fullmatch(name) for table, _, name in parts)
            and all(self.owns(name) and STAGED.fullmatch(staged) for name, staged in self.staged.items())
        ):
            raise ValueError("a name in it is not valid")


def stats_to_json(stats: Any) -> dict[str, Any]:
    """Convert a job's or a join's stats to the JSON values that a manifest stores."""
    fields = asdict(stats, dict_factory=lambda pairs: {k: v for k, v in pairs if (k, v) != ("this_call", None)})
    text = json.dumps(fields, default=lambda value: value.isoformat() if isinstance(value, datetime) else str(value))
    return json.loads(text, parse_constant=str)  # type: ignore[no-any-return]


def without_this_call(stats: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored stats without their `this_call` entries, at any depth."""
    totals = ((name, each) for name, each in stats.items() if name != "this_call")
    return {name: without_this_call(each) if isinstance(each, dict) else each for name, each in totals}


def _checksum(body: object) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
