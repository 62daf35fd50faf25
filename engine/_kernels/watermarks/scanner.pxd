# The scanner computes watermarks by a prefix scan over times, partitions and arrivals. It does not depend on windows.
from libc.stdint cimport int64_t, uint16_t, uint32_t

from engine._kernels.base.columns cimport Column, Selection
from engine._kernels.base.memory cimport Spool, Usage
from engine._kernels.keys.codebook cimport Codebook
from engine._kernels.watermarks.generators cimport Generator, Observation
from engine._kernels.watermarks.partitions cimport Partitions


# A sample records the watermark and clock just before the clock entered a new minute.
cdef struct RateSample:
    int64_t watermark
    int64_t clock


cdef class Scanner:
    cdef readonly Generator generator
    cdef readonly Partitions partitions
    cdef Usage usage
    cdef public int64_t most_bytes  # it raises OverflowError as soon as its state would exceed this
    cdef int64_t interval       # 0: publish after every row
    cdef int64_t max_hold       # END for none
    cdef public bint records_clock  # whether a move of the clock alone is a step

    # If set, each partition is a key with its own watermark, and steps carry the floor that `max_hold` gives them all.
    cdef public bint by_key
    cdef int64_t* marks         # see `Batch.marks`
    cdef int64_t* published     # each key's watermark; NULL without an interval, where that is its proposal

    # If `grain` is set, steps that cannot affect any window are omitted: see `skip_rows_within_grain`.
    cdef int64_t grain, phase
    # If set, late rows need no exact watermark, and disorder may go uncounted. The end of each chunk is still exact.
    cdef public bint only_lines
    cdef bint unpublished       # rows have been skipped since the last step

    # `recent` holds `confirm_rows` + 2 words for each partition: see `confirm`.
    cdef Py_ssize_t confirm_rows
    cdef int64_t* recent
    cdef Py_ssize_t reserved    # the partitions that `recent` and the generator have room for

    cdef readonly int64_t watermark, clock, highest_time, highest_arrival
    cdef int64_t out_of_order, arrival_backwards
    cdef int64_t next_publication
    cdef Spool steps
    # If the batch's partitions have a codebook, these arrays give each row's code and each code's partition.
    cdef const uint16_t* codes
    cdef const uint32_t* coded_partitions

    # The watermark's rate is measured from the older sample, so it depends on the rows and not on the batches.
    cdef int64_t second         # in ticks
    cdef int64_t next_sample
    cdef RateSample older, newer

    cdef int reserve(self) except -1 nogil
    cdef void confirm(self, const Observation* observation, int64_t* seen) noexcept nogil
    cdef int record(self, int64_t row) except -1 nogil
    cdef int publish(self, int64_t row) except -1 nogil
    cdef int move_clock(self, int64_t row, int64_t clock) except -1 nogil
    cdef int apply_rows(self, int64_t base, const Observation* observation, const int64_t* proposals) except -1 nogil
    cdef int apply_row(self, int64_t row, uint32_t number, int64_t clock, int64_t proposal) except -1 nogil
    cdef int apply_coarsely(
        self, int64_t base, const Observation* observation, const int64_t* proposals, const int64_t* times
    ) except -1 nogil
    cdef Py_ssize_t skip_rows_within_grain(
        self, Py_ssize_t i, const Observation* observation, const int64_t* proposals, const int64_t* times
    ) noexcept nogil
    cdef int catch_up(self, int64_t row) except -1 nogil
    cdef Py_ssize_t apply_quiet_rows(
        self, int64_t base, Py_ssize_t i, const Observation* observation, const int64_t* proposals,
        bint only_idleness_moves,
    ) except -1 nogil
    cdef int apply_single(
        self, Selection rows, const Observation* observation, const int64_t* proposals
    ) except -1 nogil
    cdef bint apply_highest(
        self, int64_t base, const Observation* observation, const int64_t* proposals
    ) except -1 nogil
    cdef int apply_rises(self, int64_t base, const Observation* observation, const int64_t* proposals) except -1 nogil
    cdef bint scan_new_highs(self, int64_t base, Py_ssize_t count, const int64_t* times) except -1 nogil
    cdef int scan_span(
        self, int64_t base, Py_ssize_t count, const int64_t* times, const int64_t* arrivals, const int64_t* given,
        int64_t* scratch,
    ) except -1 nogil
    cdef int apply_by_key(self, int64_t base, const Observation* observation, const int64_t* proposals) except -1 nogil
    cdef int64_t publish_key(self, uint32_t number) noexcept nogil
    cdef object scan(
        self, Column times, Column arrivals, tuple names, Codebook codebook, Column given, Py_ssize_t base,
        Py_ssize_t total,
    )
    cdef object take_steps(self)

    # These methods let a copy scan rows ahead of their turn: see `ScanAhead`.
    cdef Scanner copy(self)
    cdef bint behaves_like(self, Scanner other) noexcept
    cdef int skip_ahead(self, Scanner before, Scanner after) except -1
