"""Reads values out of columns of JSON text, for the function `json` and for `explode`."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from engine._arrow.arrays import bitmap_of, buffer_of, text_buffers, validity, view_of
from engine._arrow.rows import with_large_offsets
from engine._arrow.types import Array, is_bytes, is_text
from engine._kernels.text.json import MAX_DEPTH, TextValues
from engine._spec.operands import OperandError, describe, report
from engine._times.values import bad_cells

_STEP = re.compile(
    r"""\[([0-9]+)\] | \['([^']*)'\] | \["([^"]*)"\] | \."([^"]*)"(?=[.[]|$)
    | (?P<unsupported> \[(?:\*|\#?-[0-9]+|last|\?.*|[-0-9 ]*[:,][-0-9:, ]*)\] | \.\*(?=[.[]|$) | ^\$\.\. )""",
    re.VERBOSE,
)
"""Matches the steps of JSONPath that are not a bare name. An unsupported one would otherwise pass for an absent key."""


def _dotted_step(step: re.Match[str]) -> str:
    if step["unsupported"]:
        raise OperandError(
            f"The path cannot have {step[0]}: it must name one value, by keys and by positions from 0, as "
            """'items[0].id' does. If a key has these characters, quote it, as in '$["key"]'"""
        )
    return "." + "".join(step.groups(""))


def parse_path(path: str) -> bytes:
    """Return a path such as `a.0.b` as the kernel takes it. `a[0].b`, `$.a[0]['b']` and `lax $.a[0]."b"` equal it."""
    path = re.sub(r"^(lax|strict) +(?=\$)", "", path)
    dotted = _STEP.sub(_dotted_step, path).removeprefix("." if path.startswith("[") else "$.")
    if not dotted or dotted == "$" or dotted.count(".") >= MAX_DEPTH:
        raise OperandError(f"The path must name a field, as 'user.id' does, in at most {MAX_DEPTH} steps")
    return dotted.encode(errors="surrogatepass")


def json_field(path: bytes, texts: Array, name: str) -> Array:
    """Return the value at `path` in each text, or null if there is none. Text that is no JSON is a bad cell.

    A string loses its quotes and escapes. A number, a boolean, an array or an object stays as it is written.
    """
    values, _ = _read(path, texts, name, "which is not JSON. Filter such rows out with where, or set on_invalid.")
    return values


def json_items(texts: Array, name: str) -> Array:
    """Return each JSON array as a list of its items, each as `json_field` gives it. Other text is a bad cell."""
    why = "which is not a JSON array. Filter such rows out with where, or set on_invalid."
    items, found = _read(None, texts, name, why)
    buffers: list[Any] = [bitmap_of(found.is_array), buffer_of(found.row_ends)]
    return pa.Array.from_buffers(pa.large_list(items.type), len(texts), buffers, children=[items])


def _read(path: bytes | None, texts: Array, name: str, why: str) -> tuple[Array, TextValues]:
    if isinstance(texts, pa.ExtensionArray):  # Parquet's JSON type is read as an extension of text.
        texts = texts.storage
    if not (is_text(texts.type) or is_bytes(texts.type)):
        raise OperandError(f"JSON is read from text, not from {describe(texts)}. Name a field of a struct as a.b")
    type: Any = pa.string() if texts.type in (pa.string(), pa.binary()) else pa.large_string()
    # The kernel checks the UTF-8 of bytes, so that one damaged value is a bad cell and does not fail the batch.
    texts = with_large_offsets(texts).view(pa.large_string())
    offsets, data = text_buffers(texts)
    found = TextValues(offsets.astype(np.int64, copy=False), data, validity(texts).view(np.uint8), path)
    report(bad_cells(name, texts, found.is_good.view(np.bool_), why))
    valid, ends, written = found.take()
    present = view_of(valid, np.uint8)
    values = pa.Array.from_buffers(
        pa.large_string(), len(present), [None if present.all() else bitmap_of(present), ends, written]
    )
    return values.cast(type), found
