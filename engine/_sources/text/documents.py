"""Reads JSON that is not one object to a line: an array, indented objects, or a list within a document."""

import json
import re
from contextlib import suppress

from engine._errors import InputError
from engine._kernels.text.documents import RowSplitter

_SAMPLE_LINES = 16


def is_document(first_bytes: bytes) -> bool:
    """Return whether the text is not JSON Lines. A few damaged or foreign first lines do not make it a document."""
    if not re.match(rb"[\s\x1e]*(\{|\[\s*([{\]]|$))", first_bytes):
        return False
    lines = [
        line
        for line in re.split(rb"[\r\n]+", first_bytes.lstrip(), maxsplit=_SAMPLE_LINES)[:_SAMPLE_LINES]
        if line.strip()
    ]
    if _is_object(lines[0].lstrip()):
        return False
    return lines[0].lstrip().startswith(b"[") or 2 * sum(map(_is_object, lines)) < len(lines)


def _is_object(line: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return line.startswith(b"{") and isinstance(json.loads(line), dict)
    return False


class AsLines:
    """A `Rewriter` that puts each row of a JSON document on its own line. Each pass over a file needs a new one."""

    def __init__(self, name: str, records: str | None) -> None:
        self._name, self._records = name, records
        spellings = [json.dumps(records, ensure_ascii=escaped)[1:-1] for escaped in (True, False)] if records else []
        self._splitter = RowSplitter([each.encode(errors="replace") for each in spellings])
        self._has_ended = False

    def __call__(self, text: bytes, is_last: bool) -> bytes:
        if self._has_ended:
            return b""
        lines, self._has_ended = self._splitter.feed(text), is_last
        if is_last and self._splitter.open_brackets:
            raise InputError(f"{self._name} is cut short: its JSON ends before a bracket is closed. Write it again.")
        if is_last and self._records and not self._splitter.found:
            raise InputError(f"{self._name} has no list at {self._records!r}. Check records; letter case counts.")
        return lines
