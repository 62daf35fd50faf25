"""Turns a text file, compressed or piped, into blocks of whole rows in UTF-8."""

import codecs
import re
import select
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from engine._arrow.arrays import buffer_of
from engine._errors import InputError
from engine._sources.contract import BATCH_ROWS
from engine._sources.locations import STANDARD_INPUT, Location, reading

BLOCK_BYTES = 2 << 20
HEAD_BYTES = 64 << 10
MAX_ROW_BYTES = 16 << 20
PIPE_PATIENCE = 1.0
"""The reader waits this many seconds for a pipe to fill a block, and then takes the rows that have come."""
ENCODING_CURE = "If the file is not UTF-8, set encoding (--encoding), for example to 'cp1252' or 'utf-16'."
RECORDS_CURE = "If the rows are a list within the JSON document, give its path as records (--records)."

_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
_SIGNATURE_BYTES, _LONGEST_WAIT = 10, 0.2
_LINE_END = re.compile(rb"[\r\n]")

Rewriter = Callable[[bytes, bool], bytes]
"""A rewriter takes the next bytes and whether they are the last, and returns the text to parse instead."""
RowFinder = Callable[[bytes, int], tuple[int, bool]]
"""A row finder takes text and a start. It returns where whole rows end, and whether the next row is damaged."""


def compression_of(start: bytes) -> str | None:
    return next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, start)), None)


@dataclass(frozen=True)
class Block:
    data: pa.Buffer
    size: int = 0
    """The number of bytes that were read from the file for this block, before decompression."""
    damaged: bool = False
    """Whether the block is one line whose quote is never closed."""
    too_long: bool = False
    """Whether the block is the start of a line that is longer than MAX_ROW_BYTES."""
    waited: bool = False
    """Whether the block is short because a pipe had no more bytes ready."""


class _Pipe:
    """Wraps a pipe, so that `read` returns what it has after PIPE_PATIENCE seconds."""

    closed = False

    def __init__(self, file: Any) -> None:
        # `read1` leaves nothing in the file's own buffer, where `select` would not see it.
        self._file, self._unread = file, b""
        while len(self._unread) < _SIGNATURE_BYTES and (more := file.read1(BLOCK_BYTES)):
            self._unread += more
        self.start = self._unread[:_SIGNATURE_BYTES]
        self.waited = False

    def read(self, size: int) -> bytes:
        parts, self._unread = [self._unread[:size]], self._unread[size:]
        size -= len(parts[0])
        deadline = time.monotonic() + PIPE_PATIENCE
        self.waited = False
        while size > 0:
            if any(parts) and not self._is_ready(deadline):
                self.waited = True
                break
            # A Ctrl-C that comes just before a wait is not noticed until that wait ends.
            while not self._is_ready(time.monotonic() + _LONGEST_WAIT):
                pass
            parts.append(self._file.read1(size))
            if not parts[-1]:
                break
            size -= len(parts[-1])
        return b"".join(parts)

    def _is_ready(self, deadline: float) -> bool:
        try:
            return bool(select.select([self._file], [], [], max(0.0, deadline - time.monotonic()))[0])
        except (OSError, ValueError):
            return True  # Some streams and systems do not support `select`, so the read must block.

    def close(self) -> None:
        self.closed = True


