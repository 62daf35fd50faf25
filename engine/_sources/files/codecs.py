"""Gives the page reader its codecs.

Each is a Python function that releases the GIL while it works. A kernel could call Arrow's C++ codecs directly, but a
wheel that is linked to them works with only one version of pyarrow.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cramjam
import pyarrow as pa

from engine._kernels.parquet.footer import Codec

Decompress = Callable[[Any, int], pa.Buffer]
"""Takes a page's bytes and the size that they should have, and returns a buffer in which every byte was written."""


def _from_snappy(data: Any, size: int) -> pa.Buffer:
    """The Snappy in pyarrow's wheels takes half as long again. The kernel has checked the size that the block gives."""
    page = pa.allocate_buffer(size)
    try:
        cramjam.snappy.decompress_raw_into(data, page)
    except cramjam.DecompressionError as error:
        raise OSError(str(error)) from None
    return page


def _from_stream(codec: Any, data: Any, size: int) -> pa.Buffer:
    """For these codecs, `Codec.decompress` would leave the end of its buffer unwritten if the page were too short."""
    return pa.CompressedInputStream(pa.BufferReader(data), codec).read_buffer(size + 1)


def decompressor(codec: int) -> Decompress | None:
    """Return a function for one thread's use, or None for pages that are not compressed."""
    if codec == Codec.SNAPPY:
        return _from_snappy
    if codec == Codec.ZSTD:
        return pa.Codec("zstd").decompress
    return None if codec == Codec.UNCOMPRESSED else partial(_from_stream, Codec(codec).name.lower())
