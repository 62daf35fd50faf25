"""Rewrites JSON of any layout as JSON Lines, one block at a time. The reader of the lines validates them.

A damaged row is ended where the damage shows, so the rows after it are kept. JSON libraries stop at such a row.
"""
cimport cython
from libc.stdint cimport uint8_t
from libc.string cimport memcmp

import numpy as np

cdef enum:
    DEEPEST = 256
    LONGEST_PATH = 2048


@cython.final
cdef class RowSplitter:
    """`paths` are spellings of the dotted path to the rows. If there are none, the rows are at the top level."""
    cdef list paths
    cdef readonly bint found
    cdef Py_ssize_t depth
    cdef uint8_t[DEEPEST] brackets
    cdef bint in_string, escaped
    cdef uint8_t last               # The last byte that was neither in a string nor a space.
    cdef bint line_began
    cdef Py_ssize_t list_depth      # The depth inside the list of rows, or -1.
    cdef Py_ssize_t row_depth       # The depth just outside the row that is being copied, or -1.
    # Outside rows, `path` is the dotted path to the current key, and `path_starts` its length at each open bracket.
    cdef uint8_t[LONGEST_PATH] path
    cdef Py_ssize_t[DEEPEST] path_starts
    cdef Py_ssize_t path_length
    cdef bint in_key, at_rows
    cdef const uint8_t* wanted[2]
    cdef Py_ssize_t[2] wanted_lengths
    cdef bint has_path
    cdef uint8_t* out

    def __cinit__(self, list paths not None):
        cdef int number
        self.paths, self.has_path, self.list_depth, self.row_depth = paths[:], bool(paths), -1, -1
        for number in range(2 if paths else 0):
            spelled = self.paths[number % len(paths)]
            self.wanted[number], self.wanted_lengths[number] = <bytes?>spelled, len(spelled)

    @property
    def open_brackets(self):
        """The number of brackets that are open outside the current row."""
        return self.depth if self.row_depth < 0 else self.row_depth

    def feed(self, const uint8_t[::1] text):
        all_lines = np.empty(2 * text.shape[0] + 1, np.uint8)
        cdef uint8_t[::1] lines = all_lines
        cdef Py_ssize_t at
        self.out = &lines[0]
        with nogil:
            for at in range(text.shape[0]):
                if self.row_depth >= 0:
                    self.copy(text[at])
                else:
                    self.seek(text[at])
        return all_lines[:self.out - &lines[0]].tobytes()

    cdef inline void put(self, uint8_t byte) noexcept nogil:
        self.out[0] = byte
        self.out += 1

    cdef inline void open(self, uint8_t bracket) noexcept nogil:
        if self.depth < DEEPEST:
            self.brackets[self.depth], self.path_starts[self.depth] = bracket, self.path_length
        self.depth += 1

    cdef inline bint is_in(self, uint8_t bracket) noexcept nogil:
        return 0 < self.depth <= DEEPEST and self.brackets[self.depth - 1] == bracket

    cdef inline void scan_string(self, uint8_t byte) noexcept nogil:
        self.in_string = self.escaped or byte != c'"'
        self.escaped = not self.escaped and byte == c'\\'

    cdef inline void end_row(self) noexcept nogil:
        self.put(c'\n')
        self.depth, self.row_depth, self.in_string, self.escaped = self.row_depth, -1, False, False

    cdef inline void copy(self, uint8_t byte) noexcept nogil:
        cdef bint is_line_end = byte == c'\n' or byte == c'\r'
        cdef bint is_bare = self.depth == self.row_depth
        if self.in_string and not is_line_end:
            self.put(byte)
            self.scan_string(byte)
        elif is_line_end and (self.in_string or is_bare):
            self.end_row()
        elif byte <= c' ':
            if not self.line_began or byte not in b" \t":
                self.put(c' ' if is_line_end else byte)
            self.line_began |= is_line_end
        elif self.begins_another(byte) or (is_bare and self.depth and byte in b",]}"):
            self.end_row()
            self.seek(byte)
        else:
            self.put(byte)
            self.last, self.in_string, self.line_began = byte, byte == c'"', False
            if byte == c'{' or byte == c'[':
                self.open(byte)
            elif (byte == c'}' or byte == c']') and not is_bare:
                self.depth -= 1
                if self.depth == self.row_depth:
                    self.end_row()

    cdef inline bint begins_another(self, uint8_t byte) noexcept nogil:
        """Return whether an object begins where JSON allows none, which means that the current row was cut short."""
        return byte == c'{' and self.row_depth < self.depth <= DEEPEST and self.last != c':' and not (
            self.is_in(c'[') and self.last in b"[,"
        )

    cdef void seek(self, uint8_t byte) noexcept nogil:
        if self.in_string:
            self.scan_string(byte)
            if self.in_string and self.in_key:
                self.extend_path(byte)
        elif byte <= c' ' or (byte > 127 and not self.depth and byte in b"\xef\xbb\xbf"):
            pass
        elif byte == c',':
            self.last = byte
        elif self.depth == self.list_depth:
            if byte == c']':
                self.depth, self.list_depth = self.depth - 1, -1
            else:
                self.begin_row(byte)
        elif (self.at_rows if self.has_path else True) and byte == c'[':
            self.open(byte)
            self.list_depth, self.found, self.at_rows = self.depth, True, False
        elif not self.has_path or (self.at_rows and byte == c'{') or (not self.depth and byte not in b"[{"):
            self.found, self.at_rows = self.found or self.at_rows, False
            self.begin_row(byte)
        else:
            self.track_path(byte)

    cdef inline void begin_row(self, uint8_t byte) noexcept nogil:
        self.row_depth, self.last, self.in_string, self.line_began = self.depth, byte, byte == c'"', False
        self.put(byte)
        if byte == c'{' or byte == c'[':
            self.open(byte)

    cdef inline void extend_path(self, uint8_t byte) noexcept nogil:
        if self.path_length < LONGEST_PATH:
            self.path[self.path_length] = byte
            self.path_length += 1

    cdef inline bint is_wanted(self, int number) noexcept nogil:
        cdef Py_ssize_t length = self.wanted_lengths[number]
        return self.path_length == length and memcmp(self.path, self.wanted[number], length) == 0

    cdef void track_path(self, uint8_t byte) noexcept nogil:
        self.found |= self.at_rows and byte == c'n'  # A null list has no rows.
        self.at_rows = byte == c':' and self.is_in(c'{') and (self.is_wanted(0) or self.is_wanted(1))
        if byte == c'"':
            self.in_string, self.in_key = True, self.is_in(c'{') and self.last != c':'
            if self.in_key:
                self.path_length = self.path_starts[self.depth - 1]
                if self.path_length:
                    self.extend_path(c'.')
        elif byte == c'{' or byte == c'[':
            self.open(byte)
        elif byte == c'}' or byte == c']':
            self.depth -= 1
            if self.depth < DEEPEST:
                self.path_length = self.path_starts[self.depth]
        self.last = byte
