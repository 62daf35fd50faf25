"""The sink that writes Parquet files, and knows what it holds by their names."""

import re
from collections import defaultdict
from contextlib import AbstractContextManager
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from engine._arrow.types import mapped_types
from engine._errors import warn
from engine._sinks.columns import changes_for
from engine._sinks.failures import cannot_rewind, storage_may_recover, translating
from engine._sinks.places import open_storage, parse_place
from engine._sinks.slices import slices
from engine._sources.locations import FolderLike
from engine._sources.tables.members import Storage
from engine._spec.redaction import redacted, without_secrets
from engine._write.disk import make_folder, sync
from engine._write.places import check_not_a_table
from engine._write.sink import FILE_COMMIT_SECONDS, BuiltInSink, CheckpointNumber, Layout
from engine._write.tables import ParquetWriter, check_writable, stored_schema

FILE_BYTES = 1 << 30
"""A file holds about this much of rows in memory, which keeps it below the 5 GB that S3 copies in one request."""
_GROUP_BYTES = 32 << 20
_PREVIOUS = "floodmark.previous"
_OBJECT_STORES = ("s3", "gcs", "abfs")


class Parquet(BuiltInSink):
    """This sink appends rows to a folder of Parquet files, in any of pyarrow's file systems.

    As text it is `parquet:PATH`, or a URI such as `s3://BUCKET/PATH`. A checkpoint becomes the file
    `part-NUMBER-RUN.parquet`, or several files if its rows take over 1 GiB. Each appears whole and never changes. The
    run knows what it has delivered by these names, so keep its latest file in place; older ones may be removed. Local
    folders and S3 are tested, and the other file systems are not.

    Args:
        uri: A path, or a URI with pyarrow's options, such as `s3://bucket/results?region=eu-west-1`.
        filesystem: A pyarrow file system in which `uri` is a path. By default, `uri` names the file system.
    """

    commit_seconds = FILE_COMMIT_SECONDS

    def __init__(self, uri: FolderLike, *, filesystem: fs.FileSystem | None = None) -> None:
        self._uri, folder = parse_place(uri, "Parquet")
        self._given = filesystem
        self.folder = folder if filesystem is None or isinstance(filesystem, fs.LocalFileSystem) else None
        self.close()

    def __repr__(self) -> str:
        return f"Parquet({redacted(self._uri)!r})"

    def close(self) -> None:
        self._opened: tuple[fs.FileSystem, str] | None = None
        self._checked: pa.Schema | None = None
        # This spares a listing of the whole folder for each checkpoint.
        self._latest: dict[str, tuple[int, str]] = {}

    def _translating(self) -> AbstractContextManager[None]:
        return translating(self, storage_may_recover, lambda text: without_secrets(text, [self._uri]))

    def _place(self) -> tuple[fs.FileSystem, str]:
        if self._opened is None:
            if self.folder is not None:
                self._opened = fs.LocalFileSystem(), self.folder.as_posix()
            elif self._given is not None:
                self._opened = self._given, self._uri.rstrip("/")
            else:
                store, folder = open_storage(self._uri)
                self._opened = store.filesystem, folder
        return self._opened

    def _listing(self) -> list[fs.FileInfo]:
        filesystem, folder = self._place()
        return [each for each in Storage(filesystem).children(folder) if each.is_file]

    def _files_of(self, run: str) -> dict[int, list[tuple[str, int]]]:
        """Return the run's files by checkpoint, each with the number of files that its checkpoint has in all."""
        pattern = re.compile(rf"part-([0-9]+)-{re.escape(quote(run, safe=''))}(?:-[0-9]+-of-([0-9]+))?\.parquet")
        found = defaultdict(list)
        for each in self._listing():
            if match := pattern.fullmatch(each.base_name):
                found[int(match[1])].append((each.path, int(match[2] or 1)))
        return found

    def open(self, layout: Layout) -> None:
        super().open(layout)
        with self._translating():
            filesystem, folder = self._place()
            check_not_a_table(Storage(filesystem), folder, repr(self))

    def check(self, rows: pa.Table) -> None:
        if rows.schema == self._checked:
            return
        check_writable({"": rows})
        with self._translating():
            files = [each for each in self._listing() if re.fullmatch(r"[^._].*\.parquet", each.base_name)]
            if files:
                latest = max(files, key=lambda each: (each.mtime_ns or 0, each.path))
                stored = _comparable(self._footer(latest.path).schema.to_arrow_schema())
                if changes := changes_for(self, stored, _comparable(stored_schema(rows.schema))):
                    warn(
                        f"The column {changes[0].name!r} is new or has another type, so the files of {self!r} will "
                        "differ. Read them with their schemas merged, as DuckDB's union_by_name does."
                    )
        self._checked = rows.schema

    def _footer(self, path: str) -> pq.FileMetaData:
        with self._place()[0].open_input_file(path) as file:
            return pq.read_metadata(file)

    def committed(self, run: str) -> int | None:
        with self._translating():
            if run in self._latest and self._place()[0].get_file_info(self._latest[run][1]).is_file:
                return self._latest[run][0]
            whole = (number for number, files in self._files_of(run).items() if len(files) == files[0][1])
            return max(whole, default=None)

    def publish(self, run: str, number: int, rows: pa.Table) -> None:
        """Write the rows. A repeat makes the same files under the same names, so no reader sees a row twice."""
        if self.layout.is_new:
            self._checked = None  # Another table or run may have written to the folder since it was checked.
            self.check(rows)
        self._latest.pop(run, None)
        parts, previous = list(slices(rows, FILE_BYTES)) or [rows], CheckpointNumber.of(number).previous
        with self._translating():
            for at, part in enumerate(parts, 1):
                suffix = f"-{at:04}-of-{len(parts):04}" if len(parts) > 1 else ""
                path = self._write(f"part-{number:06}-{quote(run, safe='')}{suffix}", part, int(previous or 0))
        self._latest[run] = int(number), path
        self.note_written()

    def _write(self, stem: str, rows: pa.Table, previous: int) -> str:
        """Write a file under a hidden name first, because pyarrow completes an upload even when it is cut short."""
        filesystem, folder = self._place()
        draft, path = f"{folder}/.{stem}.tmp", f"{folder}/{stem}.parquet"
        is_object_store = filesystem.type_name in _OBJECT_STORES
        if self.folder is not None:
            make_folder(self.folder)
        elif not is_object_store:
            filesystem.create_dir(folder)
        with filesystem.open_output_stream(draft, compression=None) as file, ParquetWriter(file, rows.schema) as writer:
            for group in slices(rows, _GROUP_BYTES):
                writer.write_table(group)
            writer.add_key_value_metadata({_PREVIOUS: str(previous)})
        if is_object_store:
            filesystem.copy_file(draft, path)
            filesystem.delete_file(draft)
        elif self.folder is None:
            filesystem.move(draft, path)
        else:
            sync(Path(draft))
            filesystem.move(draft, path)
            sync(self.folder)
        return path

    def check_rewind(self, run: str, number: int) -> None:
        """Follow the files' links to their previous checkpoints, to see that no later file has been merged away."""
        with self._translating():
            at, found = self.committed(run) or 0, self._files_of(run)
            while at > number or (number and at not in found):
                if at not in found or len(found[at]) != found[at][0][1]:
                    raise cannot_rewind(self, f"a file of checkpoint {at or number} has been rewritten or removed")
                at = int((self._footer(found[at][0][0]).metadata or {}).get(_PREVIOUS.encode(), 0))

    def rewind(self, run: str, number: int) -> None:
        self._latest.pop(run, None)
        with self._translating():
            later = [files for at, files in sorted(self._files_of(run).items(), reverse=True) if at > number]
            for path, _ in (each for files in later for each in files):
                self._place()[0].delete_file(path)
            if later and self.folder is not None:
                sync(self.folder)


def _comparable(schema: pa.Schema) -> pa.Schema:
    """Ignore the width of offsets, which Parquet does not store."""
    same: dict[pa.DataType, pa.DataType] = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}

    def change(type: pa.DataType) -> pa.DataType:
        return pa.list_(type.field(0)) if pa.types.is_large_list(type) else same.get(type, type)

    return pa.schema([(field.name, mapped_types(field.type, change)) for field in schema])
