"""The fuzz target of the Parquet kernels, and its seeds. `make fuzz` runs it under libFuzzer and the sanitizers.

An input is a footer, or the pages of one column chunk after five bytes that say how to read them. Whatever it holds,
the kernels must raise OSError or give valid arrays, and they must give the same values however the rows are cut.
"""

import io
import itertools
import random
import struct
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from engine._kernels.keys.interning import Interner
from engine._kernels.parquet.footer import Codec, Footer, PhysicalType
from engine._kernels.parquet.reader import ColumnReader
from engine._sources.files.codecs import decompressor
from tests.footers import varint

SETTINGS = struct.Struct("<BBBH")
"""The index of a kind, the flags, the index of a codec, and the number of rows."""
IS_FOOTER, NULLABLE, INTERNED, READS_AHEAD, COMPARED = 1, 2, 4, 8, 16
MOST_ROWS = 1 << 12
KINDS = [
    (PhysicalType.BOOLEAN, pa.int32()),
    (PhysicalType.INT32, pa.int32()),
    (PhysicalType.INT64, pa.int64()),
    (PhysicalType.FLOAT, pa.int32()),
    (PhysicalType.DOUBLE, pa.int64()),
    (PhysicalType.BYTE_ARRAY, pa.binary()),
    (PhysicalType.BYTE_ARRAY, pa.large_binary()),
]


def exact_copy(data, size=None):
    """Stands in for a codec. Its block has no spare byte, so AddressSanitizer sees any read past a page."""
    return np.frombuffer(data, np.uint8).copy()


CODECS = [(Codec.UNCOMPRESSED, None), (Codec.ZSTD, exact_copy), (Codec.SNAPPY, decompressor(Codec.SNAPPY))]


class Pages(bytes):
    def read_at(self, size, start):
        return self[start : start + size]


def chunk_of(physical_type, codec, rows, size):
    """Make a footer with one column chunk, which is the whole file."""
    type, codec, rows, length = (varint(2 * number) for number in (physical_type, codec, rows, size))
    column = b"\x3c\x15%b\x35%b\x16%b\x26%b\x26\0\0\0" % (type, codec, rows, length)
    return Footer(b"\x49\x1c\x19\x1c%b\x26%b\0\0" % (column, rows), size).chunks(0, [0])[0]


def read_column(pages, kind, flags, codec, rows, step):
    (physical_type, type), (codec, decompress) = KINDS[kind % len(KINDS)], CODECS[codec % len(CODECS)]
    is_interned = physical_type == PhysicalType.BYTE_ARRAY and flags & INTERNED
    reader = ColumnReader(physical_type, bool(flags & NULLABLE), type)
    reader.begin(
        pages, -1, 300 if flags & READS_AHEAD else 0, chunk_of(physical_type, codec, rows, len(pages)), decompress
    )
    reader.dictionary_lengths()
    for start in range(0, rows, step):
        count = min(step, rows - start)
        reader.start_array(count, Interner(type) if is_interned else None)
        reader.read(count // 3)
        reader.read(count - count // 3)
        array = reader.take(count)
        array.validate(full=True)
        yield array.dictionary_decode() if is_interned else array


def try_input(data):
    """Return whether the kernels accepted the input."""
    if len(data) < SETTINGS.size:
        return False
    (kind, flags, codec, rows), rest = SETTINGS.unpack_from(data), Pages(data[SETTINGS.size :])
    rows = rows % MOST_ROWS or MOST_ROWS
    try:
        if flags & IS_FOOTER:
            footer = Footer(bytes(rest), 1 << 20)
            for group in range(min(len(footer.group_rows), 4)):
                for chunk in footer.chunks(group, range(kind % 2, 3, 2)).values():
                    assert not chunk.is_readable(True) or 0 <= chunk.start <= chunk.start + chunk.size <= 1 << 20
            return True
        (whole,) = read_column(rest, kind, flags, codec, rows, rows)
    except OSError:
        return False
    if flags & COMPARED:
        parts = read_column(rest, kind, flags ^ INTERNED ^ READS_AHEAD, codec, rows, rows // 2 + 1)
        assert pa.concat_arrays(list(parts)).equals(whole)
    return True


def _columns(rng, rows):
    numbers = [rng.randrange(1 << rng.choice([1, 5, 30])) for _ in range(rows)]
    texts = [(b"key-%d" % rng.randrange(rows)) * rng.choice([0, 1, 1, 4]) for _ in range(rows)]
    yield 0, pa.bool_(), [number % 3 == 0 for number in numbers], ["PLAIN", "RLE"]
    for kind, type in enumerate([pa.int32(), pa.int64(), pa.float32(), pa.float64()], 1):
        deltas = ["DELTA_BINARY_PACKED"] if pa.types.is_integer(type) else []
        values = numbers if deltas else list(map(float, numbers))
        yield kind, type, values, [None, "PLAIN", "BYTE_STREAM_SPLIT", *deltas]
    for kind in (5, 6):
        yield kind, pa.binary(), texts, [None, "PLAIN", "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"]


def seeds():
    """Yield valid inputs in every type, encoding and version of page."""
    rng = random.Random(0)
    for rows, version, nullable in itertools.product([9, 150], ["1.0", "2.0"], [False, True]):
        for kind, type, values, encodings in _columns(rng, rows):
            column = [None if nullable and rng.random() < 0.2 else value for value in values]
            table = pa.table([column], pa.schema([pa.field("c", type, nullable)]))
            for encoding in encodings:
                codec, file = rng.choice([0, 1, 1, 2]), io.BytesIO()
                pq.write_table(
                    table,
                    file,
                    compression="snappy" if codec == 2 else "none",
                    use_dictionary=encoding is None,
                    column_encoding=encoding,
                    data_page_version=version,
                    data_page_size=rng.choice([100, 1 << 20]),
                    write_batch_size=64,
                    write_page_checksum=rng.random() < 0.1,
                    write_statistics=rng.random() < 0.2,
                )
                chunk = pq.read_metadata(file).row_group(0).column(0)
                pages = file.getvalue()[chunk.dictionary_page_offset or chunk.data_page_offset :]
                flags = (NULLABLE if nullable else 0) | rng.choice([0, INTERNED]) | rng.choice([READS_AHEAD, COMPARED])
                yield SETTINGS.pack(kind, flags, codec, rows) + pages[: chunk.total_compressed_size]
    for rows in (1, 2):
        pq.write_table(
            pa.table({"a": [1, 2], "b": ["x", None], "c": [0.5, 1]}), file := io.BytesIO(), rows, store_schema=False
        )
        data = file.getvalue()
        yield SETTINGS.pack(rows, IS_FOOTER, 0, 0) + data[-8 - int.from_bytes(data[-8:-4], "little") : -8]


if __name__ == "__main__":
    import atheris

    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    with suppress(KeyboardInterrupt):
        atheris.Setup(sys.argv, try_input)
        atheris.Fuzz()
