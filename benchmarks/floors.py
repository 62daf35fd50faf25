"""Reads and decompresses the pages of some Parquet columns, and decodes nothing: the least that any reader must do."""

import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq

from engine._kernels.parquet.footer import Codec
from engine._sources.files.codecs import decompressor
from tests.footers import page_headers


def _pages(path, chunk):
    """Yield each page's offset and size, the size of its plain levels, and what the rest decompresses to, or 0."""
    for offset, header in page_headers(path, chunk):
        second_version = header.get(8, [None, {}])[1]
        levels = sum(second_version[field][1] // 2 for field in (5, 6) if field in second_version)
        is_compressed = chunk.compression != "UNCOMPRESSED" and second_version.get(7, [1])[0] == 1
        yield offset, header[3][1] // 2, levels, header[2][1] // 2 - levels if is_compressed else 0


def reading_alone(paths, columns, threads):
    """Return a function that does so with Floodmark's codecs. The pages are found before the clock starts."""
    groups = []
    for path in paths:
        footer = pq.read_metadata(path)
        for group in map(footer.row_group, range(footer.num_row_groups)):
            chunks = [each for each in map(group.column, range(group.num_columns)) if each.path_in_schema in columns]
            groups.append((path, [(Codec[each.compression], list(_pages(path, each))) for each in chunks]))

    def read(group):
        path, chunks = group
        with open(path, "rb", buffering=0) as file:
            for codec, pages in chunks:
                decompress = decompressor(codec)
                for offset, stored_size, levels, size in pages:
                    page = os.pread(file.fileno(), stored_size, offset)
                    if size:
                        assert len(decompress(memoryview(page)[levels:], size)) == size

    def read_all():
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, groups))

    return read_all
