"""JSON that is not one object to a line: an array, objects over several lines, or a list within a document."""

import json
import re
from contextlib import suppress

from engine._errors import InputError
from engine._kernels.text.documents import Reliner

_SAMPLE_LINES = 16


def is_document(opening: bytes) -> bool:
    """JSON Lines whose first lines are damaged, or are a program's chatter, is still JSON Lines."""
    if not re.match(rb"[\s\x1e]*(\{|\[\s*([{\]]|$))", opening):
        return False
    lines = [
        line for line in re.split(rb"[\r\n]+", opening.lstrip(), maxsplit=_SAMPLE_LINES)[:_SAMPLE_LINES] if line.strip()
    ]
    if _is_object(lines[0].lstrip()):
        return False
    return lines[0].lstrip().startswith(b"[") or 2 * sum(map(_is_object, lines)) < len(lines)


def _is_object(line: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return line.startswith(b"{") and isinstance(json.loads(line), dict)
    return False


class AsLines:
    """A `Rewriter` for one pass over a file."""

    def __init__(self, name: str, records: str | None) -> None:
        self._name, self._records = name, records
        spellings = [json.dumps(records, ensure_ascii=escaped)[1:-1] for escaped in (True, False)] if records else []
        self._reliner = Reliner([each.encode(errors="replace") for each in spellings])
        self._has_ended = False

    def __call__(self, text: bytes, is_last: bool) -> bytes:
        if self._has_ended:
            return b""
        lines, self._has_ended = self._reliner.feed(text), is_last
        if is_last and self._reliner.open_brackets:
            raise InputError(f"{self._name} is cut short: its JSON ends before a bracket is closed. Write it again.")
        if is_last and self._records and not self._reliner.found:
            raise InputError(f"{self._name} has no list at {self._records!r}. Check records; letter case counts.")
        return lines
