"""The entry points that take one batch through the kernels.

    Batch  ->  scan  ->  steps  ->  apply, for each shard's rows  ->  that operator's output
          +->  route ->  each shard's rows

A batch with few keys can take a shorter way, on which most of the work needs no state:

    Batch  ->  ScanAhead  ->  combine  ->  ScanAhead.confirm  ->  steps  ->  apply, for the rows that are left

`scan`, `confirm` and each operator must see the batches in order. Everything else can run on any thread at any time.
"""
import numpy as np

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint16_t, uint64_t

from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, widen_extent
from engine._kernels.base.columns cimport Column, Selection, consecutive, next_chunk, ticks_of
from engine._kernels.keys.cells cimport Cell, KeyEncoder, stable_hash
from engine._kernels.keys.codebook cimport MOST_CODES, Codebook, make_codebook
from engine._kernels.keys.interning cimport generation_of, hash_interned
from engine._kernels.watermarks.scanner cimport Scanner
from engine._kernels.windows.combiner cimport Combined, Combiner
from engine._kernels.windows.operator cimport Operator


cdef enum:
    KEY_GROUP_BITS = 10

KEY_GROUPS = 1 << KEY_GROUP_BITS


cdef inline uint16_t key_group(const Cell* key) noexcept nogil:
    return stable_hash(key) >> (64 - KEY_GROUP_BITS)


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
    # If some rows have been combined, an operator merges their states, and must be given only the others' positions.
    cdef Combined combined
    # Once the batch is routed, `owners` has the shard of each key code, and an operator merges only `shard`'s keys.
    cdef bytes owners
    cdef Py_ssize_t shard, shards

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

    def for_shard(self, Py_ssize_t shard, Py_ssize_t shards):
        """Return the batch as one shard must see it, which merges the combined rows of its own keys alone."""
        if self.combined is None:
            return self
        cdef uint16_t[MOST_CODES] owners
        cdef Py_ssize_t code
        cdef Batch twin = self.with_lanes(self.lanes, None)
        if self.owners is None or self.shards != shards:
            owners[0] = 0
            for code in range(1, self.key_codes.count):
                owners[code] = key_group(&self.key_codes.cells[code]) * shards >> KEY_GROUP_BITS
            self.owners, self.shards = (<char*>owners)[:2 * self.key_codes.count], shards
        twin.combined, twin.owners, twin.shard = self.combined, self.owners, shard
        return twin

    def number_keys(self):
        """Dictionary-encode the keys if few are distinct, which speeds up later steps. Return whether they were."""
        self.key_codes = make_codebook(self.keys, self.rows)
        return self.key_codes is not None

    def number_partitions(self):
        """Dictionary-encode the partitions if few are distinct. Return whether they were."""
        self.partition_codes = None if self.partitions is None else make_codebook((self.partitions,), self.rows)
        return self.partition_codes is not None


@cython.final
cdef class TimeLimits:
    """The event times that are valid, and how far they may lie ahead of the arrival times."""
    cdef int64_t lowest, highest
    cdef uint64_t most_ahead

    def __cinit__(self, int64_t lowest, int64_t highest, uint64_t most_ahead):
        self.lowest, self.highest, self.most_ahead = lowest, highest, most_ahead

    cpdef bint hold(self, Column times, Column arrivals) except -1:
        """Tell from the least and greatest ticks alone whether every row is valid. `arrivals` may be None."""
        cdef int64_t lowest = END, highest = UNSET, first = END, last = UNSET
        cdef bint has_arrivals = arrivals is not None
        if times.nullable or (has_arrivals and arrivals.nullable):
            return False
        ticks_column(times, times.length)
        ticks_column(arrivals, times.length)
        with nogil:
            widen_extent(ticks_of(times), times.length, &lowest, &highest)
            if has_arrivals:
                widen_extent(ticks_of(arrivals), arrivals.length, &first, &last)
        if lowest < self.lowest or highest > self.highest or first == UNSET or last == END:
            return False
        return highest <= first or <uint64_t>(highest - first) <= self.most_ahead


