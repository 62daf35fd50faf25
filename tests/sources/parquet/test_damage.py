"""A damaged Parquet file is an InputError. `make fuzz` searches for longer, under the sanitizers."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine import InputError
from tests import fuzz_parquet
from tests.effort import scaled
from tests.footers import edit_footer
from tests.sources.parquet.test_pages import read

TABLE = pa.table(
    {
        "number": [None if row % 5 == 0 else row % 11 for row in range(200)],
        "text": [f"text-{row % 13}" for row in range(200)],
    }
)


def mutated(rng, data, first=0):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(first, len(data))
        data[at] = rng.choice([0, 1, 127, 128, 255, data[at] ^ 1 << rng.randrange(8), rng.randrange(256)])
    return bytes(data)


def test_a_short_run_of_the_fuzzer():
    rng, seeds, accepted = random.Random(0), list(fuzz_parquet.seeds()), []
    assert all(map(fuzz_parquet.try_input, seeds))
    for _ in range(scaled(20_000)):
        data = mutated(rng, rng.choice(seeds))
        accepted.append(fuzz_parquet.try_input(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data))
    assert 0.1 < sum(accepted) / len(accepted) < 0.9


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "brotli"])
def test_damaged_pages_are_an_error_or_give_what_pyarrow_gives(tmp_path, compression):
    rng, path, refused = random.Random(0), tmp_path / "log.parquet", 0
    for version in ("1.0", "2.0"):
        pq.write_table(TABLE, path, compression=compression, data_page_version=version, write_statistics=False)
        data = path.read_bytes()
        footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
        for _ in range(scaled(60)):
            path.write_bytes(mutated(rng, data[:footer], 4) + data[footer:])
            try:
                ours = read(path, validate=False)
            except InputError as error:
                assert str(error).startswith(f"{path} cannot be read: ")
                refused += 1
                continue
            assert len(ours) == len(TABLE)
            try:
                theirs = pq.ParquetFile(path).read(use_threads=False)
            except (OSError, pa.ArrowException):
                continue  # pyarrow also checks parts of a header that say nothing of the values.
            assert ours.equals(theirs)
    assert refused > scaled(20)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_checksum_guards_every_byte_of_a_page(tmp_path, version):
    path, table = tmp_path / "log.parquet", TABLE.select(["number"])
    pq.write_table(table, path, compression="none", data_page_version=version, write_page_checksum=True)
    data, chunk, caught = path.read_bytes(), pq.read_metadata(path).row_group(0).column(0), 0
    for at in range(4, 4 + chunk.total_compressed_size):
        path.write_bytes(data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :])
        try:
            assert read(path).equals(table)
        except InputError as error:
            caught += "CRC checksum. The file is damaged" in str(error)
    assert caught > 11 * 8 + 100


@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip", "brotli"])
@pytest.mark.parametrize("change", [-8, 8])
def test_a_page_must_decompress_to_the_size_in_its_header(tmp_path, compression, change):
    path, schema = tmp_path / "log.parquet", pa.schema([pa.field("number", pa.int64(), False)])
    table = pa.table([[7] * 6], schema)
    pq.write_table(table, path, compression=compression, use_dictionary=False, data_page_version="1.0")
    data = path.read_bytes()
    assert data[4:8] == bytes([0x15, 0, 0x15, 2 * 48])
    path.write_bytes(data[:7] + bytes([2 * (48 + change)]) + data[8:])
    with pytest.raises(InputError, match="cannot be read"):
        read(path)


@pytest.mark.parametrize(
    ("field", "number"), [(1, 1), (5, 199), (5, 201), (7, 20), (7, 1 << 40), (9, 1 << 40), (11, 1 << 62)]
)
def test_a_footer_that_misdescribes_a_column(tmp_path, field, number):
    """The fields are the type, the number of values, the size, and the offsets of the data and of the dictionary."""

    def edit(footer):
        metadata = footer[4][1][1][0][1][1][1][0][3][1]
        metadata[field][1] = 2 * number
        if field == 9:
            del metadata[11]

    pq.write_table(TABLE, path := tmp_path / "log.parquet")
    edit_footer(path, edit)
    with pytest.raises(InputError, match="cannot be read"):
        read(path)


def test_every_cut_of_a_file_is_an_error(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "log.parquet", store_schema=False)
    data = path.read_bytes()
    for size in range(1, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match="cut short"):
            read(path)
