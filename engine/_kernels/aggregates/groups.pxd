# A group is one key's state in one pane or window. Its id indexes `keys` and every accumulator. Ids are allocated in
# ascending order from a bitmap, so groups that are created together are close in memory.
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.aggregates.accumulate cimport Accumulator, RowCount
from engine._kernels.base.arithmetic cimport prefetch_both_ends, trailing_zeros, unlikely
from engine._kernels.base.columns cimport Column, Selection
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.cells cimport Cell, CellWriter
from engine._kernels.keys.text_pool cimport TextPool, copy_to_pool


cpdef enum ReadAs:
    PRESENCE    # only whether each value is null
    WORDS       # integers as they are, floats as doubles
    REALS       # any number as a double
    CELLS
    IDENTITIES  # cells in which NaNs are one value, as are 0.0 and -0.0
    STATES      # see `SavedStates`


# This column counts the values behind each row, and carries the accumulator states built from those values.
cdef class SavedStates(Column):
    cdef public list states     # as `Accumulator.load` takes them


# A lane is one input column, the way it is read, and the accumulators that it updates.
cdef class Lane:
    cdef ReadAs read_as
    cdef readonly tuple accumulators
    # `borrowed` has `width` accumulators. The first `counters` are each a DistinctWordCount.
    cdef void** borrowed
    cdef Py_ssize_t width, counters
    cdef Column column
    cdef Py_ssize_t partner     # another lane whose column is read too, as cells, or -1
    cdef Column partner_column
    cdef RowCount nulls
    cdef bint counts_nulls      # false until a nullable column is bound, since most columns have no nulls
    cdef Usage usage

    cdef int update(self, Selection rows, const uint32_t* groups, const int64_t* times) except -1 nogil


cdef class Groups:
    cdef Usage usage
    cdef Cell* keys             # empty for free ids
    cdef TextPool key_text      # the bytes of the long keys
    cdef uint64_t* vacant       # a bit for each free id
    cdef Py_ssize_t cursor      # the word of `vacant` in use
    cdef Py_ssize_t capacity
    cdef readonly Py_ssize_t live
    # `effort` approximates the bytes emitted, plus those read in merging bags, since the last `take`. It bounds both
    # the memory and the time that a firing uses.
    cdef int64_t effort
    cdef uint64_t* words        # `stride` words for each id, which hold `rows` and then other small accumulators
    cdef size_t stride
    cdef RowCount rows
    cdef tuple lanes
    cdef Py_ssize_t lane_count
    cdef void** borrowed_lanes
    cdef list accumulators      # `rows`, then those of the lanes
    cdef Py_ssize_t accumulator_count
    cdef void** borrowed
    cdef CellWriter key_writer

    cdef int find_vacancy(self) except -1 nogil

    cdef inline uint32_t create(self, const Cell* key) except 0 nogil:
        """Create an empty group and return its id. `key` must not point into `keys`, which may be reallocated."""
        if unlikely(self.vacant[self.cursor] == 0):
            self.find_vacancy()
        cdef uint64_t* word = &self.vacant[self.cursor]
        cdef uint32_t group = 64 * self.cursor + trailing_zeros(word[0])
        copy_to_pool(&self.usage, &self.key_text, &self.keys[group], key)
        word[0] &= word[0] - 1
        self.live += 1
        return group

    cdef inline uint64_t row_count(self, uint32_t group) noexcept nogil:
        return self.words[group * self.stride]

    cdef inline void prefetch_words(self, uint32_t group) noexcept nogil:
        prefetch_both_ends(self.words + group * self.stride, 8 * self.stride)

    # Each of these methods takes at most CHUNK groups.
    cdef int update(self, Selection rows, const uint32_t* groups, const int64_t* times) except -1 nogil
    cdef int merge(self, const uint32_t* targets, const uint32_t* sources, Py_ssize_t count) except -1 nogil
    cdef int copy_result(self, uint32_t target, uint32_t source) except -1 nogil
    cdef int emit(self, const uint32_t* groups, Py_ssize_t count, bint whole) except -1 nogil
    cdef void destroy(self, const uint32_t* groups, Py_ssize_t count) noexcept nogil
    cdef int load(self, const uint32_t* groups, Py_ssize_t count, tuple saved, Py_ssize_t first) except -1

    cdef int merge_states(self, Lane lane, Selection rows, const uint32_t* groups) except -1
    cdef int bind(self, tuple columns) except -1
    cdef int link_counters(self) except -1
    cdef int share_rows(self) except -1
    cdef int reserve(self, Py_ssize_t capacity) except -1 nogil
    cdef int use(self, Accumulator accumulator) except -1
    cdef int count_nulls(self, Lane lane) except -1
    cdef int64_t bytes(self) noexcept nogil
    cdef tuple take(self)