@cython.final
cdef class BatchMaker:
    """Makes a `Batch` of columns in this order: the times, any arrivals, any partitions, the keys and the lanes."""
    cdef TimeLimits limits
    cdef Py_ssize_t keys
    cdef bint has_arrivals, has_partitions

    def __cinit__(self, TimeLimits limits not None, Py_ssize_t keys, bint has_arrivals, bint has_partitions):
        self.limits, self.keys, self.has_arrivals, self.has_partitions = limits, keys, has_arrivals, has_partitions

    def make(self, tuple columns not None):
        """Return None unless every row is valid."""
        cdef Py_ssize_t first_key = 1 + self.has_arrivals + self.has_partitions
        arrivals = columns[1] if self.has_arrivals else None
        if not self.limits.hold(columns[0], arrivals):
            return None
        keys, lanes = columns[first_key:first_key + self.keys], columns[first_key + self.keys:]
        return Batch.__new__(
            Batch, columns[0], keys, lanes, arrivals, columns[first_key - 1] if self.has_partitions else None
        )


cdef const int64_t* marks_of(Batch batch) except? NULL:
    if batch.marks is None:
        return NULL
    cdef const int64_t[:, ::1] marks = batch.marks
    if (marks.shape[0], marks.shape[1]) != (batch.rows, 2):
        raise TypeError("the columns of a batch must be of one length")
    return &marks[0, 0] if batch.rows else NULL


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
    codebook = codebook if scanner.by_key or last - start == batch.rows else None
    return scanner.scan(batch.times, batch.arrivals, names, codebook, given_ticks, start, last)


@cython.final
cdef class ScanAhead:
    """Scans a batch before its turn, on a copy of the log's scanner that may have missed some earlier batches.

    The scanner's state is made of maxima, so the copy has usually caught up after the first rows, the `head`. In the
    batch's turn, the scanner takes only the head. If it then agrees with the copy, it adopts the rest of the copy's
    work. The generator must keep no state, and watermarks must be neither per key nor confirmed by several rows.
    """
    cdef Scanner scanner, before, after
    cdef readonly Py_ssize_t head
    # The rows after the head meet this watermark, and then these steps.
    cdef readonly int64_t watermark
    cdef readonly object steps
    cdef readonly bint is_confirmed

    def __cinit__(self, Scanner scanner not None, Py_ssize_t head):
        """Copy the scanner, which no other thread may be using."""
        self.scanner, self.after, self.head = scanner, scanner.copy(), head

    def scan(self, Batch batch not None, given):
        """Scan the batch. Return False if it has new partitions, which only the log's scanner may number."""
        cdef Py_ssize_t partitions = self.after.partitions.count
        cdef Column given_ticks = ticks_column(given, batch.rows)
        if not 0 <= self.head < batch.rows:
            raise TypeError("the head is out of range")
        names = (batch.partitions,)
        if self.head:
            self.after.scan(batch.times, batch.arrivals, names, batch.partition_codes, given_ticks, 0, self.head)
        self.before, self.watermark = self.after.copy(), self.after.watermark
        self.steps = self.after.scan(
            batch.times, batch.arrivals, names, batch.partition_codes, given_ticks, self.head, batch.rows
        )
        return self.after.partitions.count == partitions

    def confirm(self, Scanner scanner not None, Batch batch not None, given):
        """Do `scan` in the batch's turn. The copy's work is used only if it is right, which sets `is_confirmed`."""
        first = scan(scanner, batch, given, 0, self.head) if self.head else None
        self.is_confirmed = scanner is self.scanner and scanner.behaves_like(self.before)
        if self.is_confirmed:
            scanner.skip_ahead(self.before, self.after)
        rest = self.steps if self.is_confirmed else scan(scanner, batch, given, self.head)
        return rest if first is None else np.concatenate([first, rest])


def combine(
    Combiner combiner not None, Batch batch not None, Py_ssize_t first_row, const int64_t[:, ::1] steps not None,
    int64_t watermark,
):
    """Aggregate rows from `first_row` on, which meet `watermark` and then the steps, if they are ahead of it.

    Return a batch that carries their states and the positions of all other rows, or None if that would not pay.
    """
    if batch.key_codes is None or first_row < 0:
        return None
    found = combiner.combine(batch.times, batch.key_codes, batch.lanes, first_row, steps, watermark)
    if found is None:
        return None
    cdef Batch twin = batch.with_lanes(batch.lanes, None)
    twin.combined = found[0]
    return twin, found[1]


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
    cdef Column only = batch.keys[0] if len(batch.keys) == 1 else None
    if only is not None and generation_of(only) and only.values.length < 2 * batch.rows:
        with nogil:
            hash_interned(only, KEY_GROUP_BITS, &groups[0])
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


