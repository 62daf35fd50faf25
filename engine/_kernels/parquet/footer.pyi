from collections.abc import Iterable
from enum import IntEnum

class PhysicalType(IntEnum):
    BOOLEAN = 0
    INT32 = 1
    INT64 = 2
    FLOAT = 4
    DOUBLE = 5
    BYTE_ARRAY = 6

class Codec(IntEnum):
    UNCOMPRESSED = 0
    SNAPPY = 1
    GZIP = 2
    BROTLI = 4
    ZSTD = 6

class ColumnChunk:
    physical_type: int
    codec: int
    rows: int
    start: int
    size: int
    uncompressed_size: int
    has_dictionary: bool
    shares_prefixes: bool
    def is_readable(self, nullable: bool) -> bool: ...

class Footer:
    group_rows: list[int]
    description: bytes
    def __init__(self, encoded: bytes, file_size: int) -> None: ...
    def chunks(self, group: int, leaves: Iterable[int]) -> dict[int, ColumnChunk]: ...
