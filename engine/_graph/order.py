"""The order in which every shard emits its windows, by which the results of several shards are merged."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine._arrow.arrays import Int64s, numbers_of, validity
from engine._arrow.rows import whole_column
from engine._arrow.types import INT64
from engine._kernels.windows.operator import Firing
from engine._plan.outputs import FIRINGS
from engine._plan.timing import END, UNSET


class ResultOrder(NamedTuple):
    """What a node requires of the windows that it takes."""

    are_final: bool
    whole_windows: bool
    """Whether the results of all keys for one window must come in one message."""


class EmitOrder(NamedTuple):
    """Results are emitted by `watermarks` and then by `ends`. Final results all have one watermark, and are on time."""

    watermarks: Int64s
    ends: Int64s
    """END for a result that is not on time, since it follows those that are."""
    firings: Int64s


def emit_order(results: pa.Table, *, final: bool) -> EmitOrder:
    ends = numbers_of(whole_column(results, "window_end"), np.int64)
    if final:
        return EmitOrder(np.full(len(ends), UNSET), ends, np.full(len(ends), Firing.ON_TIME))
    firings = numbers_of(pc.index_in(whole_column(results, "_firing").cast(pa.string()), FIRINGS).cast(INT64), np.int64)
    on_time, shown = firings == Firing.ON_TIME, whole_column(results, "_watermark")
    watermarks = np.where(validity(shown), numbers_of(shown, np.int64), np.where(on_time, END, UNSET))
    return EmitOrder(watermarks, np.where(on_time, ends, END), firings)
