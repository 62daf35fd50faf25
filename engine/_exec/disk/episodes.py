"""Rows that were deferred together, and how one bucket's shard takes its share of them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine._arrow.arrays import numbers_of
from engine._arrow.blocks import SavedBlock
from engine._exec.shard import Output, Shard
from engine._graph.contract import KeyedRows, Message, late_among
from engine._run.steps import CLOCK, POSITION, Steps

WATERMARK_NOTE, CLOCK_NOTE, POSITION_NOTE, SUSPECT_NOTE = NOTES = "\0watermark", "\0clock", "\0position", "\0suspect"
"""A deferred row may have these columns too: the step in force, its place, and its number as a suspect."""


class DeferredRows(NamedTuple):
    """What stays in memory of consecutive rows of one input."""

    visible: Steps
    """The steps that matter even where there are no rows. The last is where time stands after the rows."""
    sees_all: bool
    """Whether every bucket must see those steps. Otherwise only later segments do, and a bucket sees the last."""
    suspects: SavedBlock | None
    """The rows that may turn out late, as the table of late rows would show them."""
    is_late: NDArray[np.bool_]


Episode: TypeAlias = Sequence[DeferredRows]
"""The rows of each input that went to disk at once."""


class Share(NamedTuple):
    """Some of a bucket's rows of one input, with their notes and the steps among them."""

    port: int
    rows: pa.RecordBatch | None
    steps: Steps

    def rest(self, message: Message[KeyedRows]) -> "Share":
        """Return the end of the share, for which this message stands."""
        if self.rows is None or message.rows is None:
            return Share(self.port, None, message.steps)
        first = self.rows.num_rows - message.rows.count_of_rows
        return Share(self.port, self.rows[first:], message.steps - np.array([first, 0, 0]))


def shares_of(episode: Episode, blocks: Mapping[int, SavedBlock]) -> Iterator[Share]:
    """Read a bucket's share of each input of an episode."""
    for port, deferred in enumerate(episode):
        rows = blocks[port].batch() if port in blocks else None
        yield Share(port, rows, _steps_for(rows, deferred.visible if deferred.sees_all else deferred.visible[-1:]))


def without_notes(rows: pa.RecordBatch) -> pa.RecordBatch:
    return rows.drop_columns([name for name in NOTES if name in rows.schema.names])


def replay_piece(shard: Shard, episode: Episode, share: Share, piece: Message[KeyedRows]) -> Iterator[Output]:
    """Take a piece of a share through its shard, and flag the late rows. The outputs tell no size."""
    for output in shard.outputs(share.port, piece.rows, piece.steps):
        if share.rows is not None and (late := late_among(output.losses)) is not None:
            episode[share.port].is_late[numbers_of(share.rows[SUSPECT_NOTE], np.int64)[late.positions]] = True
        if output.rows is not None or output.losses or not output.last:
            yield Output(output.rows, False, losses=output.losses)


def _steps_for(rows: pa.RecordBatch | None, shared: Steps) -> Steps:
    """Rebuild the steps among a bucket's rows from their notes and from the steps that every bucket sees."""
    shared = shared.copy()
    if rows is None or WATERMARK_NOTE not in rows.schema.names:
        shared[:, POSITION] = 0 if rows is None else rows.num_rows
        return shared
    watermarks = numbers_of(rows[WATERMARK_NOTE], np.int64)
    changes = np.append(True, watermarks[1:] != watermarks[:-1])[: len(watermarks)]
    if POSITION_NOTE not in rows.schema.names:
        # The operators show no clock, and the shared steps come after the rows.
        shared[:, POSITION], at = rows.num_rows, np.flatnonzero(changes)
        return np.concatenate([np.column_stack([at, watermarks[at], np.full(len(at), shared[0, CLOCK])]), shared])
    clocks = numbers_of(rows[CLOCK_NOTE], np.int64)
    changes[1:] |= clocks[1:] != clocks[:-1]
    shared[:, POSITION] = np.searchsorted(numbers_of(rows[POSITION_NOTE], np.int64), shared[:, POSITION])
    at = np.flatnonzero(changes)
    steps = np.concatenate([shared, np.column_stack([at, watermarks[at], clocks[at]])])
    return steps[np.argsort(steps[:, POSITION], kind="stable")]
