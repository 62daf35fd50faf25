"""Checks lines of JSON, or a column of JSON texts, and picks the wanted fields out of them.

Arrow's reader fails a whole block on one bad line or one change of type, and does not say which line it was.
The grammar is RFC 8259's, with NaN and the infinities as Python writes them. The text must end with a line end,
which no token can hold, so no scan needs to check its bounds.
"""

import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memchr, memcmp, memcpy

from engine._kernels.base.memory cimport Spool

cdef enum:
    LONGEST_TEXT = (1 << 30) - 1

cpdef enum:
    ABSENT  # The field is missing or null.
    TEXT
    ESCAPED_TEXT
    INTEGER
    FRACTION
    BOOLEAN
    CONTAINER
    MAX_DEPTH = 200

ctypedef const uint8_t* Unread  # A function returns NULL if the text is not valid JSON.


cdef struct Key:
    # A node of the tree of wanted paths. Node 0 is the line's object, and siblings are adjacent.
    int32_t start, length  # These locate the key's name in `Scan.names`.
    int32_t first_child, children
    int32_t slot  # This is -1 if only the key's children are wanted.


cdef struct Field:
    int32_t start, end, kind


cdef struct Scan:
    Unread text, names
    const Key* keys
    Field* fields  # This points to the current row's field in the first slot.
    Py_ssize_t stride  # The number of fields from one slot to the next.
    uint8_t* scratch
    bint has_other_key  # The current row has a key that no path leads to or through.
    bint names_items  # A key such as 0 also names an item of an array.


