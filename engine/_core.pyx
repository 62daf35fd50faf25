"""The entry points that take one batch through the kernels.

    Batch  ->  scan  ->  steps  ->  apply, for each shard's rows  ->  that operator's output
          +->  route ->  each shard's rows

`scan` and each operator must see the batches in order. Everything else can run on any thread at any time.
"""
import numpy as np

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint16_t, uint64_t

from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, widen_extent
from engine._kernels.base.columns cimport Column, Selection, consecutive, next_chunk, ticks_of
from engine._kernels.keys.cells cimport Cell, KeyEncoder, stable_hash
from engine._kernels.keys.codebook cimport MOST_CODES, Codebook, make_codebook
from engine._kernels.watermarks.scanner cimport Scanner
from engine._kernels.windows.operator cimport Operator


cdef enum:
    KEY_GROUP_BITS = 10

KEY_GROUPS = 1 << KEY_GROUP_BITS


cdef Column ticks_column(array, Py_ssize_t rows):
    cdef Column column = any_column(array, rows)
    if column is not None and (column.nullable or column.encoded or column.values.width != 8):
        raise TypeError("ticks must be int64 with no nulls")
    return column


cdef Column any_column(array, Py_ssize_t rows):
    cdef Column column = array if array is None or isinstance(array, Column) else Column(array)
    if column is not None and column.length != rows:
        raise TypeError("the columns of a batch must be of one length")
    return column


@cython.final
cdef class Batch:
    """The columns of rows that have passed validation. Times, arrivals and gaps are int64 ticks with no nulls."""
    cdef readonly Py_ssize_t rows
    cdef readonly Column times
    cdef Column arrivals, partitions, gaps
    cdef readonly tuple keys, lanes
    cdef readonly object edges
    cdef readonly Codebook key_codes
    cdef Codebook partition_codes
    # With per-key watermarks, this array holds each row's key's watermark before and after that row. A duplicate still
    # advances the watermark, so `dedupe` keeps it as a row and sets its first value to END.
    cdef public object marks

    def __cinit__(self, times, keys=(), lanes=(), arrivals=None, partitions=None, gaps=None, edges=None):
        self.rows = (<Column>times).length if isinstance(times, Column) else len(times)
        if self.rows > INT32_MAX:
            raise TypeError("a batch is too long")
        self.times = ticks_column(times, self.rows)
        self.arrivals = ticks_column(arrivals, self.rows)
        self.gaps = ticks_column(gaps, self.rows)
        self.partitions = any_column(partitions, self.rows)
        self.keys = tuple([any_column(key, self.rows) for key in keys])
        self.lanes = tuple([any_column(lane, self.rows) for lane in lanes])
        self.edges = edges

    def with_lanes(self, lanes, marks):
        """Return a batch with the same rows and codebooks, but with these aggregate inputs and per-key watermarks."""
        cdef Batch twin = Batch.__new__(Batch, self.times, self.keys, lanes, gaps=self.gaps)
        twin.arrivals, twin.partitions, twin.edges, twin.marks = self.arrivals, self.partitions, self.edges, marks
        twin.key_codes, twin.partition_codes = self.key_codes, self.partition_codes
        return twin

    def number_keys(self):
        """Dictionary-encode the keys if few are distinct, which speeds up later steps. Return whether they were."""
        self.key_codes = make_codebook(self.keys, self.rows)
        return self.key_codes is not None

    def number_partitions(self):
        """Dictionary-encode the partitions if few are distinct. Return whether they were."""
        self.partition_codes = None if self.partitions is None else make_codebook((self.partitions,), self.rows)
        return self.partition_codes is not None


cdef const int64_t* marks_of(Batch batch) except? NULL:
    cdef const int64_t[:, ::1] marks = batch.marks
    if marks is not None and (marks.shape[0], marks.shape[1]) != (batch.rows, 2):
        raise TypeError("the columns of a batch must be of one length")
    return NULL if marks is None or not batch.rows else &marks[0, 0]


def extent(ticks):
    """Return the minimum and maximum of an int64 array with no nulls."""
    cdef Column column = ticks_column(ticks, len(ticks))
    cdef const int64_t* values = ticks_of(column)
    cdef int64_t lowest = END, highest = UNSET
    with nogil:
        widen_extent(values, column.length, &lowest, &highest)
    return lowest, highest


