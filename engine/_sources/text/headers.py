"""Finds a CSV file's delimiter and the names of its fields, from its first lines."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from engine._arrow.arrays import text_array
from engine._kernels.text.times import DAY_FIRST_ANY_YEAR, MONTH_FIRST
from engine._sources.contract import Needs
from engine._sources.description import Files
from engine._sources.text.layouts import folded
from engine._times import Spelling
from engine._times.values import count_times

DELIMITERS = ",;\t|"
SEARCH_ROWS = 50
FIELDS_LINE = re.compile(rb"^#fields[:\s][^\r\n]*", re.IGNORECASE | re.MULTILINE)
"""Zeek and the W3C's extended log format name their fields in such a line."""


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: list[str]
    """There is one name for each field of a row, and some may be blank."""
    lines: int
    """The number of lines before the first row."""
    comment: bytes | None = None
    """The header's line, if it is a comment. Every line that begins with # is then a comment."""
    spare_field: bool = False
    """Whether rows end with a delimiter."""


def find_header(lines: Sequence[bytes], files: Files, needs: Needs) -> Header:
    first_lines = _FirstLines(lines, files)
    if files.column_names is not None:
        header = first_lines.with_given_names(list(files.column_names))
    else:
        wanted = set(map(folded, needs.columns))
        header = first_lines.in_fields_line() or first_lines.in_row(wanted)
        if not wanted <= set(map(folded, header.names)):
            others = (first_lines.in_row(wanted), first_lines.in_comment(wanted))
            header = next((each for each in others if each and wanted <= set(map(folded, each.names))), header)
    return first_lines.fitted_to_rows(header, needs)


class _FirstLines:
    def __init__(self, lines: Sequence[bytes], files: Files) -> None:
        self._lines, self._files, self._delimiters = lines, files, files.delimiter or DELIMITERS

    def _split(self, lines: Sequence[bytes], delimiter: str) -> Iterator[tuple[list[str], int]]:
        """Yield the fields of each of the first rows, with the number of lines up to its end."""
        quote, escape = self._files.quote, self._files.escape
        reader = csv.reader(
            (line.decode(errors="replace") for line in lines),
            delimiter=delimiter,
            skipinitialspace=delimiter != " ",
            quotechar=quote or '"',
            quoting=csv.QUOTE_NONE if quote in ("", delimiter) else csv.QUOTE_MINIMAL,
            escapechar=None if escape == delimiter else escape,
        )
        try:
            rows = ((row, reader.line_num) for row in reader if "".join(row).strip())
            yield from itertools.islice(rows, SEARCH_ROWS)
        except csv.Error:
            return

    def _comments(self) -> list[bytes]:
        return list(itertools.takewhile(lambda line: line.startswith(b"#") or not line.strip(), self._lines))

    def _with_delimiter_of_rows(self, names: list[str], start: int, delimiters: str) -> Header:
        def fitting(delimiter: str) -> int:
            quoted = sum(len(row) - len(names) in (0, not row[-1]) for row, _ in self._split(rows, delimiter))
            return max(quoted, sum(row.count(delimiter.encode()) + 1 == len(names) for row in rows[:SEARCH_ROWS]))

        rows = self._lines[start:]
        return Header(max(delimiters, key=fitting), names, start)

    def with_given_names(self, names: list[str]) -> Header:
        header = self._with_delimiter_of_rows(names, 0, self._delimiters)
        first, end = next(self._split(self._lines, header.delimiter), ([], 0))
        return replace(header, lines=end) if list(map(folded, first)) == list(map(folded, names)) else header

    def in_fields_line(self) -> Header | None:
        comments = self._comments()
        if not (found := FIELDS_LINE.search(b"".join(comments))):
            return None
        listed = found[0][len("#fields:") :].decode(errors="replace").strip()
        names = next((listed.split(each) for each in self._delimiters if each in listed), listed.split())
        header = self._with_delimiter_of_rows(names, len(comments), self._files.delimiter or f"{DELIMITERS} ")
        return replace(header, comment=found[0])

    def in_row(self, wanted: set[str]) -> Header:
        """Choose the delimiter and row with the most wanted names. At a tie, take the first row of a usual width."""
        for delimiter in self._delimiters:  # Most files leave no ambiguous, and a folder may hold thousands.
            match list(itertools.islice(self._split(self._lines, delimiter), 2)):
                case [(first, end), (second, _)] if len(first) == len(second) > 1 and all(first):
                    if wanted and wanted <= set(map(folded, first)):
                        return Header(delimiter, first, end)
        best: tuple[tuple[int, ...], Header] = ((), Header(self._delimiters[0], [], len(self._lines)))
        for delimiter in self._delimiters:
            rows = list(self._split(self._lines, delimiter))
            widths = Counter(len(row) for row, _ in rows)
            for row, end in rows:
                filled = sum(bool(field.strip()) for field in row)
                score = (len(wanted & set(map(folded, row))), filled > 1, widths[len(row)], -end, len(row))
                if score > best[0]:
                    best = (score, Header(delimiter, row, end))
        return best[1]

    def in_comment(self, wanted: set[str]) -> Header | None:
        comments = self._comments()
        for line, delimiter in itertools.product(reversed(comments), self._files.delimiter or f"{DELIMITERS} "):
            for names, _ in self._split([line.lstrip(b"#").strip()], delimiter):
                if wanted <= set(map(folded, names)):
                    if line[1:2].isalnum():  # Under #id, a row may well begin with #1.
                        return Header(delimiter, names, comments.index(line) + 1)
                    header = self._with_delimiter_of_rows(names, len(comments), delimiter + self._delimiters)
                    return replace(header, comment=line.rstrip(b"\r\n"))
        return None

    def fitted_to_rows(self, header: Header, needs: Needs) -> Header:
        """Adjust the header if most rows have one more field, which is a row name or an empty last field."""
        rows, width = self._split(self._lines[header.lines :], header.delimiter), len(header.names)
        first = list(itertools.islice(rows, 2))
        if all(len(row) != width + 1 for row, _ in first):
            return header
        listed = [row for row, _ in (*first, *rows) if not (header.comment and row[0].startswith("#"))]
        longer = [row for row in listed if len(row) == width + 1]
        if 2 * len(longer) <= len(listed):
            return header
        if self._begin_with_row_names(longer, header, needs):
            return replace(header, names=["", *header.names])
        return replace(header, spare_field=2 * sum(not row[-1] for row in longer) > len(listed))

    def _begin_with_row_names(self, rows: list[list[str]], header: Header, needs: Needs) -> bool:
        """Detect R's row names, which have no header, by times that stand one field late or by a quoted number."""

        def count(position: int) -> int:
            texts = text_array(*(row[position] for row in rows))
            return max(count_times(texts, Spelling(order=order)) for order in (DAY_FIRST_ANY_YEAR, MONTH_FIRST))

        times = set(map(folded, needs.times))
        for position in (at for at, name in enumerate(header.names) if folded(name) in times):
            if count(position) or count(position + 1):
                return not count(position)
        quoted_and_bare = rb'"[0-9]+".*' + re.escape(header.delimiter.encode()) + rb"[0-9]"
        return all(row[0].isdigit() for row in rows) and bool(re.match(quoted_and_bare, self._lines[header.lines]))
