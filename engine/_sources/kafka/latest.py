"""Turns `start="latest"` into offsets, before a run waits for its first message.

A checkpoint needs the columns' types, and so a message. Until one has come, a small file holds the offsets.
"""

import json
import os
import zlib
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from engine._errors import AFRESH, StateError
from engine._sources.kafka.description import Kafka
from engine._sources.kafka.spans import span_of

AnySource = TypeVar("AnySource")


def with_fixed_start(source: AnySource, checkpoint: Path | None) -> AnySource | Kafka:
    """Return the source with offsets in place of "latest". A checkpoint folder keeps them for the next call."""
    if not isinstance(source, Kafka) or source.start != "latest":
        return source
    span = span_of(replace(source, end=None))
    offsets = {number: start.offset for number, start in span.starts.items()}
    if checkpoint is None:
        return replace(source, start=offsets)
    # The sides of a join may read topics of one name from two clusters, and a cluster's address may change.
    path = checkpoint / f"start-{zlib.crc32(f'{span.cluster_id}/{source.topic}'.encode()):08x}.json"
    try:
        if not path.exists():
            _write_durably(path, json.dumps(offsets))
        return replace(source, start={int(number): int(at) for number, at in json.loads(path.read_text()).items()})
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise StateError(f"Cannot keep the start in {path}: {error}. Check the folder, or {AFRESH}.") from error


def _write_durably(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (draft := path.with_suffix(".tmp")).open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    for folder in path.absolute().parents[:2]:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