def scan(Scanner scanner not None, Batch batch not None, given, Py_ssize_t start=0, stop=None):
    """Run the watermark strategy over the batch, and return (position, watermark, clock) for each advance.

    `given` is an extra value for each row, for strategies that need one. With per-key watermarks, the scan fills in
    `batch.marks`, and `start` and `stop` can limit it to a range of rows.
    """
    cdef Column given_ticks = ticks_column(given, batch.rows)
    cdef Py_ssize_t last = batch.rows if stop is None else min(stop, batch.rows)
    cdef Codebook codebook = batch.key_codes if scanner.by_key else batch.partition_codes
    scanner.marks = <int64_t*>marks_of(batch)
    if not 0 <= start <= last or (scanner.by_key and batch.marks is None):
        raise TypeError("the rows are out of range, or the batch has no array for per-key watermarks")
    names = batch.keys if scanner.by_key else (batch.partitions,)
    codebook = codebook if last - start == batch.rows else None
    return scanner.scan(batch.times, batch.arrivals, names, codebook, given_ticks, start, last)


cdef inline uint16_t key_group(const Cell* key) noexcept nogil:
    return stable_hash(key) >> (64 - KEY_GROUP_BITS)


def key_groups(Batch batch not None):
    """Return each row's key group, which is the same in every process."""
    cdef uint16_t[::1] groups = np.empty(batch.rows, np.uint16)
    cdef KeyEncoder encoder = KeyEncoder(len(batch.keys))
    cdef Selection rows = Selection(0, consecutive(), 0)
    cdef Cell[CHUNK] cells
    cdef uint16_t[MOST_CODES] by_code
    cdef Codebook codebook = batch.key_codes
    cdef Py_ssize_t i
    if codebook is not None:
        with nogil:
            for i in range(1, codebook.count):
                by_code[i] = key_group(&codebook.cells[i])
            for i in range(batch.rows):
                groups[i] = by_code[codebook.codes[i]]
        return np.asarray(groups)
    encoder.bind(batch.keys)
    with nogil:
        while next_chunk(&rows, batch.rows):
            encoder.encode(rows, cells)
            for i in range(rows.count):
                groups[rows.base + i] = key_group(&cells[i])
    return np.asarray(groups)


def key_hashes(tuple columns, Py_ssize_t count):
    """Return a 64-bit hash of each row's values, which is the same in every process."""
    cdef uint64_t[::1] hashes = np.empty(count, np.uint64)
    cdef KeyEncoder encoder = KeyEncoder(len(columns))
    cdef Selection rows = Selection(0, consecutive(), 0)
    cdef Cell[CHUNK] cells
    cdef Py_ssize_t i
    encoder.bind(tuple([any_column(column, count) for column in columns]))
    with nogil:
        while next_chunk(&rows, count):
            encoder.encode(rows, cells)
            for i in range(rows.count):
                hashes[rows.base + i] = stable_hash(&cells[i])
    return np.asarray(hashes)


def route(Batch batch not None, Py_ssize_t shards):
    """Return the positions of each shard's rows, in order. A shard owns a range of key groups."""
    cdef const uint16_t[::1] groups = key_groups(batch)
    cdef int32_t[::1] positions = np.empty(batch.rows, np.int32)
    cdef int64_t[::1] cursors = np.zeros(shards + 1, np.int64)
    cdef int64_t[::1] sizes = np.zeros(KEY_GROUPS, np.int64)
    cdef Py_ssize_t i, shard
    with nogil:
        for i in range(batch.rows):
            sizes[groups[i]] += 1
        for i in range(1 << KEY_GROUP_BITS):
            cursors[(i * shards >> KEY_GROUP_BITS) + 1] += sizes[i]
        for shard in range(shards):
            cursors[shard + 1] += cursors[shard]
        for i in range(batch.rows):
            shard = groups[i] * shards >> KEY_GROUP_BITS
            positions[cursors[shard]] = i
            cursors[shard] += 1
    return np.split(np.asarray(positions), np.asarray(cursors)[:shards - 1])


def apply(Operator operator not None, Batch batch, const int64_t[:, ::1] steps not None, const int32_t[::1] positions):
    """Feed an operator the steps and the batch's rows at `positions` (None for all). `batch` may be None.

    Return False if the operator's output filled up first. The caller then takes it and repeats the same call.
    """
    cdef Py_ssize_t count, total = 0 if batch is None else batch.rows if positions is None else positions.shape[0]
    cdef bint picked = positions is not None, finished = False
    cdef Selection rows
    cdef Column times = None, gaps = None
    if batch is None:
        operator.begin(None, None, None, None, steps)
    else:
        operator.begin(batch.keys, batch.key_codes, batch.lanes, batch.edges, steps)
        times, gaps, operator.marks = batch.times, batch.gaps, marks_of(batch)
    try:
        with nogil:
            while not finished and not operator.is_full():
                count = min(CHUNK, total - operator.rows_taken)
                if picked and count:
                    rows = Selection(0, &positions[operator.rows_taken], count)
                else:
                    rows = Selection(operator.rows_taken, consecutive(), count)
                operator.rows_taken += operator.run(rows, times, gaps)
                finished = count == 0 and not operator.is_full()
    finally:
        operator.end(finished)
    return finished
