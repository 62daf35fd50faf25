"""The sink for PostgreSQL, which keeps a run's latest checkpoint in a row of the table `floodmark_commits`."""

import hashlib
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import validity
from engine._arrow.rows import join_batches
from engine._arrow.types import Array, as_decimal, is_bytes, is_text
from engine._errors import JobError
from engine._sinks.columns import Change, cannot_follow, changes_for, storable_schema, stored_column
from engine._sinks.failures import library, translating
from engine._sinks.limits import MOST_MICROS, TimeRange, check_no_nul, check_times
from engine._sinks.postgres_values import (
    ANY_NUMBER,
    COPY_HEADER,
    COPY_TRAILER,
    JSONB,
    array_parameter,
    as_jsonb,
    copy_rows,
    postgres_type,
    sql_name,
    type_named,
)
from engine._sinks.slices import DIFF, is_last_of_its_key, slices
from engine._spec.combinations import EMIT_COLUMNS
from engine._spec.redaction import without_secrets
from engine._write.sink import BuiltInSink, CheckpointNumber

COMMITS = "floodmark_commits"
_LONGEST_NAME = 63
_TIMES = TimeRange(-210_866_803_200 * 10**6, MOST_MICROS, "between 4713 BC and the year 294,000")
_COPY_BYTES, _UPSERT_BYTES = 1 << 20, 16 << 20
_INDEXED_COLUMNS, _INDEXED_PREFIX = 8, 64
"""An entry of an index has at most 2,704 bytes, so the index has only the first characters of the first columns."""
_DEFAULTS = {"connect_timeout": "10", "keepalives_idle": "30", "tcp_user_timeout": "60000"}
_EACH_TRANSACTION = """
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '30s';
    SET LOCAL statement_timeout = 0;
    SET LOCAL idle_in_transaction_session_timeout = '5min';
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'
"""
_PASSING_STATES = ("08", "40", "53", "57", "58", "55P03", "25006", "25P03")
"""These SQLSTATEs are for connections, deadlocks, resources, shutdowns, I/O, locks, a failover and an idle client."""
_REFUSED_LOGIN = re.compile(
    r"authentication failed|no password supplied|does not exist|no pg_hba\.conf entry|permission denied|invalid .*value"
)
"""libpq gives no SQLSTATE for a failure to connect."""


class _Table(NamedTuple):
    oid: int
    schema: str
    columns: dict[str, str]
    """The name of each column's type."""


class _Binary(NamedTuple):
    """A parameter that is already in PostgreSQL's binary format."""

    data: bytes


