"""Decides the order in which `align` reads the rows of several files."""
import numpy as np

from libc.stdint cimport int32_t, int64_t, uintptr_t

from engine._kernels.base.arithmetic cimport UNSET, later


cdef class Interleaver:
    """Chooses the file of each next row, from the times of the rows that are in memory.

    A row whose time is UNSET goes first, and does not change the current file.
    """

    cdef int64_t slack
    cdef Py_ssize_t count, current
    cdef int64_t[::1] heads  # the time of each file's next row
    cdef uintptr_t[::1] cursors, ends  # the address of that time, and the end of the file's loaded times
    cdef list loaded  # keeps that memory alive
    # In this tournament tree, leaf `count + i` is file i, or -1 once it ends. A parent holds its earlier child.
    cdef Py_ssize_t[::1] tree

    def __init__(self, first_times, int64_t slack):
        """Start from each file's first time. A file need not be loaded until `take` asks for it."""
        self.heads = np.array(first_times, np.int64)
        self.slack, self.count, self.current = slack, len(self.heads), -1
        self.cursors, self.ends = np.zeros(self.count, np.uintp), np.zeros(self.count, np.uintp)
        self.loaded = [None] * self.count
        self.tree = np.full(2 * max(self.count, 1), -1, np.intp)
        cdef Py_ssize_t file
        for file in range(self.count):
            self.tree[self.count + file] = file
            self.replay_matches(file)

    cdef inline void replay_matches(self, Py_ssize_t file) noexcept nogil:
        cdef Py_ssize_t* tree = &self.tree[0]
        cdef const int64_t* heads = &self.heads[0]
        cdef Py_ssize_t node = self.count + file, winner = tree[node], rival
        while node > 1:
            rival = tree[node ^ 1]
            if rival >= 0 and (
                winner < 0 or (heads[rival] < heads[winner]) | ((heads[rival] == heads[winner]) & (rival < winner))
            ):
                winner = rival
            node >>= 1
            tree[node] = winner

    def load(self, Py_ssize_t file, const int64_t[::1] times):
        """Supply the times of a file's next rows. An empty array ends the file."""
        if not 0 <= file < self.count:
            raise IndexError(file)
        self.loaded[file] = times
        if times.shape[0]:
            self.cursors[file], self.ends[file] = <uintptr_t>&times[0], <uintptr_t>(&times[0] + times.shape[0])
            self.heads[file] = times[0]
        else:
            self.tree[self.count + file] = -1
            if self.current == file:
                self.current = -1
        self.replay_matches(file)

    def take(self, int32_t[::1] files, int32_t[::1] ranks, int32_t[::1] counts):
        """Fill `files` with each next row's file. Return the row count, and a file that needs `load` or None.

        `counts` is incremented for each row of a file, and `ranks` gets the count before each row.
        """
        if ranks.shape[0] < files.shape[0] or counts.shape[0] < self.count:
            raise ValueError("`ranks` needs an item for each row, and `counts` one for each file.")
        cdef Py_ssize_t file, taken = 0, empty = -1
        with nogil:
            while taken < files.shape[0] and self.tree[1] >= 0:
                file = self.tree[1]
                if self.heads[file] != UNSET:
                    if self.current < 0 or self.heads[self.current] > later(self.heads[file], self.slack):
                        self.current = file
                    file = self.current
                if self.cursors[file] != self.ends[file]:
                    files[taken], ranks[taken] = file, counts[file]
                    counts[file] += 1
                    taken += 1
                    self.cursors[file] += sizeof(int64_t)
                if self.cursors[file] == self.ends[file]:
                    empty = file
                    break
                self.heads[file] = (<const int64_t*>self.cursors[file])[0]
                self.replay_matches(file)
        return taken, None if empty < 0 else empty
