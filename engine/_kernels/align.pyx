"""The order in which `align` reads the rows of several files."""
import numpy as np

from libc.stdint cimport int64_t, uintptr_t

from engine._kernels.base cimport UNSET, later


cdef inline bint is_before(const int64_t* heads, Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return heads[a] < heads[b] or (heads[a] == heads[b] and a < b)


cdef inline void replay_matches(Py_ssize_t* tree, Py_ssize_t count, const int64_t* heads, Py_ssize_t file) noexcept nogil:
    """`tree` is a tournament: leaf `count + i` is file i or -1, and each node above holds the earlier of two."""
    cdef Py_ssize_t node = (count + file) // 2, left, right
    while node:
        left, right = tree[2 * node], tree[2 * node + 1]
        tree[node] = left if right < 0 or (left >= 0 and is_before(heads, left, right)) else right
        node //= 2


def interleave(list times, int64_t[::1] cursors, Py_ssize_t current, int64_t slack, Py_ssize_t most):
    """The next rows as (files, positions, the current file). It stops after the last row that a file has in memory.

    `times[i]` is None for a finished file, and otherwise has a row at `cursors[i]`, which moves on. A row whose time
    is UNSET goes first, and leaves the current file as it is.
    """
    cdef Py_ssize_t count = len(times), file, taken = 0
    cdef const int64_t[::1] column
    cdef uintptr_t[::1] addresses = np.zeros(count, np.uintp)
    cdef int64_t[::1] lengths = np.zeros(count, np.int64), heads = np.zeros(count, np.int64)
    cdef Py_ssize_t[::1] tree = np.full(2 * count, -1, np.intp), owners = np.empty(most, np.intp)
    cdef int64_t[::1] rows = np.empty(most, np.int64)
    for file in range(count):
        if times[file] is not None:
            column = times[file]
            addresses[file], lengths[file], heads[file] = <uintptr_t>&column[0], len(column), column[cursors[file]]
            tree[count + file] = file
            replay_matches(&tree[0], count, &heads[0], file)
    if current >= 0 and lengths[current] == 0:
        current = -1
    with nogil:
        while taken < most:
            file = tree[1]
            if heads[file] != UNSET:
                if current < 0 or heads[current] > later(heads[file], slack):
                    current = file
                file = current
            owners[taken], rows[taken] = file, cursors[file]
            taken += 1
            cursors[file] += 1
            if cursors[file] == lengths[file]:
                break
            heads[file] = (<const int64_t*>addresses[file])[cursors[file]]
            replay_matches(&tree[0], count, &heads[0], file)
    return np.asarray(owners[:taken]), np.asarray(rows[:taken]), current
