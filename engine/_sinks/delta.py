"""The sink for Delta Lake, which keeps a run's latest checkpoint as an application transaction."""

import json
import posixpath
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa

from engine._arrow.arrays import python_values
from engine._arrow.types import inner_fields, is_bytes, is_text
from engine._errors import JobError, suggest
from engine._sinks.columns import (
    Unstorable,
    cannot_follow,
    changes_for,
    common_type,
    lake_leaf,
    storable_schema,
    stored_batches,
)
from engine._sinks.failures import cannot_rewind, library, storage_may_recover, translating
from engine._sinks.limits import TimeRange, check_times
from engine._sinks.places import open_storage, parse_place
from engine._sources.tables.objects import DeltaObject, secrets_among, table_path
from engine._spec.redaction import redacted, split_uri, without_secrets
from engine._write.sink import FILE_COMMIT_SECONDS, BuiltInSink, CheckpointNumber

_UNUSABLE_PATH = re.compile(r"%[0-9a-fA-F]{2}|[][^|\\]")
"""`deltalake` decodes a local path twice, and panics at some characters."""
_CONFLICT = re.compile(r"concurrent|already exists|metadata changed|protocol changed|transaction: [0-9]", re.IGNORECASE)
_READ_AS_NULL = ("", "__HIVE_DEFAULT_PARTITION__")
_LONGEST_FOLDER = 255
_TIMES = TimeRange(-8 * 10**18, 8 * 10**18, "within 250,000 years of 1970")
"""`deltalake` panics at a date that is a little further away."""
_NOTE = "floodmark"
"""The field of a commit's info that holds the run, the checkpoint and the previous checkpoint."""


