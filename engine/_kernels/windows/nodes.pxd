# A node maps keys to groups for one span of time: a pane, a block of panes, or a window.
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.aggregates.groups cimport Groups
from engine._kernels.base.arithmetic cimport likely, unlikely
from engine._kernels.base.memory cimport Usage
from engine._kernels.keys.cells cimport Cell
from engine._kernels.keys.table cimport Table, fill_slot, find_slot
from engine._kernels.windows.grids cimport Pane


cdef enum:
    # Level 0 is a pane; level n is the block of the 2**n panes whose indices agree but for their low n bits.
    WINDOW = -1


cdef struct Members:
    Table table
    uint32_t* groups    # in creation order, which is also output order; `table.room` long


cdef struct Node:
    Members members
    Pane span           # a block sets only `index`; a window's `index` is its end
    Node* next          # the next node in its hash bucket
    int level
    int children        # how many of a block's two halves exist
    uint64_t stamp      # see `InternedGroups`


cdef class Nodes:
    cdef Groups groups
    cdef Usage usage
    cdef uint64_t salt
    cdef Node** buckets
    cdef size_t mask
    cdef size_t count
    cdef Members spare  # the table last freed, kept because the next likely needs its size and new pages are slow

    cdef inline Node** bucket(self, int level, int64_t index) noexcept nogil:
        return &self.buckets[(<uint64_t>(index ^ <int64_t>level << 40) * 0x9E3779B97F4A7C15ULL >> 32) & self.mask]

    cdef inline Node* find(self, int level, int64_t index) noexcept nogil:
        cdef Node* node = self.bucket(level, index)[0]
        while node != NULL and (node.span.index != index or node.level != level):
            node = node.next
        return node

    cdef inline uint32_t group_of(self, Members* members, const Cell* key, uint32_t hashed) except 0 nogil:
        """Return the key's group, creating it if the key is new."""
        if unlikely(members.table.count == members.table.room):
            self.grow(members)
        cdef uint64_t* slot = find_slot(&members.table, self.groups.keys, key, hashed)
        if likely(slot[0] != 0):
            return <uint32_t>slot[0]
        cdef uint32_t group = self.groups.create(key)
        members.groups[members.table.count] = group
        fill_slot(&members.table, slot, hashed, group)
        return group

    cdef Node* add(self, int level, Pane span) except NULL nogil
    cdef void link(self, Node* node) noexcept nogil
    cdef void remove(self, Node* node) noexcept nogil
    cdef int grow(self, Members* members) except -1 nogil
    cdef void empty(self, Members* members) noexcept nogil
    # Does `empty` for members whose groups have been destroyed.
    cdef void forget(self, Members* members) noexcept nogil
    # Sets `matches` to the target's group for each source group's key, creating groups as needed.
    cdef int match(self, Members* target, const uint32_t* sources, Py_ssize_t count, uint32_t* matches) except -1 nogil
    cdef int merge(self, Members* target, const Members* source) except -1 nogil


cdef void free_members(Usage* usage, Members* members) noexcept nogil