cdef object key_groups_at(Batch batch, const int32_t[::1] positions):
    """Return the key groups of some rows of a batch that has a codebook."""
    cdef uint16_t[::1] groups = np.empty(positions.shape[0], np.uint16)
    cdef Py_ssize_t i
    with nogil:
        for i in range(positions.shape[0]):
            groups[i] = key_group(&batch.key_codes.cells[batch.key_codes.codes[positions[i]]])
    return groups


def route(Batch batch not None, Py_ssize_t shards, const int32_t[::1] left=None):
    """Return the positions of each shard's rows, in order. A shard owns a range of key groups.

    If the batch has been combined, only the rows that are `left` are routed.
    """
    cdef bint picked = batch.combined is not None and left is not None
    cdef const uint16_t[::1] groups = key_groups_at(batch, left) if picked else key_groups(batch)
    cdef int32_t[::1] positions = np.empty(groups.shape[0], np.int32)
    cdef int64_t[::1] cursors = np.zeros(shards + 1, np.int64)
    cdef int64_t[::1] sizes = np.zeros(KEY_GROUPS, np.int64)
    cdef Py_ssize_t i, shard
    with nogil:
        for i in range(groups.shape[0]):
            sizes[groups[i]] += 1
        for i in range(1 << KEY_GROUP_BITS):
            cursors[(i * shards >> KEY_GROUP_BITS) + 1] += sizes[i]
        for shard in range(shards):
            cursors[shard + 1] += cursors[shard]
        for i in range(groups.shape[0]):
            shard = groups[i] * shards >> KEY_GROUP_BITS
            positions[cursors[shard]] = left[i] if picked else i
            cursors[shard] += 1
    routed = np.asarray(positions)
    return [routed[cursors[shard - 1] if shard else 0:cursors[shard]] for shard in range(shards)]


def apply(Operator operator not None, Batch batch, const int64_t[:, ::1] steps not None, const int32_t[::1] positions):
    """Feed an operator the steps and the batch's rows at `positions` (None for all). `batch` may be None.

    Return False if the operator's output filled up first. The caller then takes it and repeats the same call.
    """
    cdef Py_ssize_t count, total = 0 if batch is None else batch.rows if positions is None else positions.shape[0]
    cdef bint picked = positions is not None, finished = False, must_merge = False
    cdef Py_ssize_t head = 0  # the number of rows that precede the combined ones
    cdef const uint16_t* owners = NULL
    cdef Selection rows
    cdef Column times = None, gaps = None
    if batch is not None and batch.combined is not None and not operator.has_merged:
        if not picked:
            raise TypeError("a combined batch needs the positions of the rows that are left")
        must_merge, owners = True, NULL if batch.owners is None else <const uint16_t*><const char*>batch.owners
        while head < total and positions[head] < batch.combined.first_row:
            head += 1
    if batch is None:
        operator.begin(None, None, None, None, steps)
    else:
        operator.begin(batch.keys, batch.key_codes, batch.lanes, batch.edges, steps)
        times, gaps, operator.marks = batch.times, batch.gaps, marks_of(batch)
    try:
        with nogil:
            while not finished and not operator.is_full():
                if must_merge and operator.rows_taken == head:
                    operator.merge_combined(batch.combined, owners, batch.shard)
                    must_merge, operator.has_merged = False, True
                count = min(CHUNK, (head if must_merge else total) - operator.rows_taken)
                if picked and count:
                    rows = Selection(0, &positions[operator.rows_taken], count)
                else:
                    rows = Selection(operator.rows_taken, consecutive(), count)
                operator.rows_taken += operator.run(rows, times, gaps)
                finished = count == 0 and not operator.is_full()
    finally:
        operator.end(finished)
    return finished