class Postgres(BuiltInSink):
    """This sink writes rows to a PostgreSQL table, by binary `COPY`. It needs the extra `postgres`.

    As text it is `postgresql://USER@HOST/DATABASE?table=NAME`. A checkpoint is one transaction. Results that update are
    upserted by their key and window, and all other rows are appended.

    - The first delivery makes the table `floodmark_commits` in the same schema, with a row for each run. Back it up
      with your table.
    - An `UNLOGGED` table is refused, since a crash of the server empties it.
    - An upsert deletes and inserts, so it needs no unique constraint. A table that the sink makes has an index for
      that. Give a table of your own an index on the key and the bounds.
    - `_firing`, `_watermark` and `_fired_at` are filled only in a table that you made with those columns.
    - PostgreSQL's text cannot hold the character NUL, so the run stops before it commits such a row.

    Args:
        dsn: A connection string, as a URI or as `key=value` pairs. The `PG...` variables fill in what it leaves out.
        table: A name, `"schema.name"`, or a pair of those two. Names are quoted, so their case matters, and one of over
            63 bytes is refused. A table that is missing is made.
    """

    upserts = True

    def __init__(self, dsn: str, table: str | tuple[str, str]) -> None:
        if not isinstance(dsn, str) or "\0" in dsn:
            raise JobError("dsn is a connection string, such as 'postgresql://user@host/database'.")
        parts = table
        if isinstance(table, str):
            parts = tuple(table.split(".")) if re.fullmatch(r"\w+\.\w+", table) else (table,)  # type: ignore[assignment]
        if not (isinstance(parts, tuple) and len(parts) in (1, 2) and all(map(_is_name, parts))):
            raise JobError(f"table is a name of 1 to {_LONGEST_NAME} bytes, or a schema and such a name.")
        self._dsn, self._parts, self._name = dsn, parts, ".".join(map(_quoted, parts))
        self._connection: Any = None
        self._checked: pa.Schema | None = None

    def __repr__(self) -> str:
        return f"Postgres(..., {'.'.join(self._parts)!r})"

    def close(self) -> None:
        connection, self._connection, self._checked = self._connection, None, None
        if connection is not None:
            connection.close()

    @contextmanager
    def _transaction(self, *, roll_back: bool = False) -> Iterator[Any]:
        """Yield a cursor in a transaction. Its placeholders are $1 and so on, so a % in a name stays text."""
        psycopg = library("psycopg", "postgres")
        try:
            settings = psycopg.conninfo.conninfo_to_dict(self._dsn)
        except psycopg.Error:  # The message may quote any part of a password.
            raise JobError(
                f"The dsn of {self!r} is not a connection string. In a URI, percent-encode the password; "
                "in key=value pairs, put it in single quotes."
            ) from None
        addresses = [self._dsn] if re.match(r"\s*postgres(ql)?://", self._dsn) else []
        secrets = [str(value) for name, value in settings.items() if re.search("password|secret|_key$", name)]

        def may_pass(error: BaseException) -> bool:
            self.close()
            if (state := getattr(error, "sqlstate", None)) is not None:
                return bool(state.startswith(_PASSING_STATES))
            return isinstance(error, psycopg.OperationalError) and not _REFUSED_LOGIN.search(str(error))

        with translating(self, may_pass, lambda text: without_secrets(text, addresses, secrets)):
            if self._connection is None:
                self._connection = _connect(psycopg, settings)
            with self._connection.transaction(force_rollback=roll_back), self._connection.cursor() as cursor:
                cursor.execute(_EACH_TRANSACTION)
                yield cursor

    def _describe(self, cursor: Any) -> _Table | None:
        query = """
            SELECT c.oid::bigint, c.relnamespace::regnamespace::text, a.attname, format_type(a.atttypid, a.atttypmod)
            FROM pg_class c LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
            WHERE c.oid = to_regclass($1) ORDER BY a.attnum
        """
        rows = cursor.execute(query, [self._name]).fetchall()
        return _Table(*rows[0][:2], {name: type for *_, name, type in rows if name}) if rows else None  # type: ignore[call-arg]

    def _wanted(self, schema: pa.Schema, table: _Table | None) -> pa.Schema:
        """Return the columns to write. A changelog's `_firing` and the like go only to a table that has them."""
        marks = EMIT_COLUMNS["changelog"] if self.layout.is_changelog else ()
        kept = [each for each in schema if each.name not in marks or (table is not None and each.name in table.columns)]
        if (name := next((each.name for each in kept if not _is_name(each.name)), None)) is not None:
            raise JobError(f"{self!r} cannot have the column {name!r}: a name has 1 to {_LONGEST_NAME} bytes.")
        return storable_schema(self, pa.schema(kept), postgres_type)

    def _stored(self, table: _Table, wanted: pa.Schema) -> pa.Schema:
        """Return the table's columns. An unlimited `numeric` counts as the decimal type that the rows need."""
        types, fields = dict(zip(wanted.names, wanted.types, strict=True)), []
        for name, spelled in table.columns.items():
            type, new = type_named(spelled), as_decimal(types.get(name, pa.null()))
            if type is None and name in types:
                raise JobError(
                    f"The table of {self!r} has other columns than these rows: its {name!r} is {spelled} and not "
                    f"{sql_name(types[name])}. Change the table, or name one that does not exist yet."
                )
            fields.append((name, new if type == ANY_NUMBER and pa.types.is_decimal(new) else type or pa.null()))
        return pa.schema(fields)

    def check(self, rows: pa.Table) -> None:
        if rows.schema != self._checked:
            with self._transaction(roll_back=True) as cursor:
                if (table := self._describe(cursor)) is not None:
                    self._check_logged(cursor, table)
                    self._alterations(cursor, table, self._wanted(rows.schema, table))
                self._create(cursor, rows.schema)  # This shows a name or a right that the server refuses.
            self._checked = rows.schema
        check_no_nul(self, rows)
        check_times(self, rows, _TIMES)

    def _check_logged(self, cursor: Any, table: _Table) -> None:
        """Refuse a table that a crash of the server would empty, while the table of commits kept its checkpoint."""
        if _ask(cursor, "SELECT relpersistence = 'u' FROM pg_class WHERE oid = $1::bigint::oid", table.oid):
            raise JobError(
                f"The table of {self!r} is UNLOGGED, so a crash of the server would lose rows that count as delivered. "
                f"Run: ALTER TABLE {self._name} SET LOGGED"
            )

    def _create(self, cursor: Any, schema: pa.Schema) -> None:
        """Make whichever is missing of the schema, the table and the table of commits."""
        _lock(cursor, COMMITS)
        if len(self._parts) > 1 and not _ask(cursor, "SELECT to_regnamespace($1)", _quoted(self._parts[0])):
            cursor.execute(f"CREATE SCHEMA {_quoted(self._parts[0])}")
        if (table := self._describe(cursor)) is None:
            wanted = self._wanted(schema, None)
            columns = ", ".join(f"{_quoted(field.name)} {sql_name(field.type)}" for field in wanted)
            cursor.execute(f"CREATE TABLE {self._name} ({columns})")
            table = self._describe(cursor)
            assert table is not None
            if self.layout.is_changelog:
                # A table that is replicated takes no DELETE unless it has a replica identity.
                cursor.execute(f"ALTER TABLE {self._name} REPLICA IDENTITY FULL")
                self._create_index(cursor, table)
        if not _has_commits(cursor, table):
            # A regclass follows its table through a rename or a dump, and does not pass to a new table of its name.
            cursor.execute(
                f"CREATE TABLE {table.schema}.{COMMITS} (target regclass, run text, checkpoint bigint NOT NULL, "
                "stamp bigint, committed_at timestamptz NOT NULL, PRIMARY KEY (target, run))"
            )

    def _create_index(self, cursor: Any, table: _Table) -> None:
        key = self.layout.key
        names = (*key[-2:], *key[:-2])[:_INDEXED_COLUMNS]  # With the bounds first, a checkpoint touches few pages.
        indexed = ", ".join(_indexed(_quoted(name), type_named(table.columns[name])) for name in names)
        # The name is random, because a table that was renamed keeps its index, and with it the index's name.
        cursor.execute(f"CREATE INDEX floodmark_{uuid.uuid4().hex} ON {self._name} ({indexed})")

    def _alterations(self, cursor: Any, table: _Table, wanted: pa.Schema) -> dict[str, str]:
        """Return, by column, the clauses of ALTER TABLE with which the table takes such rows and loses no value."""
        changes = changes_for(self, self._stored(table, wanted), wanted)
        return {change.name: self._alteration(cursor, change) for change in changes}

    def _alteration(self, cursor: Any, change: Change) -> str:
        def has_row(condition: str) -> bool:
            return bool(_ask(cursor, f"SELECT EXISTS (SELECT FROM {self._name} WHERE {condition})"))

        name = _quoted(change.name)
        if change.stored is None:
            return f"ADD COLUMN {name} {sql_name(change.wanted)}"
        if not has_row(f"{name} IS NOT NULL"):
            return f"ALTER COLUMN {name} TYPE {sql_name(change.wanted)} USING NULL"
        wider = None if JSONB in (change.stored, change.wanted) else change.widened
        if wider is None or sql_name(wider := postgres_type(wider)) == sql_name(change.stored):
            raise cannot_follow(self, change)
        if has_row(f"{name}::{sql_name(wider)}::{sql_name(change.stored)} <> {name}"):
            raise cannot_follow(self, change)
        return f"ALTER COLUMN {name} TYPE {sql_name(wider)} USING {name}::{sql_name(wider)}"

    def _follow(self, cursor: Any, schema: pa.Schema) -> _Table:
        """Lock the table against changes of its columns, and give it those that such rows need."""
        cursor.execute(f"LOCK TABLE {self._name} IN ROW EXCLUSIVE MODE")
        table = self._describe(cursor)
        assert table is not None
        if not (clauses := self._alterations(cursor, table, self._wanted(schema, table))):
            return table
        stale_index = _own_index(cursor, table) if clauses.keys() & set(self.layout.key) else None
        if stale_index is not None:
            cursor.execute(f"DROP INDEX {stale_index}")
        cursor.execute(f"ALTER TABLE {self._name} {', '.join(clauses.values())}")
        table = self._describe(cursor)
        assert table is not None
        if stale_index is not None:
            self._create_index(cursor, table)
        return table

    def committed(self, run: str) -> int | None:
        with self._transaction() as cursor:
            table = self._describe(cursor)
            return _held(cursor, table, run) if table and _has_commits(cursor, table) else None

    def publish(self, run: str, number: int, rows: pa.Table) -> None:
        number = CheckpointNumber.of(number)
        if not number.previous:
            with self._transaction() as cursor:
                self._create(cursor, rows.schema)
        with self._transaction() as cursor:
            table = self._follow(cursor, rows.schema)
            self.note_written()
            # The lock keeps out a second copy of the run, and for upserts any other run, until the transaction ends.
            _lock(cursor, str(table.oid) if self.layout.is_changelog else run)
            number.check_follows(_held(cursor, table, run))
            wanted = self._wanted(rows.schema, table)
            types = {each.name: each.type for each in self._stored(table, wanted)}
            if self.layout.is_changelog:
                for part in slices(rows, _UPSERT_BYTES, is_changelog=True):
                    batch = join_batches(part.to_batches())
                    batch = batch.filter(pa.array(is_last_of_its_key([batch[name] for name in self.layout.key])))
                    self._delete(cursor, {name: _column(batch, wanted, types, name) for name in self.layout.key})
                    self._copy(cursor, pa.table(batch.filter(pc.greater(batch[DIFF], pa.scalar(0)))), wanted, types)
            else:
                self._copy(cursor, rows, wanted, types)
            cursor.execute(
                f"INSERT INTO {table.schema}.{COMMITS} VALUES ($1::bigint::oid, $2, $3, $4, now()) "
                "ON CONFLICT (target, run) DO UPDATE SET checkpoint = $3, stamp = $4, committed_at = now()",
                [table.oid, run, int(number), number.stamp],
            )

    def _copy(self, cursor: Any, rows: pa.Table, wanted: pa.Schema, types: dict[str, pa.DataType]) -> None:
        names = ", ".join(map(_quoted, wanted.names))
        with cursor.copy(f"COPY {self._name} ({names}) FROM STDIN (FORMAT binary)") as copy:
            copy.write(COPY_HEADER)
            for part in slices(rows, _COPY_BYTES):
                batch = join_batches(part.to_batches())
                copy.write(memoryview(copy_rows([_column(batch, wanted, types, name) for name in wanted.names])))
            copy.write(COPY_TRAILER)

    def _delete(self, cursor: Any, keys: dict[str, Array]) -> None:
        """Delete the rows of these keys. No index serves IS NOT DISTINCT FROM, so each pattern of nulls goes alone."""
        is_set = np.stack([validity(column) for column in keys.values()], axis=1)
        patterns = is_set[:1] if is_set.all() else np.unique(is_set, axis=0)
        for pattern in patterns:
            chosen, conditions, arrays = pa.array((is_set == pattern).all(axis=1)), [], list[Array]()
            for (name, column), has_value in zip(keys.items(), pattern, strict=True):
                own, new = f"t.{_quoted(name)}", f"k.c{len(arrays)}"
                for spell in dict.fromkeys([_indexed("{}", column.type), "{}"]):
                    test = f"= {spell.format(new)}" if has_value else "IS NULL"
                    conditions.append(f"{spell.format(own)} {test}")
                if has_value:
                    arrays.append(column.filter(chosen))
            given = ", ".join(f"${at}::{sql_name(each.type)}[]" for at, each in enumerate(arrays, 1))
            names = ", ".join(f"c{at}" for at in range(len(arrays)))
            cursor.execute(
                f"DELETE FROM {self._name} t USING unnest({given}) k({names}) WHERE {' AND '.join(conditions)}",
                [_Binary(array_parameter(each)) for each in arrays],
            )