cdef uint8_t[256] IS_PLAIN = [32 <= code < 128 and chr(code) not in '"\\' for code in range(256)]
cdef uint8_t[256] ESCAPES = [dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t')).get(code, 0) for code in range(256)]
cdef int32_t[256] HEX = ["0123456789abcdef".find(chr(code).lower()) for code in range(256)]


cdef inline bint is_line_end(uint8_t character) noexcept nogil:
    return (character == c'\n') | (character == c'\r')


cdef inline Unread skip_spaces(Unread at) noexcept nogil:
    while at[0] == c' ' or at[0] == c'\t':
        at += 1
    return at


cdef inline Unread skip_digits(Unread at) noexcept nogil:
    """Skip one or more digits, or return NULL if there is none."""
    cdef Unread start = at
    while c'0' <= at[0] <= c'9':
        at += 1
    return at if at > start else NULL


cdef inline Unread skip_word(Unread at, const char* word) noexcept nogil:
    while word[0]:
        if at[0] != <uint8_t>word[0]:
            return NULL
        at, word = at + 1, word + 1
    return at


cdef inline int32_t code_unit(Unread at) noexcept nogil:
    """Return the value of a \\u escape, or -1 if there is none."""
    cdef int32_t value = 0, digit
    if at[0] != c'\\' or at[1] != c'u':
        return -1
    for digit in range(2, 6):
        if HEX[at[digit]] < 0:
            return -1
        value = value * 16 + HEX[at[digit]]
    return value


cdef inline Unread skip_utf8(Unread at) noexcept nogil:
    """Skip one character of several bytes, or return NULL if it is not valid UTF-8."""
    cdef uint8_t lead = at[0]
    cdef uint8_t least = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
    cdef uint8_t most = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
    cdef int length = 2 + (lead >= 0xE0) + (lead >= 0xF0), index
    if not (0xC2 <= lead <= 0xF4 and least <= at[1] <= most):
        return NULL
    for index in range(2, length):
        if at[index] & 0xC0 != 0x80:
            return NULL
    return at + length


cdef inline Unread skip_text(Unread at, int32_t* kind) noexcept nogil:
    kind[0] = TEXT
    at += 1
    while at:
        while IS_PLAIN[at[0]]:
            at += 1
        if at[0] == c'"':
            return at + 1
        if at[0] == c'\\':
            kind[0] = ESCAPED_TEXT
            at = at + 2 if ESCAPES[at[1]] else at + 6 if code_unit(at) >= 0 else NULL
        else:
            at = skip_utf8(at)
    return NULL


cdef inline Unread skip_number(Unread at, int32_t* kind) noexcept nogil:
    kind[0] = FRACTION
    if at[0] == c'N':
        return skip_word(at, "NaN")
    at += at[0] == c'-'
    if at[0] == c'I':
        return skip_word(at, "Infinity")
    cdef Unread whole = at + 1 if at[0] == c'0' else skip_digits(at)
    at = whole
    if at and at[0] == c'.':
        at = skip_digits(at + 1)
    if at and at[0] | 32 == c'e':
        at = skip_digits(at + 1 + (at[1] == c'+' or at[1] == c'-'))
    if at == whole:
        kind[0] = INTEGER
    return at


cdef Py_ssize_t unescape(Unread at, Unread end, uint8_t* out) noexcept nogil:
    """Copy a valid string without its escapes, and return its length. An unpaired surrogate stays escaped."""
    cdef uint8_t* start = out
    cdef int32_t code, low, length, index
    while at < end:
        code = code_unit(at)
        if code & ~0x3FF == 0xD800:
            low = code_unit(at + 6)
            if low & ~0x3FF == 0xDC00:
                code, at = 0x10000 + ((code & 0x3FF) << 10) + (low & 0x3FF), at + 6
        if code >= 0 and code & ~0x7FF != 0xD800:
            length = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
            for index in range(length - 1, 0, -1):
                out[index], code = 0x80 | (code & 0x3F), code >> 6
            out[0] = code if length == 1 else (0xF00 >> length) | code
            at, out = at + 6, out + length
        elif code < 0 and at[0] == c'\\':
            out[0] = ESCAPES[at[1]]
            at, out = at + 2, out + 1
        else:
            out[0] = at[0]
            at, out = at + 1, out + 1
    return out - start


cdef inline const Key* find_key(
    const Scan* scan, const Key* parent, Unread name, Py_ssize_t length, int32_t* next_child
) noexcept nogil:
    """Find a wanted key. The search begins after the last key found, since lines tend to have one key order."""
    cdef const Key* key
    cdef int32_t child = next_child[0]
    for _ in range(parent.children):
        key = scan.keys + parent.first_child + child
        child = child + 1 if child + 1 < parent.children else 0
        if key.length == length and memcmp(scan.names + key.start, name, length) == 0:
            next_child[0] = child
            return key
    return NULL


cdef const Key* find_item(const Scan* scan, const Key* parent, int32_t index) noexcept nogil:
    """Find the wanted key whose name is this index in decimal digits."""
    cdef uint8_t[10] digits
    cdef int32_t length = 0, first_child = 0
    while index or not length:
        length += 1
        digits[10 - length], index = c'0' + index % 10, index // 10
    return find_key(scan, parent, &digits[10 - length], length, &first_child)


cdef Unread scan_container(Scan* scan, Unread at, const Key* key, int depth) noexcept nogil:
    cdef uint8_t closing = at[0] + 2
    cdef Unread name
    cdef const Key* child = NULL
    cdef int32_t kind, next_child = 0, index = 0
    cdef Py_ssize_t length
    if depth > MAX_DEPTH:
        return NULL
    at = skip_spaces(at + 1)
    if at[0] == closing:
        return at + 1
    while True:
        if closing == c'}':
            name = at + 1
            at = skip_text(at, &kind) if at[0] == c'"' else NULL
            if not at:
                return NULL
            if key:
                length = at - 1 - name
                if kind == ESCAPED_TEXT:
                    length, name = unescape(name, at - 1, scan.scratch), scan.scratch
                child = find_key(scan, key, name, length, &next_child)
                scan.has_other_key |= child == NULL and key.slot < 0
            at = skip_spaces(at)
            if at[0] != c':':
                return NULL
            at = skip_spaces(at + 1)
        elif scan.names_items and key and key.children:
            child, index = find_item(scan, key, index), index + 1
        at = scan_value(scan, at, child, depth)
        if not at:
            return NULL
        at = skip_spaces(at)
        if at[0] != c',':
            return at + 1 if at[0] == closing else NULL
        at = skip_spaces(at + 1)


cdef inline Unread scan_value(Scan* scan, Unread at, const Key* key, int depth) noexcept nogil:
    cdef Unread end
    cdef int32_t kind, quotes = at[0] == c'"'
    if quotes:
        end = skip_text(at, &kind)
    elif at[0] == c'{' or at[0] == c'[':
        end, kind = scan_container(scan, at, key, depth + 1), CONTAINER
    elif at[0] == c't' or at[0] == c'f':
        end, kind = skip_word(at, <const char*>"true" if at[0] == c't' else <const char*>"false"), BOOLEAN
    elif at[0] == c'n':
        end, kind = skip_word(at, "null"), ABSENT
    else:
        end = skip_number(at, &kind)
    if end and key and key.slot >= 0:
        scan.fields[key.slot * scan.stride] = (
            Field(at - scan.text + quotes, end - scan.text - quotes, kind) if kind != ABSENT else Field(0, 0, ABSENT)
        )
    return end


cdef inline void clear_row(Scan* scan, Py_ssize_t slots) noexcept nogil:
    cdef Py_ssize_t slot
    for slot in range(slots):
        scan.fields[slot * scan.stride] = Field(0, 0, ABSENT)


cdef Py_ssize_t count_of(uint8_t character, Unread at, Unread end) noexcept nogil:
    cdef Py_ssize_t count = 0
    while True:
        at = <Unread>memchr(at, character, end - at)
        if not at:
            return count
        at, count = at + 1, count + 1


def _tree_of(paths):
    """Return the tree of wanted paths as an array of `Key`, and the bytes of the keys' names."""
    prefixes, keys, names = [()], [], bytearray()
    below = {}
    for path in paths:
        for length in range(len(path)):
            below.setdefault(path[:length], {})[path[:length + 1]] = None
    slots = {path: slot for slot, path in enumerate(paths)}
    for prefix in prefixes:  # The list grows during the loop, so the walk is breadth first.
        name, children = b"".join(prefix[len(prefix) - 1:]), below.get(prefix, ())
        keys.append((len(names), len(name), len(prefixes), len(children), slots.get(prefix, -1)))
        names += name
        prefixes.extend(children)
    return np.array(keys, np.int32), bytes(names)


def find_fields(const uint8_t[::1] text, paths, bint one_row_a_line, bint has_shared_lines=False):
    """Return the start, end and kind of each path's value, as [path, row, 3]; the lines that are no JSON object; and
    the start and end of each object that has other keys besides.

    The paths are distinct tuples of bytes. A bad line is a row with no values, and is listed as its number, its start
    and its end. Blank lines are left out. A line with several objects repeats the call with `has_shared_lines`.
    With `one_row_a_line`, a blank line and a line of several objects are bad lines.
    """
    cdef Py_ssize_t size = text.shape[0], slots = len(paths), rows = 0, bad_rows = 0, wider_rows = 0, capacity
    if not 0 < size <= LONGEST_TEXT or not is_line_end(text[size - 1]):
        raise ValueError("A block must hold from 1 byte to 1 GiB, and end with a line end.")
    cdef Unread first = &text[0], last = first + size, at = first, start
    with nogil:
        capacity = count_of(c'\n', first, last) + count_of(c'\r', first, last)
        if has_shared_lines:
            capacity += count_of(c'{', first, last)
    tree, names = _tree_of(paths)
    all_fields, all_bad = np.empty((max(slots, 1), capacity, 3), np.int32), np.empty((capacity, 3), np.int32)
    all_wider = np.empty((capacity, 2), np.int32)
    cdef int32_t[:, ::1] keys = tree, bad = all_bad, wider = all_wider
    cdef int32_t[:, :, ::1] fields = all_fields
    cdef uint8_t[::1] scratch = np.empty(size, np.uint8)
    cdef Scan scan = Scan(
        first, <bytes>names, <Key*>&keys[0, 0], <Field*>&fields[0, 0, 0], capacity, &scratch[0], False, False
    )
    with nogil:
        while at < last:
            start = skip_word(at, b"\xef\xbb\xbf")  # Files joined end to end keep their byte order marks.
            at = start = skip_spaces(start if start else at)
            if one_row_a_line or not is_line_end(at[0]):
                clear_row(&scan, slots)
                scan.has_other_key = False
                at = scan_container(&scan, at, scan.keys, 1) if at[0] == c'{' else NULL
                if at:
                    wider[wider_rows, 0], wider[wider_rows, 1] = start - first, at - first
                    wider_rows += scan.has_other_key
                    at = skip_spaces(at)
                if at and at[0] == c'{' and not one_row_a_line:
                    if not has_shared_lines:
                        break
                    at -= 1
                elif not at or not is_line_end(at[0]):
                    clear_row(&scan, slots)
                    at = start
                    while not is_line_end(at[0]):
                        at += 1
                    bad[bad_rows, 0], bad[bad_rows, 1], bad[bad_rows, 2] = rows, start - first, at - first
                    bad_rows += 1
                rows += 1
                scan.fields += 1
            at += 1
    if at < last:
        return find_fields(text, paths, False, True)
    return all_fields[:slots, :rows], all_bad[:bad_rows], all_wider[:wider_rows]


def gather_fields(const uint8_t[::1] text, const int32_t[:, ::1] fields):
    """Return one path's values as the offsets and bytes of an Arrow string array. Only strings are unescaped."""
    cdef Py_ssize_t rows = fields.shape[0], row, length, total = 0
    with nogil:
        for row in range(rows):
            total += fields[row, 1] - fields[row, 0]
    all_offsets, all_bytes = np.empty(rows + 1, np.int32), np.empty(total + 1, np.uint8)
    cdef int32_t[::1] offsets = all_offsets
    cdef uint8_t[::1] out = all_bytes
    cdef Unread start
    with nogil:
        total = offsets[0] = 0
        for row in range(rows):
            start, length = &text[fields[row, 0]], fields[row, 1] - fields[row, 0]
            if fields[row, 2] == ESCAPED_TEXT:
                length = unescape(start, start + length, &out[total])
            else:
                memcpy(&out[total], start, length)
            total += length
            offsets[row + 1] = total
    return all_offsets, all_bytes[:total]


def _tree_of_dotted(bytes path):
    """Return a tree of `Key` in which each dot of the path either leads to a child or is part of a key's name."""
    starts = [0, *[at + 1 for at in range(len(path)) if path[at] == c'.'], len(path) + 1]
    parts = len(starts) - 1
    # The keys that begin with one part are siblings, and are the children of every key that ends before that part.
    firsts = np.cumsum([1, *range(parts, 0, -1)]).tolist()
    keys = [(0, 0, 1, parts, -1)]
    for first in range(parts):
        for stop in range(first + 1, parts + 1):
            length = starts[stop] - 1 - starts[first]
            keys.append((starts[first], length, firsts[stop], parts - stop, 0 if stop == parts else -1))
    return np.array(keys, np.int32)


cdef void copy_as_line(Unread text, Py_ssize_t length, uint8_t* line) noexcept nogil:
    """Copy a text and end it with a line end. Its own line ends become tabs, which JSON allows in the same places."""
    cdef Py_ssize_t i
    for i in range(length):
        line[i] = c'\t' if is_line_end(text[i]) else text[i]
    line[length] = c'\n'


cdef Key WHOLE_VALUE = Key(0, 0, 0, 0, 0)


@cython.final
cdef class TextValues:
    """Reads a column of JSON texts, and finds the value at a dotted `path` in each or, for None, each array's items.

    `is_good` tells the rows that could be read, and `is_array` those that hold an array. Row i's values lie between
    `row_ends[i]` and `row_ends[i + 1]`. With a path, every row has one value, which may be null.
    """
    cdef readonly object is_good, is_array, row_ends
    cdef Spool valid, ends, values
    cdef Scan scan
    cdef Field field
    cdef Unread original    # the current text, of which `scan.text` is a copy

    def __init__(self, const int64_t[::1] offsets, const uint8_t[::1] data, const uint8_t[::1] valid, bytes path):
        cdef Py_ssize_t row, length, rows = valid.shape[0]
        cdef bint has_path = path is not None
        lengths = np.diff(offsets)
        if len(lengths) != rows or offsets[0] < 0 or offsets[rows] > data.shape[0] or lengths.min(initial=0) < 0:
            raise ValueError("The offsets do not fit the text.")
        cdef Py_ssize_t longest = min(lengths.max(initial=0), LONGEST_TEXT)
        self.is_good, self.is_array = np.zeros(rows, np.uint8), np.zeros(rows, np.uint8)
        self.row_ends = np.zeros(rows + 1, np.int64)
        self.valid, self.ends, self.values = Spool(), Spool(), Spool()
        cdef uint8_t[::1] is_good = self.is_good, is_array = self.is_array
        cdef int64_t[::1] row_ends = self.row_ends
        cdef uint8_t[::1] line = np.empty(longest + 1, np.uint8), scratch = np.empty(longest + 1, np.uint8)
        path = path or b""
        cdef int32_t[:, ::1] keys = _tree_of_dotted(path)
        self.scan = Scan(&line[0], path, <Key*>&keys[0, 0], &self.field, 0, &scratch[0], False, True)
        self.ends.repeat(0, 1)
        with nogil:
            for row in range(rows):
                length = offsets[row + 1] - offsets[row]
                if valid[row] and 0 < length <= longest:
                    self.original = &data[offsets[row]]
                    copy_as_line(self.original, length, &line[0])
                    is_good[row] = self.scan_text(self.scan.keys if has_path else &WHOLE_VALUE, length)
                if has_path:
                    self.append(self.field if is_good[row] else Field(0, 0, ABSENT))
                elif is_good[row] and self.field.kind != ABSENT:
                    is_good[row] = is_array[row] = self.field.kind == CONTAINER and line[self.field.start] == c'['
                    if is_array[row]:
                        self.append_items(&line[self.field.start])
                row_ends[row + 1] = self.valid.size

    cdef bint scan_text(self, const Key* root, Py_ssize_t length) noexcept nogil:
        """Look for the wanted value, and return whether the current text is one valid JSON value."""
        cdef Unread start = skip_word(self.scan.text, b"\xef\xbb\xbf")
        self.field = Field(0, 0, ABSENT)
        cdef Unread end = scan_value(&self.scan, skip_spaces(start if start else self.scan.text), root, 0)
        return end != NULL and skip_spaces(end) == self.scan.text + length

    cdef int append_items(self, Unread array) except -1 nogil:
        """Append the items of an array that is known to be valid."""
        cdef Unread at = skip_spaces(array + 1)
        while at[0] != c']':
            at = skip_spaces(scan_value(&self.scan, at, &WHOLE_VALUE, 1))
            at = skip_spaces(at + (at[0] == c','))
            self.append(self.field)

    cdef int append(self, Field field) except -1 nogil:
        cdef Py_ssize_t length = field.end - field.start
        cdef uint8_t* out = <uint8_t*>self.values.claim(length)
        if field.kind == ESCAPED_TEXT:
            self.values.size -= length - unescape(self.scan.text + field.start, self.scan.text + field.end, out)
        elif length:
            memcpy(out, self.original + field.start, length)
        self.valid.claim(1)[0] = field.kind != ABSENT
        return self.ends.repeat(self.values.size, 1)

    def take(self):
        """Return a validity byte for each value, and the 64-bit offsets and the bytes of the values."""
        return self.valid.take(), self.ends.take(), self.values.take()
