# A chunk whose rows all belong to one group, as in a job with no key, can be reduced by a vector loop.
from libc.stdint cimport uint32_t


cdef inline bint is_one_group(const uint32_t* groups, Py_ssize_t count) noexcept nogil:
    """Return whether there are several rows, all of one group."""
    cdef uint32_t differences = 0
    cdef Py_ssize_t i
    if count < 2 or groups[0] != groups[count - 1] or groups[0] != groups[count // 2]:
        return False
    for i in range(count):
        differences |= groups[i] ^ groups[0]
    return differences == 0