class TextStream:
    """Reads a file once, decompressing and decoding it."""

    def __init__(self, location: Location, encoding: str | None, batch_rows: int, ends: int | None = None) -> None:
        """`ends` is the checksum from an earlier pass, which tells a file that grew from one that was rewritten."""
        self.name, self._location, self.ends = location.name, location, ends
        self._rewrite: Rewriter | None = None
        self._block_bytes = BLOCK_BYTES * min(batch_rows, BATCH_ROWS) // BATCH_ROWS
        self._stack = ExitStack()
        self._decoder = None if encoding in (None, "utf-8") else codecs.getincrementaldecoder(encoding)()
        self._text = b""
        self._ended = False
        try:
            with self._reading():
                self._stream = self._open(location)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._stack.close()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with reading(self.name):
            try:
                yield
            except UnicodeError as error:
                raise InputError(f"{self.name} is not in the encoding given: {error}. {ENCODING_CURE}") from None
            except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
                raise OSError(error) from error

    def _open(self, location: Location) -> Any:
        if location.filesystem is None:
            is_input = location.path == STANDARD_INPUT
            if is_input and sys.stdin is None:
                raise InputError("Standard input is closed. Give the log's path, or pipe it in.")
            pipe = sys.stdin.buffer if is_input else self._stack.enter_context(open(location.path, "rb"))  # noqa: SIM115
            self._file: Any = _Pipe(pipe)
            start = self._file.start
        else:
            self._file = self._stack.enter_context(location.open())
            if location.is_local:
                location.check_unchanged(self._file, self.ends)
                self.ends = location.checksum_of_ends(self._file) if self.ends is None else self.ends
            start = self._file.read(10)
            self._file.seek(0)
        if start.startswith((b"PAR1\x15", b"ARROW1\0")):
            raise InputError(f"{self.name} holds Parquet or Arrow, not text. Give its path, with no input format.")
        compression = compression_of(start)
        if compression is None:
            return self._file
        if compression != "zip":
            return self._stack.enter_context(pa.CompressedInputStream(self._file, compression))  # type: ignore[arg-type]
        if isinstance(self._file, _Pipe):
            raise InputError(f"A zip archive cannot be read from {self.name}. Give its path instead.")
        archive = self._stack.enter_context(zipfile.ZipFile(self._file))
        members = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|(^|/)\.[^/]*$", name)]
        if len(members) != 1:
            raise InputError(f"{self.name} holds {len(members)} files, not one. Unpack it, and give the folder.")
        return self._stack.enter_context(archive.open(members[0]))

    def _read_more(self, size: int) -> None:
        with self._reading():
            data = self._stream.read(size)
            self._ended = not data
            if self._ended and not isinstance(self._file, _Pipe):
                self._location.check_unchanged(self._file, self.ends)
            if self._decoder is not None:
                data = self._decoder.decode(data, self._ended).encode()
            self._text += data if self._rewrite is None else self._rewrite(data, self._ended)

    def first_bytes(self) -> bytes:
        """Return the first bytes without consuming them. Call this method first, and only once."""
        self._read_more(HEAD_BYTES)
        self._text = self._text.removeprefix(codecs.BOM_UTF8)
        while not self._ended and not self._text.strip() and len(self._text) <= MAX_ROW_BYTES:
            self._read_more(self._block_bytes)
        if b"\0" in self._text[:4] or self._text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(f"{self.name} is not Parquet, Arrow IPC or UTF-8 text. {ENCODING_CURE}")
        return self._text

    def head(self, rewrite: Rewriter | None = None) -> bytes:
        """Return the first whole lines without consuming them. Call this once, between `first_bytes` and `blocks`."""
        if rewrite is not None:
            self._rewrite, self._text = rewrite, rewrite(self._text, self._ended)
        while not self._ended and not _LINE_END.search(self._text.lstrip()):
            if len(self._text) > MAX_ROW_BYTES:
                cure = "Check that it is CSV or JSON." if rewrite is None else RECORDS_CURE
                raise InputError(f"{self.name} begins with a line of more than {MAX_ROW_BYTES >> 20} MiB. {cure}")
            self._read_more(self._block_bytes)
        if not self._ended and len(self._text) < HEAD_BYTES and not self._waited():
            self._read_more(HEAD_BYTES)
        return self._text if self._ended else self._text[: max(map(self._text.rfind, b"\r\n")) + 1]

    def _terminated_text(self) -> bytes:
        if self._ended and not self._text.endswith(b"\n"):
            self._text += b"\n"
        return self._text

    def _after_line(self, text: bytes) -> bytes:
        """Discard the rest of the current line, and return the text that follows it."""
        self._text = text
        while not (end := _LINE_END.search(self._terminated_text())):
            self._text = b""
            self._read_more(self._block_bytes)
        return self._text[end.end() :]

    def _waited(self) -> bool:
        return isinstance(self._file, _Pipe) and self._file.waited

    def blocks(self, start: int, cut: RowFinder) -> Iterator[Block]:
        """Yield the rows from `start` on. Every pass over a file cuts it in the same places."""
        counted = 0
        while True:
            if not self._ended and not self._waited():
                self._read_more(self._block_bytes)
            text = self._terminated_text()
            while start < len(text):
                end, damaged = cut(text, start)
                if end > start:
                    position = 0 if isinstance(self._file, _Pipe) else max(counted, self._file.tell())
                    yield Block(buffer_of(text)[start:end], position - counted, waited=self._waited())
                    start, counted = end, position
                if not damaged and len(text) - start <= (0 if self._ended else MAX_ROW_BYTES):
                    break
                line_end = _LINE_END.search(text, start, start + MAX_ROW_BYTES)
                if line_end is None:
                    yield Block(buffer_of(text[start : start + 80]), too_long=True)
                    text, start = self._after_line(text[start:]), 0
                    continue
                yield Block(buffer_of(text)[start : line_end.start()], damaged=True)
                start = line_end.end()
            if self._ended:
                return
            self._text, start = text[start:], 0
            if self._waited():
                self._read_more(self._block_bytes)