class Delta(BuiltInSink):
    """This sink appends rows to a Delta table. It needs the extra `delta`, and as text it is `delta:PATH`.

    A checkpoint is one commit, which sets the application transactions `floodmark-RUN` and `floodmark-RUN-stamp`. Delta
    reads empty text in a partition column as null, so the run stops before it commits such a row. `deltalake` cannot
    write to a local path that holds `%` and two hex digits, a square bracket, `^`, a vertical bar or a backslash.

    Args:
        uri: The table's path or URI, or a `DeltaTable`, which brings its storage options. A table that is missing is
            made.
        partition_by: The columns that partition a new table. By default it has none. An existing table keeps its own.
        storage_options: The settings of `deltalake` for an object store. By default they come from the environment.
    """

    commit_seconds = FILE_COMMIT_SECONDS

    def __init__(
        self,
        uri: Any,
        partition_by: str | Sequence[str] | None = None,
        *,
        storage_options: Mapping[str, str] | None = None,
    ) -> None:
        self._options = dict(storage_options or {})
        if (path := table_path(uri)) is not None and isinstance(path.table, DeltaObject):
            self._options = dict(path.table.options) | self._options
            uri = path.table.uri if "://" in path.table.name else path.table.name
        self._uri, self.folder = parse_place(uri, "Delta")
        if self.folder is not None and (odd := _UNUSABLE_PATH.search(str(self.folder.resolve()))):
            raise JobError(f"deltalake cannot write to a path with {odd[0]!r} in it, such as {self.folder}. Rename it.")
        names = [partition_by] if isinstance(partition_by, str) else partition_by
        if names is not None and not (isinstance(names, Sequence) and all(isinstance(name, str) for name in names)):
            raise JobError("partition_by is a column or a list of columns.")
        self._partition_by = None if names is None else list(names)
        self.close()

    def __repr__(self) -> str:
        return f"Delta({redacted(self._uri)!r})"

    def close(self) -> None:
        self._table: Any = None
        self._address: tuple[str, dict[str, str]] | None = None
        self._written: tuple[str, int] | None = None
        """The run that this object last wrote for, and the version that it made."""

    def _translating(self) -> AbstractContextManager[None]:
        def may_pass(error: BaseException) -> bool:
            self._table = None  # A failed write may leave the object unusable.
            return bool(_CONFLICT.search(str(error))) or storage_may_recover(error)

        secrets = secrets_among(self._options)
        return translating(self, may_pass, lambda text: without_secrets(text, [self._uri], secrets))

    def _where(self) -> tuple[str, dict[str, str]]:
        """Return the address for `deltalake`. An S3 URI may have credentials and options as pyarrow spells them."""
        if self._address is None:
            uri, options, parts = str(self.folder or self._uri), dict[str, str](), split_uri(self._uri)
            if parts is not None and parts.scheme == "s3://" and (parts.credentials or parts.options):
                store, folder = open_storage(self._uri)
                uri, options = import_module("engine._sources.tables.delta_storage").address_of(folder, store)
            self._address = uri, options | self._options
        return self._address

    def _load(self) -> Any:
        """Return the table at its latest version, or None if it does not exist."""
        deltalake, (uri, options) = library("deltalake", "delta"), self._where()
        try:
            # An update in place would not notice a table that was removed, or made again.
            self._table = deltalake.DeltaTable(uri, storage_options=options)
        except deltalake.exceptions.TableNotFoundError:
            self._table = None
        return self._table

    def check(self, rows: pa.Table) -> None:
        with self._translating():
            table = self._table or self._load()
            self._schemas(table, rows.schema)
            partition_by = table.metadata().partition_columns if table else self._partition_by or []
        check_times(self, rows, _TIMES)
        for name in (name for name in partition_by if name in rows.column_names and len(rows)):
            self._check_partition_values(name, rows[name].unique())

    def _check_partition_values(self, name: str, values: Any) -> None:
        if pa.types.is_null(values.type):
            raise JobError(
                f"The column {name!r} has only been null, and {self!r} needs its type in order to partition by it. "
                "Declare the type in column_types."
            )
        for text in python_values(values.drop_null()) if is_text(values.type) else ():
            if text in _READ_AS_NULL:
                fault = f"empty text, which {self!r} would store as null in a partition"
            elif len(quote(f"{name}={text}", safe="=")) > _LONGEST_FOLDER:
                fault = f"text that is too long for the name of a partition's folder in {self!r}"
            else:
                continue
            raise JobError(
                f"The column {name!r} has {fault}. "
                "Leave out such rows with where or having, or partition the table by another column."
            )

    def _schemas(self, table: Any, schema: pa.Schema) -> tuple[pa.Schema, pa.Schema]:
        """Return the schema that such rows need, and the one that the table has once it takes them."""
        wanted = storable_schema(self, schema, _delta_type)
        library("deltalake", "delta").Schema.from_arrow(wanted)  # This refuses names that differ only in case.
        if table is None:
            self._check_partitions(wanted)
            return wanted, wanted
        own = table.metadata().partition_columns
        if self._partition_by is not None and self._partition_by != own:
            raise JobError(f"The table of {self!r} is partitioned by {own}. Give that as partition_by, or none.")
        stored = pa.schema(table.schema().to_arrow())
        comparable = pa.schema([(each.name, common_type(each.type)) for each in stored])
        for change in changes_for(self, comparable, wanted):
            if change.stored is None:
                stored = stored.append(pa.field(change.name, change.wanted))
            elif change.widened is not None and _only_adds(change.stored, change.wanted):
                stored = stored.set(stored.get_field_index(change.name), pa.field(change.name, change.widened))
            else:
                raise cannot_follow(self, change)
        return wanted, stored

    def _check_partitions(self, schema: pa.Schema) -> None:
        for name in self._partition_by or ():
            if name not in schema.names:
                raise JobError(f"partition_by names {name!r}, which is no column. {suggest(name, schema.names)}")
            if pa.types.is_nested(type := schema.field(name).type) or is_bytes(type):
                raise JobError(f"partition_by names {name!r}, and a column of {type} cannot partition a table.")

    def committed(self, run: str) -> int | None:
        with self._translating():
            if (table := self._load()) is None or not (held := _held(table, run)):
                return None
            if self._written == (run, table.version()) or not _was_restored_past(table, run):
                return held
            return None

    def publish(self, run: str, number: int, rows: pa.Table) -> None:
        """Append the rows. `deltalake` refuses the commit if another has meanwhile set this run's transaction."""
        number = CheckpointNumber.of(number)
        with self._translating():
            table, (uri, options) = self._table or self._load(), self._where()
            number.check_follows(held := _held(table, run) if table else CheckpointNumber(0))
            wanted, stored = self._schemas(table, rows.schema)
            batches = pa.RecordBatchReader.from_batches(stored, stored_batches(rows, wanted, stored))
            write = library("deltalake", "delta").write_deltalake
            self.note_written()
            if table is None:
                # A retry by the library would replace the table that another writer has just made.
                properties = _properties(run, number, held, max_commit_retries=0)
                write(
                    uri, batches, partition_by=self._partition_by, storage_options=options, commit_properties=properties
                )
            else:
                merge = None if stored == pa.schema(table.schema().to_arrow()) else "merge"
                write(
                    table, batches, mode="append", schema_mode=merge, commit_properties=_properties(run, number, held)
                )
                self._written = run, table.version()

    def check_rewind(self, run: str, number: int) -> None:
        with self._translating():
            if (table := self._load()) is not None:
                self._later_files(table, run, number)

    def rewind(self, run: str, number: int) -> None:
        with self._translating():
            if (table := self._load()) is None or _held(table, run) <= number:
                return
            remove, now = library("deltalake.transaction", "delta").RemoveAction, time.time_ns() // 10**6
            files = self._later_files(table, run, number)
            actions = [
                remove(unquote(each["path"]), True, now, each["size"], each["partitionValues"]) for each in files
            ]
            properties = _properties(run, CheckpointNumber.of(number), None)
            partition_by = table.metadata().partition_columns
            table.create_write_transaction(
                actions, "append", table.schema(), partition_by, commit_properties=properties
            )
            self._table = None

    def _later_files(self, table: Any, run: str, number: int) -> list[dict[str, Any]]:
        """Return the actions that added the run's files after `number`. Raise unless all of those are unchanged."""
        at, added = int(_held(table, run)), list[dict[str, Any]]()
        store, folder = import_module("engine._sources.tables.delta_storage").storage_of(table_path(table).table)  # type: ignore[union-attr]
        live, changed = set(map(unquote, python_values(pa.table(table.get_add_actions())["path"]))), set[str]()
        for commit, note in _commits(table, run):
            if at <= number:
                break
            lines = store.read(posixpath.join(folder, f"_delta_log/{commit['version']:020}.json")).splitlines()
            files = [action["add"] for action in map(json.loads, filter(None, lines)) if "add" in action]
            changed |= {each["path"] for each in files if each.get("deletionVector")}
            if note and note["checkpoint"] == at and note["previous"] is not None:
                at, added = note["previous"], added + files
        if at > number:
            raise cannot_rewind(self, "the table's log no longer says which files they are in")
        if any(unquote(each["path"]) not in live or each["path"] in changed for each in added):
            raise cannot_rewind(self, "a compaction or a delete has rewritten their files")
        if added and table.metadata().configuration.get("delta.appendOnly", "").lower() == "true":
            raise cannot_rewind(self, "the table has delta.appendOnly set")
        return added


