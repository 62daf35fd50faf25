"""Finds how much of a file is complete while its writer may still be appending to it."""

import codecs
import json
import re
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from engine._errors import InputError
from engine._sources.contract import Needs
from engine._sources.description import Files
from engine._sources.file_parts import FilePart, checksum_of_ends
from engine._sources.locations import Location
from engine._sources.text.blocks import BLOCK_BYTES, HEAD_BYTES, MAX_ROW_BYTES, compression_of
from engine._sources.text.documents import is_document
from engine._sources.text.file import TextFile
from engine._sources.text.json_lines import JsonLines
from engine._sources.text.layouts import TextLayout

_LINE_END = re.compile(rb"\r\n|\r|\n")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Extent(NamedTuple):
    header: int
    """The number of bytes before the first row, which every later part needs too."""
    end: int
    """The offset after the last complete row or the header, or the given `start` if nothing more is complete."""


class GrowingFile:
    """Inspects a file up to the size that it had when it was listed."""

    def __init__(self, location: Location, file: pa.NativeFile, files: Files, needs: Needs) -> None:
        self._location, self._file, self._files, self._needs = location, file, files, needs
        self._head = head = self._bytes(0, HEAD_BYTES)
        is_wide = b"\0" in "\n".encode(files.encoding or "utf-8")
        is_binary = head.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff"))
        is_packed = compression_of(head) is not None or files.records is not None
        may_be_json = files.format != "csv"
        is_whole_text = is_packed or (may_be_json and is_document(head.removeprefix(codecs.BOM_UTF8)))
        self.has_lines = not (is_binary or is_whole_text or is_wide)
        """Whether the file is plain lines of text, and so can be read a part at a time."""

    def _bytes(self, start: int, most: int) -> bytes:
        return self._file.read_at(max(min(most, self._location.size - start), 0), start)  # type: ignore[call-arg]

    def is_line_boundary(self, at: int) -> bool:
        return bool(_LINE_END.search(self._bytes(at - 1, 2)))

    def extent(self, start: int, *, is_finished: bool) -> Extent:
        """Return the complete range from `start`, which is 0 or the end of an earlier extent."""
        size = self._location.size
        if not self.has_lines or (is_finished and not start):
            return Extent(0, size if is_finished or self._is_whole() else 0)
        try:
            text = self._as_text()
        except InputError:
            if start or _LINE_END.search(self._head):
                raise
            return Extent(0, 0)  # The first line is incomplete.
        header = self._header_bytes(text)
        first = max(start, header)
        end = size if is_finished else self._end_of_rows(text.layout, first)
        # Lines that only look like a header may be a preamble, which the real header has yet to follow.
        has_header = bool(text.layout.found) and end > start and self.is_line_boundary(end)
        return Extent(header, end if end > first or has_header else start)

    def _as_text(self) -> TextFile:
        size = self._location.size
        part = FilePart(0, 0, size, checksum_of_ends(self._file, size))
        return TextFile(replace(self._location, part=part), self._files, self._needs)

    def _header_bytes(self, text: TextFile) -> int:
        """Return the header's size on disk. The layout's offset is in decoded bytes, so this counts lines."""
        if not text.layout.start:
            return 0
        head = self._bytes(0, 2 * text.layout.start + HEAD_BYTES)
        encoding = self._files.encoding or "utf-8"
        decoded = head if encoding == "utf-8" else head.decode(encoding, "replace").encode()
        lines = len(decoded.removeprefix(codecs.BOM_UTF8)[: text.layout.start].splitlines())
        ends = list(islice(_LINE_END.finditer(head), lines))
        return ends[-1].end() if len(ends) == lines else self._location.size

    def _end_of_rows(self, layout: TextLayout, end: int) -> int:
        """Return the end of the last complete row. The scan starts at the row boundary `end`, to track quotes."""
        rest = b""
        while more := self._bytes(end + len(rest), BLOCK_BYTES):
            text, at = rest + more, 0
            while True:
                at, is_damaged = layout.cut(text, at)
                line_end = _LINE_END.search(text, at) if is_damaged or len(text) - at > MAX_ROW_BYTES else None
                if line_end is None:
                    break
                at = line_end.end()
            end, rest = end + at, text[at:]
        # The closing brace shows that an object is whole. Nothing but a line end shows that of a CSV row.
        return end + len(rest) if not rest.strip() or (isinstance(layout, JsonLines) and _is_object(rest)) else end

    def _is_whole(self) -> bool:
        """Whether a file that cannot be read in parts has its footer, trailer or last line."""
        size = self._location.size
        tail = self._bytes(max(size - 8, 0), 8)
        if self._head.startswith(b"PAR1"):
            return tail.endswith(b"PAR1") and 0 < int.from_bytes(tail[:4], "little") <= size - 12
        if self._head.startswith(b"ARROW1"):
            return size > 16 and tail.endswith(b"ARROW1")
        if self._head.startswith(b"\xff\xff\xff\xff"):
            return tail == _END_OF_STREAM
        try:
            text = self._as_text()
            last_block = deque(text.preview(), maxlen=1)
        except InputError:
            return False
        if compression_of(self._head) is not None:  # The decoder has checked the stream's trailer.
            return True
        if not isinstance(text.layout, JsonLines):
            return self._ends_with_line()
        lines = last_block[0].data.to_pybytes().strip().splitlines() if last_block else []
        return _is_object(lines[-1]) if lines else self._bytes(max(size - 64, 0), 64).rstrip().endswith((b"]", b"}"))

    def _ends_with_line(self) -> bool:
        """Whether UTF-16 or UTF-32 text, in either byte order, ends with a newline."""
        width = 4 if "32" in str(self._files.encoding) else 2
        last = self._bytes(max(self._location.size - width, 0), width)
        return self._location.size % width == 0 and last.strip(b"\0") == b"\n"


def _is_object(line: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line.decode("utf-8-sig", "replace")), dict)
    return False
