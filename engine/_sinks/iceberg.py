"""The sink for Iceberg, which keeps a run's latest checkpoint as a property of the table."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import pyarrow as pa

from engine._errors import JobError
from engine._sinks.columns import (
    Change,
    cannot_follow,
    changes_for,
    common_type,
    holds,
    lake_leaf,
    storable_schema,
    stored_batches,
)
from engine._sinks.failures import cannot_rewind, library, storage_may_recover, translating
from engine._sinks.limits import TimeRange, check_times
from engine._sinks.slices import slices
from engine._sources.tables.objects import IcebergObject, secrets_among, table_path
from engine._spec.redaction import without_secrets
from engine._write.sink import FILE_COMMIT_SECONDS, BuiltInSink, CheckpointNumber

SNAPSHOT_BYTES = 256 << 20
"""pyiceberg holds all the rows of an append in memory, so a larger checkpoint is several snapshots in one commit."""
_TIMES = TimeRange(-62_135_596_800 * 10**6, 253_402_300_800 * 10**6 - 1, "in the years 1 to 9999")
"""pyiceberg reads the statistics of each file that it writes as Python's dates, which have this range."""
_PASSING = (
    *("CommitFailedException", "CommitStateUnknownException", "TableAlreadyExistsError", "WaitingForLockException"),
    *("ServiceUnavailableError", "ServerError", "TooManyRequestsError", "ConnectionError", "HTTPClientError"),
    *("OperationalError", "InterfaceError", "TTransportException"),
)
_NEW_TABLES = {
    # Without these two, a table gains a manifest and a copy of its metadata for every checkpoint.
    "commit.manifest-merge.enabled": "true",
    "write.metadata.delete-after-commit.enabled": "true",
    "write.target-file-size-bytes": str(SNAPSHOT_BYTES // 2),  # pyiceberg writes the files of an append in parallel.
}
_RUN, _NUMBER, _PREVIOUS = "floodmark.run", "floodmark.checkpoint", "floodmark.previous"


class Iceberg(BuiltInSink):
    """This sink appends rows to an Iceberg table. It needs the extra `iceberg`.

    As text it is `iceberg:[CATALOG:]NAMESPACE.TABLE`. A checkpoint is one commit, with a snapshot for each 256 MiB of
    rows, and sets the property `floodmark.run.RUN`. Expire old snapshots as for any table that is appended to often.
    Only the SQL catalog is tested.

    Args:
        table: A pyiceberg `Table`, or a name such as `"sales.windows"`. A named table that is missing is made. To
            partition a table, make it yourself.
        catalog: For a name, a pyiceberg `Catalog`, or the name of one in pyiceberg's configuration. The default is
            pyiceberg's default catalog.
    """

    commit_seconds = FILE_COMMIT_SECONDS

    def __init__(self, table: Any, catalog: Any = None) -> None:
        if (path := table_path(table)) is not None and isinstance(path.table, IcebergObject) and catalog is None:
            table, catalog = table.name(), table.catalog
        parts = tuple(table.split(".")) if isinstance(table, str) else table
        if not (isinstance(parts, tuple) and len(parts) > 1 and all(isinstance(part, str) and part for part in parts)):
            raise JobError("Iceberg takes a pyiceberg Table, or a name such as 'sales.windows' and its catalog.")
        if not (catalog is None or isinstance(catalog, str) or hasattr(catalog, "load_table")):
            raise JobError("catalog is a pyiceberg Catalog, or the name of one in pyiceberg's configuration.")
        self._name, self._catalog = parts, catalog
        self.close()

    def __repr__(self) -> str:
        return f"Iceberg({'.'.join(self._name)!r})"

    def close(self) -> None:
        self._table: Any = None
        self._checked: pa.Schema | None = None

    def _translating(self) -> AbstractContextManager[None]:
        def hide(text: str) -> str:
            settings = getattr(self._catalog, "properties", None)
            if settings is None:
                config = library("pyiceberg.utils.config", "iceberg").Config()
                settings = config.get_catalog_config(self._catalog or config.get_default_catalog_name()) or {}
            settings = {**settings, **(self._table.io.properties if self._table else {})}
            addresses = [each for each in settings.values() if isinstance(each, str) and "://" in each]
            return without_secrets(text, addresses, secrets_among(settings))

        return translating(self, lambda error: storage_may_recover(error, _PASSING), hide)

    def _load(self) -> Any:
        """Return the table at its latest version, or None if it does not exist."""
        errors = library("pyiceberg.exceptions", "iceberg")
        if self._catalog is None or isinstance(self._catalog, str):
            self._catalog = library("pyiceberg.catalog", "iceberg").load_catalog(self._catalog)
        try:
            self._table = self._catalog.load_table(self._name)
        except (errors.NoSuchTableError, errors.NoSuchNamespaceError):
            self._table = None
        return self._table

    def check(self, rows: pa.Table) -> None:
        if rows.schema != self._checked:
            wanted = storable_schema(self, rows.schema, _iceberg_type)
            with self._translating():
                if (table := self._load()) is not None:
                    self._follow(table, table.transaction(), wanted)  # The transaction is not committed.
                elif any(part in (".", "..") or "/" in part for part in self._name):
                    raise JobError(f"A catalog makes a folder from the name of {self!r}. Choose one with no / in it.")
            self._checked = rows.schema
        check_times(self, rows, _TIMES)

    def _follow(self, table: Any, transaction: Any, wanted: pa.Schema) -> None:
        """Add to the transaction what the table needs in order to take rows of this schema."""
        stored = pa.schema([(each.name, common_type(each.type)) for each in table.schema().as_arrow()])
        for change in changes_for(self, stored, wanted):
            if change.stored is not None and not self._widen(transaction, change):
                # Such a column was made as text before any row had shown its type.
                is_set = library("pyiceberg.expressions", "iceberg").NotNull(change.name)
                if len(table.scan(is_set, (change.name,), limit=1).to_arrow()):
                    raise cannot_follow(self, change)
                transaction.update_schema().delete_column((change.name,)).commit()
                change = change._replace(stored=None)
            if change.stored is None:
                transaction.update_schema().union_by_name(_with_types(pa.schema([change[::2]]))).commit()

    def _widen(self, transaction: Any, change: Change) -> bool:
        if change.widened is None or not holds(change.widened, change.wanted):
            return False
        with suppress(library("pyiceberg.exceptions", "iceberg").ValidationError, TypeError):
            transaction.update_schema().union_by_name(_with_types(pa.schema({change.name: change.widened}))).commit()
            return True
        return False

    def committed(self, run: str) -> int | None:
        with self._translating():
            if (table := self._load()) is None or not (held := _held(table, run)):
                return None
            return None if _was_rolled_back(table, run) else held

    def publish(self, run: str, number: int, rows: pa.Table) -> None:
        number, wanted = CheckpointNumber.of(number), storable_schema(self, rows.schema, _iceberg_type)
        with self._translating():
            if (table := self._table or self._load()) is None:
                self._catalog.create_namespace_if_not_exists(self._name[:-1])
                table = self._catalog.create_table(self._name, _with_types(wanted), properties=_NEW_TABLES)
            number.check_follows(held := _held(table, run))
            summary = {_RUN: run, _NUMBER: str(int(number)), _PREVIOUS: str(int(held))}

            def append(transaction: Any) -> None:
                self._follow(table, transaction, wanted)
                self.note_written()
                stored = transaction.table_metadata.schema().as_arrow()
                for part in list(slices(rows, SNAPSHOT_BYTES)) or [rows]:
                    transaction.append(pa.Table.from_batches(stored_batches(part, wanted, stored), stored), summary)

            self._commit(table, run, number, append)

    def _commit(self, table: Any, run: str, number: CheckpointNumber, fill: Callable[[Any], None]) -> None:
        """Commit the snapshots that `fill` adds, together with the run's property, unless that has changed.

        The catalog refuses a commit if another came first. pyiceberg then refreshes the table and tries again, which
        would overwrite the property. So the refresh fails if the other commit was this run's.
        """
        held = _held(table, run)

        class Guarded(type(table)):  # type: ignore[misc]
            def refresh(self) -> Any:
                super().refresh()
                CheckpointNumber(number, previous=held).check_follows(_held(self, run))
                return self

        own = Guarded(table.name(), table.metadata, table.metadata_location, table.io, table.catalog, table.config)
        with own.transaction() as transaction:
            sequence = table.metadata.next_sequence_number()
            fill(transaction)
            transaction.set_properties({_property(run): f"{int(number)} {number.stamp or 0} {sequence}"})
        table.metadata, table.metadata_location = own.metadata, own.metadata_location

    def check_rewind(self, run: str, number: int) -> None:
        with self._translating():
            if (table := self._load()) is not None:
                self._later_files(table, run, number)

    def rewind(self, run: str, number: int) -> None:
        with self._translating():
            if (table := self._load()) is None or _held(table, run) <= number:
                return
            files = self._later_files(table, run, number)

            def remove(transaction: Any) -> None:
                # An empty append stands in for the removal of no files, as each commit must move the branch.
                update = transaction.update_snapshot({_RUN: run})
                with update.overwrite() if files else update.fast_append() as snapshot:
                    for file in files:
                        snapshot.delete_data_file(file)

            self._commit(table, run, CheckpointNumber.of(number), remove)

    def _later_files(self, table: Any, run: str, number: int) -> list[Any]:
        """Return the run's data files after `number`. Raise unless the table still has all of them."""
        at, current, counts = int(_held(table, run)), None, dict[int, int]()
        for snapshot in _ancestors(table):
            own = snapshot.summary
            if own is None or own[_RUN] != run or own[_NUMBER] is None:
                continue
            if int(own[_NUMBER]) == at > number:
                current, at = own[_NUMBER], int(own[_PREVIOUS])
            if own[_NUMBER] != current:
                current = None
            else:
                counts[snapshot.snapshot_id] = int(own["added-data-files"] or 0)
        if at > number:
            raise cannot_rewind(self, "the snapshots that say which files they are in have expired")
        manifests = table.current_snapshot().manifests(table.io) if counts else []
        entries = (entry for manifest in manifests for entry in manifest.fetch_manifest_entry(table.io))
        files = [entry.data_file for entry in entries if entry.snapshot_id in counts]
        if len(files) != sum(counts.values()):
            raise cannot_rewind(self, "a compaction or a delete has rewritten their files")
        return files


def _iceberg_type(type: pa.DataType) -> pa.DataType:
    return common_type(type, lambda leaf: pa.int32() if leaf in (pa.int8(), pa.int16()) else lake_leaf(leaf))


def _with_types(schema: pa.Schema) -> pa.Schema:
    """Make text of what has only been null, since Iceberg has no type for that before its version 3."""

    def typed(leaf: pa.DataType) -> pa.DataType:
        return pa.string() if pa.types.is_null(leaf) else leaf

    return pa.schema([(field.name, common_type(field.type, typed)) for field in schema])


def _property(run: str) -> str:
    """Name the property that holds the checkpoint, its stamp, and a lower bound on its snapshot's sequence number."""
    return f"{_RUN}.{run}"


def _held(table: Any, run: str) -> CheckpointNumber:
    number, stamp, _ = map(int, table.properties.get(_property(run), "0 0 0").split())
    return CheckpointNumber(number, stamp)


def _ancestors(table: Any) -> Any:
    return library("pyiceberg.table.snapshots", "iceberg").ancestors_of(table.current_snapshot(), table.metadata)


def _was_rolled_back(table: Any, run: str) -> bool:
    """Whether a rollback has undone the run's latest commit. That removes its rows, and leaves its property."""
    sequence = int(table.properties[_property(run)].split()[2])
    for snapshot in _ancestors(table):
        if (snapshot.sequence_number or 0) < sequence:
            return True
        if snapshot.summary is not None and snapshot.summary[_RUN] == run:
            return False
    return table.current_snapshot() is None  # Otherwise the run's snapshot has expired.