def _connect(psycopg: Any, settings: dict[str, Any]) -> Any:
    class BinaryDumper(psycopg.adapt.Dumper):  # type: ignore[misc]
        format = psycopg.pq.Format.BINARY

        def dump(self, value: _Binary) -> bytes:
            return value.data

    settings = _DEFAULTS | {"fallback_application_name": "floodmark"} | settings | {"client_encoding": "UTF8"}
    # Prepared statements would not survive a pooler that hands out a connection for each transaction.
    connection = psycopg.connect(**settings, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor)
    connection.adapters.register_dumper(_Binary, BinaryDumper)
    return connection


def _column(batch: pa.RecordBatch, wanted: pa.Schema, types: dict[str, pa.DataType], name: str) -> Array:
    if (own := wanted.field(name).type) == JSONB:
        return as_jsonb(batch[name])
    return stored_column(batch[name], own, types[name])


def _is_name(name: object) -> bool:
    """Whether PostgreSQL keeps this name as it is. It would cut a longer one short in silence."""
    return isinstance(name, str) and "\0" not in name and 0 < len(name.encode(errors="replace")) <= _LONGEST_NAME


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _indexed(column: str, type: pa.DataType | None) -> str:
    """Return the expression by which the index knows a column."""
    is_long = type is not None and (is_text(type) or is_bytes(type))
    return f"substr({column}, 1, {_INDEXED_PREFIX})" if is_long else column


