"""Takes a pushed batch straight to a run's only shard, which saves most of the fixed cost of a call.

The same scanner and operator do the work. What is left out is all that serves several logs, shards or segments, a
memory limit, and rows that need converting or setting aside before the scan. This module is compiled because
interpreting its few statements would cost as much as a thousand rows.
"""
from time import perf_counter

import numpy as np
import pyarrow as pa

cimport cython
from libc.stdint cimport int64_t, uintptr_t

from engine._kernels.base.few_rows cimport numbered_rows

from engine import _core
from engine._arrow.arrays import buffer_of, int64_array, view_of, words_array
from engine._arrow.rows import join_tables
from engine._graph.contract import KeyedRows, late_among
from engine._graph.query import SetAside
from engine._graph.shortcuts import first_node
from engine._plan.timing import END
from engine._run.codebooks import Codebooks
from engine._run.counts import EMPTY, Counts, Size
from engine._run.driver import ROWS_WORTH_THREADS
from engine._run.generators import needs_given
from engine._run.steps import NO_STEPS
from engine._sources.contract import BATCH_ROWS


cdef object apply = _core.apply, new_tuple = tuple.__new__, REST_OF_SIZE = EMPTY[2:]
cdef object table_of = pa.Table.from_batches
cdef Py_ssize_t ROWS, FILTERED, OUT_OF_ORDER, BACKWARDS, LATE, UNASSIGNED, PARTLY_LATE
ROWS, FILTERED, OUT_OF_ORDER, BACKWARDS, LATE, UNASSIGNED, PARTLY_LATE = map(
    Counts._fields.index,
    ("rows", "filtered", "out_of_order", "arrival_backwards", "late", "unassigned", "partly_late"),
)


def direct_path(executor, schema, reader):
    """Return a path for batches like one that the executor has just taken, or None if its graph allows none."""
    entry, log = executor.pipeline.entry, executor.logs[0]
    if len(executor.logs) > 1 or executor.pipeline.later or executor.resources.memory_limit is not None:
        return None
    node = first_node(entry.segment, 0)
    if entry.segment.stateful != [node] or len(entry.shards) > 1 or executor.graph.is_stale:
        return None
    kernel = entry.shards[0].operators[node].bare_kernel()
    if kernel is None or needs_given(log.plan.job.watermark) or log.time.watermark == END:
        return None
    return DirectPath(executor, schema, reader, kernel)


@cython.final
cdef class DirectPath:
    """Serves batches of one schema, for as long as the executor keeps its pipeline and its shard."""
    cdef object executor, pipeline, entry, shards, log, schema, reader, kernel, codebooks

    def __cinit__(self, executor, schema, reader, kernel):
        self.executor, self.schema, self.reader, self.kernel = executor, schema, reader, kernel
        self.pipeline, self.log = executor.pipeline, executor.logs[0]
        self.entry, self.shards = self.pipeline.entry, self.pipeline.entry.shards
        self.codebooks = Codebooks(self.log.plan.job)

    @property
    def is_current(self):
        return self.executor.pipeline is self.pipeline and self.entry.shards is self.shards

    def read(self, batch):
        """Prepare a batch for `take` and change nothing, or return None if it must take the usual path."""
        rows = batch.num_rows
        if not (self.is_current and 0 < rows <= BATCH_ROWS and self.schema.equals(batch.schema)):
            return None
        # More shards would only slow batches that are too short for threads.
        if rows >= ROWS_WORTH_THREADS and self.executor.wants_rebalance():
            return None
        return self.reader.read(batch)

    def take(self, batch, tuple read not None, double began):
        """Take what `read` has made of a batch since the time `began`, and return the result."""
        cdef double was_read = perf_counter()
        cdef Py_ssize_t count = batch.num_rows
        executor, log, kernel, shard = self.executor, self.log, self.kernel, self.shards[0]
        rows, intake = read[0], log.intake
        cdef int64_t first_row = intake.rows
        cdef list counts = list(log.counts)
        self.codebooks.add_to(rows)
        intake.rows = first_row + count
        steps, (out_of_order, backwards), status = log.time.scan_plain(rows)
        counts[ROWS] += count
        counts[FILTERED] += count - rows.rows
        counts[OUT_OF_ORDER] += out_of_order
        counts[BACKWARDS] += backwards
        results = set_aside = None
        if not apply(kernel, rows, steps, None):
            results, late = self.outputs(KeyedRows(rows, None), steps, counts)
        elif kernel.spooled:
            results, late = self.outputs(None, NO_STEPS, counts)
        else:
            late = self.take_losses(counts)
        if len(steps):
            shard.latest_steps[0] = steps
        if late is not None:
            set_aside = SetAside(0, self.late_table(batch, read, late, first_row), log.plan.no_rejected)
        if results is not None:
            executor.emitted += results.num_rows
        log.counts, log.status = new_tuple(Counts, counts), status
        self.entry.size = size = new_tuple(Size, (kernel.open_windows, kernel.state_bytes) + REST_OF_SIZE)
        executor.stats = stats = executor.query.stats(executor.logs, size, executor.emitted)
        result = executor.query.result(executor.graph, results, set_aside, stats)
        executor.reading_seconds += was_read - began
        executor.computing_seconds += perf_counter() - was_read
        return result

    cdef tuple outputs(self, rows, steps, list counts):
        """Let the shard finish a batch that has given results. Return those and the late rows, and add the losses."""
        tables = []
        for output in self.shards[0].outputs(0, rows, steps):
            if output.rows is not None:
                tables.append(output.rows)
        for losses in output.losses:
            counts[:] = Counts(*counts) + losses.counts
        late = late_among(output.losses)
        return join_tables(tables) if tables else None, None if late is None else tuple(map(buffer_of, late))

    cdef object take_losses(self, list counts):
        """Add the kernel's losses, and return the positions and the watermarks of any late rows."""
        losses = self.kernel.take_losses()
        if losses is None:
            return None
        late, unassigned, partly_late, positions, watermarks = losses
        counts[LATE] += late
        counts[UNASSIGNED] += unassigned
        counts[PARTLY_LATE] += partly_late
        return (positions, watermarks) if late else None

    cdef object late_table(self, batch, tuple read, late, int64_t first_row):
        """Build the table of late rows from the buffers of `take_losses`, whose positions it overwrites."""
        cdef const int64_t[::1] kept
        cdef int64_t* rows = <int64_t*><uintptr_t>late[0].address
        cdef Py_ssize_t i, count = late[0].size // 8
        plan, columns = self.log.plan, self.reader.carried_columns(batch, read)
        if read[1] is not None:
            kept = read[1]
            for i in range(count):
                rows[i] = kept[rows[i]]
        if columns is not None:
            few = numbered_rows(columns, rows, count, first_row, <int64_t*><uintptr_t>late[1].address, plan.late_schema)
            if few is not None:
                return table_of([few])
        positions = view_of(late[0], np.int64)
        arrays = [*self.reader.carried(batch, positions), int64_array(positions + first_row)]
        return pa.Table.from_arrays([*arrays, words_array(plan.timing.type, late[1])], schema=plan.late_schema)
