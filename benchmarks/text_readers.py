"""Compares our CSV scanner and JSON re-layout with libraries: `python -m benchmarks.text_readers`.

Each contender gets its best CPU time of several runs on one thread. Each then reads 1,000 rows of which one is damaged,
and should give the 999 others. ijson and msgspec are in the dependency group `bench`.
"""

import io
import json
import time
from functools import partial

import ijson
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.csv

from engine._kernels.text import csv
from engine._kernels.text.documents import RowSplitter
from engine._sources.text.blocks import BLOCK_BYTES

ROWS, ROUNDS = 200_000, 5


def csv_lines(rows, width, quote=""):
    rest = "".join(f",{quote}field {number}{quote}" for number in range(width - 3))
    return [f"2025-06-01T00:00:{row % 60:02},{quote}key-{row % 999}{quote},{row}.25{rest}\n" for row in range(rows)]


def our_csv(text, width):
    """Return the number of good rows, after gathering their first three fields as text."""
    dialect = {"delimiter": ord(","), "quote": ord('"'), "escape": csv.NONE, "comment": csv.NONE}
    dialect |= {"fewest": width, "width": width, "most": width, "loose_quotes": False, "time_field": 0}
    slots, start, good = np.array([0, 1, 2] + [-1] * (width - 3), np.int32), 0, 0
    while start < len(text):
        block = text[start : start + BLOCK_BYTES]
        end, _ = csv.whole_rows(block, 0, dialect)
        if end:
            data = np.frombuffer(block, np.uint8, end)
            spans, bad_rows = csv.find_fields(data, dialect, slots)
            for column in spans:
                csv.gather_fields(data, dialect, column)
            good += spans.shape[1] - len(bad_rows)
        start += end or block.index(b"\n") + 1  # A line whose quote is never closed is one bad row.
    return good


def arrow_csv(text, width):
    names = [f"c{number}" for number in range(width)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=names),
        pyarrow.csv.ParseOptions(newlines_in_values=True, invalid_row_handler=lambda row: "skip"),
        pyarrow.csv.ConvertOptions(include_columns=names[:3], column_types=dict.fromkeys(names, pa.string())),
    ).num_rows


def json_rows(rows, indent=None):
    objects = ({"ts": row, "key": f"key-{row % 999}", "v": row + 0.25, "at": {"x": [1, 2]}} for row in range(rows))
    return [json.dumps(each, indent=indent) for each in objects]


def as_document(rows):
    return ('{"Records": [\n' + ",\n".join(rows) + "\n]}").encode()


def our_json(text):
    splitter = RowSplitter([b"Records"])
    return b"".join(splitter.feed(text[at : at + BLOCK_BYTES]) for at in range(0, len(text), BLOCK_BYTES))


def with_ijson(text):
    """ijson streams, and gives Python objects that must be written out again."""
    rows = ijson.items(io.BytesIO(text), "Records.item", use_float=True)
    return msgspec.json.Encoder().encode_lines(rows)


def with_msgspec(text):
    """msgspec gives each row's own text, but needs the whole document in memory."""
    rows = msgspec.json.decode(text, type=dict[str, list[msgspec.Raw]])["Records"]
    return b"\0".join(rows).translate(bytes.maketrans(b"\n\0", b" \n"))


def good_lines(contender, text):
    def is_good(line):
        try:
            return isinstance(json.loads(line), dict)
        except ValueError:
            return False

    return sum(map(is_good, contender(text).splitlines()))


def nanos_per_row(call):
    times = []
    for _ in range(ROUNDS):
        began = time.process_time()
        call()
        times.append(time.process_time() - began)
    return f"{min(times) / ROWS * 1e9:.0f}"


def outcome(call):
    try:
        return call()
    except (ValueError, ijson.JSONError, msgspec.DecodeError):
        return "fails"


def show(title, *cells):
    print(f"{title:<44}", *(f"{cell:>9}" for cell in cells))


def compare_csv():
    contenders, some_short = (our_csv, arrow_csv), csv_lines(ROWS, 5)
    some_short[::10] = ["short\n"] * (ROWS // 10)
    show("CSV, ns for each row", "ours", "pyarrow")
    for title, width, lines in [
        ("3 of 3 columns", 3, csv_lines(ROWS, 3)),
        ("3 of 5 columns", 5, csv_lines(ROWS, 5)),
        ("3 of 20 columns", 20, csv_lines(ROWS, 20)),
        ("3 of 5 columns, quoted", 5, csv_lines(ROWS, 5, '"')),
        ("3 of 5 columns, a tenth of the rows bad", 5, some_short),
    ]:
        text = "".join(lines).encode()
        assert our_csv(text, width) == arrow_csv(text, width)
        show(title, *(nanos_per_row(partial(each, text, width)) for each in contenders))
    show("\nCSV, good rows of 999 ", "ours", "pyarrow")
    for title, quote, damaged in [
        ("a short row", "", b"1,2\n"),
        ("a quote that is never closed", "", b'1,"2,3,4,5\n'),
        ("the same among quoted rows", '"', b'1,"2,3,4,5\n'),
        ("a backslash before a quote", "", b'1,"2\\"",3,4\n'),
    ]:
        lines = [line.encode() for line in csv_lines(999, 5, quote)]
        text = b"".join([*lines[:500], damaged, *lines[500:]])
        show(title, *(outcome(partial(each, text, 5)) for each in contenders))


def compare_json():
    contenders = our_json, with_ijson, with_msgspec
    show("\nJSON document to lines, ns for each row ", "ours", "ijson", "msgspec")
    for title, indent in [("compact", None), ("indented", 2)]:
        text = as_document(json_rows(ROWS // 10, indent) * 10)
        show(title, *(nanos_per_row(partial(each, text)) for each in contenders))
    show("\nJSON, good rows of 999 ", "ours", "ijson", "msgspec")
    for title, damaged in [
        ("no damage but a row that is no object", "7"),
        ("a misspelled value", '{"ts": 1, "v": tru}'),
        ("a missing brace", '{"ts": 1'),
        ("a string that is never closed", '{"ts": 1, "key": "a}'),
    ]:
        text = as_document([*json_rows(500), damaged, *json_rows(499)])
        show(title, *(outcome(partial(good_lines, each, text)) for each in contenders))


if __name__ == "__main__":
    print(f"pyarrow {pa.__version__}, ijson {ijson.__version__} ({ijson.backend}), msgspec {msgspec.__version__}\n")
    compare_csv()
    compare_json()