def _ask(cursor: Any, query: str, *parameters: object) -> Any:
    return cursor.execute(query, parameters or None).fetchone()[0]


def _lock(cursor: Any, name: str) -> None:
    key = int.from_bytes(hashlib.sha256(f"floodmark {name}".encode()).digest()[:8], signed=True)
    cursor.execute("SELECT pg_advisory_xact_lock($1::bigint)", [key])


def _has_commits(cursor: Any, table: _Table) -> bool:
    return bool(_ask(cursor, "SELECT to_regclass($1)", f"{table.schema}.{COMMITS}"))


def _own_index(cursor: Any, table: _Table) -> str | None:
    """Return the quoted name of the index that the sink made for upserts, if the table has one."""
    query = """
        SELECT min(c.oid::regclass::text) FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
        WHERE i.indrelid = $1::bigint::oid AND c.relname ~ '^floodmark_[0-9a-f]{32}$'
    """
    return _ask(cursor, query, table.oid)  # type: ignore[no-any-return]


def _held(cursor: Any, table: _Table, run: str) -> CheckpointNumber | None:
    query = f"SELECT checkpoint, stamp FROM {table.schema}.{COMMITS} WHERE target = $1::bigint::oid AND run = $2"
    row = cursor.execute(query, [table.oid, run]).fetchone()
    return None if row is None else CheckpointNumber(*row)