def _delta_type(type: pa.DataType) -> pa.DataType:
    def of_leaf(leaf: pa.DataType) -> pa.DataType:
        if pa.types.is_time(leaf):
            raise Unstorable("Convert it with str().")
        return pa.binary() if leaf == pa.uuid() else lake_leaf(leaf)

    return common_type(type, of_leaf)


def _only_adds(stored: Any, wanted: Any) -> bool:
    """Whether a type needs only new fields, or a type for what has been null. `deltalake` can widen nothing else."""
    if pa.types.is_null(stored) or pa.types.is_null(wanted) or stored == wanted:
        return True
    known = {field.name: field.type for field in inner_fields(stored)}
    is_alike = stored.id == wanted.id and bool(known)
    return is_alike and all(_only_adds(known.get(each.name, pa.null()), each.type) for each in inner_fields(wanted))


def _held(table: Any, run: str) -> CheckpointNumber:
    number, stamp = (table.transaction_version(name) for name in _application_ids(run))
    return CheckpointNumber(number or 0, stamp)


def _application_ids(run: str) -> tuple[str, str]:
    return f"floodmark-{run}", f"floodmark-{run}-stamp"


def _properties(run: str, number: CheckpointNumber, previous: int | None, **more: int) -> Any:
    """Describe a commit. Its transactions have no time, so that no retention ever removes them."""
    deltalake = library("deltalake", "delta")
    transactions = list(map(deltalake.Transaction, _application_ids(run), (int(number), number.stamp or 0)))
    note = {"run": run, "checkpoint": int(number), "previous": None if previous is None else int(previous)}
    return deltalake.CommitProperties({_NOTE: json.dumps(note)}, app_transactions=transactions, **more)


def _commits(table: Any, run: str) -> Iterator[tuple[dict[str, Any], dict[str, Any] | None]]:
    """Yield the info of each commit, the latest first, with its note if this run made it."""
    for commit in table.history():
        note = json.loads(commit.get(_NOTE, "{}"))
        yield commit, note if note.get("run") == run else None


def _was_restored_past(table: Any, run: str) -> bool:
    """Whether a RESTORE has undone the run's latest commit. That removes its rows, and leaves its transaction."""
    version = millis = float("inf")
    for commit, note in _commits(table, run):
        is_undone = commit["version"] > version or commit.get("timestamp", 0) > millis
        if note is not None:
            return bool(is_undone)
        if commit.get("operation") == "RESTORE" and not is_undone:
            target = commit.get("operationParameters") or {}
            version, millis = (float(target.get(name) or "inf") for name in ("version", "datetime"))
    return False
