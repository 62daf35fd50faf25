"""Keeps a table of groups by key for each span of time."""
cimport cython
from libc.string cimport memcpy, memset

from engine._kernels.base.arithmetic cimport CHUNK
from engine._kernels.base.memory cimport release, resize
from engine._kernels.keys.cells cimport process_salt, slot_hash
from engine._kernels.keys.table cimport (
    CACHED_SLOTS, free_table, grow_table, larger_table, move_slots, prefetch_slot, table_bytes,
)


cdef void free_members(Usage* usage, Members* members) noexcept nogil:
    release(usage, members.groups, 4 * <size_t>members.table.room)
    members.groups = NULL
    free_table(usage, &members.table)


@cython.final
cdef class Nodes:
    def __cinit__(self, Groups groups not None):
        self.groups = groups
        self.salt = process_salt()
        self.buckets = <Node**>resize(&self.usage, NULL, 0, 8, sizeof(Node*))
        self.mask = 7

    def __dealloc__(self):
        cdef Node* node
        cdef size_t i
        if self.buckets == NULL:
            return
        for i in range(self.mask + 1):
            while self.buckets[i] != NULL:
                node = self.buckets[i]
                self.buckets[i] = node.next
                free_members(&self.usage, &node.members)
                release(&self.usage, node, sizeof(Node))
        free_members(&self.usage, &self.spare)
        release(&self.usage, self.buckets, 0)

    cdef Node* add(self, int level, Pane span) except NULL nogil:
        cdef Node** old = self.buckets
        cdef size_t i, size = self.mask + 1
        cdef Node* node
        if 2 * self.count >= size:
            self.buckets = <Node**>resize(&self.usage, NULL, 0, 2 * size, sizeof(Node*))
            self.mask = 2 * size - 1
            for i in range(size):
                while old[i] != NULL:
                    node = old[i]
                    old[i] = node.next
                    self.link(node)
            release(&self.usage, old, size * sizeof(Node*))
        node = <Node*>resize(&self.usage, NULL, 0, 1, sizeof(Node))
        node.level, node.span = level, span
        self.link(node)
        self.count += 1
        return node

    cdef void link(self, Node* node) noexcept nogil:
        cdef Node** bucket = self.bucket(node.level, node.span.index)
        node.next = bucket[0]
        bucket[0] = node

    cdef void remove(self, Node* node) noexcept nogil:
        cdef Node** link = self.bucket(node.level, node.span.index)
        while link[0] != node:
            link = &link[0].next
        link[0] = node.next
        self.empty(&node.members)
        release(&self.usage, node, sizeof(Node))
        self.count -= 1

    cdef int grow(self, Members* members) except -1 nogil:
        # A table takes the spare only if it has enough keys to amortize the cost of clearing it.
        cdef Members old = members[0]
        if old.table.room < self.spare.table.room <= 64 * <uint64_t>old.table.count:
            members[0] = self.spare
            memset(&self.spare, 0, sizeof(Members))
            memset(members.table.slots, 0, table_bytes(&members.table))
            memcpy(members.groups, old.groups, 4 * <size_t>old.table.count)
            move_slots(&old.table, &members.table)
            free_members(&self.usage, &old)
            return 0
        # The list grows first: a failure between the two then leaves it longer than needed, never shorter.
        members.groups = <uint32_t*>resize(&self.usage, old.groups, old.table.room, larger_table(&old.table).room, 4)
        return grow_table(&self.usage, &members.table)

    cdef void empty(self, Members* members) noexcept nogil:
        cdef Py_ssize_t first, count = members.table.count
        for first from 0 <= first < count by CHUNK:
            self.groups.destroy(members.groups + first, min(CHUNK, count - first))
        self.forget(members)

    cdef void forget(self, Members* members) noexcept nogil:
        cdef Py_ssize_t count = members.table.count
        if count >= 16 and 4 * count > members.table.room:
            free_members(&self.usage, &self.spare)
            self.spare = members[0]
            memset(members, 0, sizeof(Members))
        else:
            free_members(&self.usage, members)

    cdef int match(self, Members* target, const uint32_t* sources, Py_ssize_t count, uint32_t* matches) except -1 nogil:
        cdef uint32_t[CHUNK] hashes
        cdef Cell key
        cdef Py_ssize_t i
        for i in range(count):
            hashes[i] = slot_hash(&self.groups.keys[sources[i]], self.salt)
        for i in range(count):
            if target.table.mask >= CACHED_SLOTS and i + 16 < count:
                prefetch_slot(&target.table, hashes[i + 16])
            key = self.groups.keys[sources[i]]
            matches[i] = self.group_of(target, &key, hashes[i])

    cdef int merge(self, Members* target, const Members* source) except -1 nogil:
        cdef uint32_t[CHUNK] matches
        cdef Py_ssize_t first, count, total = source.table.count
        for first from 0 <= first < total by CHUNK:
            count = min(CHUNK, total - first)
            self.match(target, source.groups + first, count, matches)
            self.groups.merge(matches, source.groups + first, count)
