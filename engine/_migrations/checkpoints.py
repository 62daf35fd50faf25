"""Reads the manifests and cursors of checkpoints in formats 1 and 2."""

from typing import Any

import pyarrow as pa

from engine._arrow.rows import plain
from engine._arrow.types import Array


def upgraded_manifest(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a manifest's fields, plus those that its format lacks and that have no fixed default."""
    has_ended = fields["status"] != "running"
    if version == 1:
        fields = fields | {"calls": int(has_ended)}
    if version < 3 and not has_ended:
        saved = fields["input"]
        cursors = [saved.get("left", {}), saved.get("right", {})] if "match" in fields["job"] else [saved]
        fields = fields | {"follows": any(map(_was_followed, cursors))}
    return fields


def _was_followed(cursor: dict[str, Any]) -> bool:
    return bool(cursor.get("follows")) or any(each["end"] is None for each in cursor.get("partitions", ()))


def decoded_as_in_format_2(array: Array) -> Array:
    """Decode a column for the checksum of a table in memory. Formats 1 and 2 left nested columns encoded."""
    return array if array.type.num_fields and not pa.types.is_run_end_encoded(array.type) else plain(array)
