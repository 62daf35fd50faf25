# Implements an open-addressing hash table from cells to ids. The caller keeps the cells in an array indexed by id.
#
# A slot is 32 bits of hash above a 32-bit id; id 0 is never stored, so an empty slot is 0. A key's home is
# the top bits of its hash, so growing the table reads and writes in order and never touches a key.
from libc.stdint cimport uint32_t, uint64_t

from engine._kernels.base.arithmetic cimport ensure, leading_zeros, likely, prefetch, prefetch_both_ends
from engine._kernels.base.memory cimport Usage, release, resize
from engine._kernels.keys.cells cimport Cell, same


cdef struct Table:
    uint64_t* slots
    uint32_t mask           # the number of slots - 1
    uint32_t shift          # 32 - log2 of the number of slots
    uint32_t count
    uint32_t room           # the count at which it must grow


cdef enum:
    # Up to this many slots, a table stays in the processor's caches: there a mispredicted branch costs more
    # than a sparse table, and prefetching gains nothing.
    CACHED_SLOTS = 1 << 14


cdef inline size_t table_bytes(const Table* table) noexcept nogil:
    return 8 * (<size_t>table.mask + 1)


cdef inline uint64_t* find_slot(const Table* table, const Cell* keys, const Cell* key, uint32_t hashed) noexcept nogil:
    """Return the key's slot, or the empty slot where it would go."""
    cdef uint32_t at = hashed >> table.shift
    cdef uint64_t slot
    while True:
        ensure(at <= table.mask)
        slot = table.slots[at]
        if slot == 0 or likely(slot >> 32 == hashed and same(&keys[<uint32_t>slot], key)):
            return &table.slots[at]
        at = (at + 1) & table.mask


cdef inline void prefetch_slot(const Table* table, uint32_t hashed) noexcept nogil:
    prefetch(&table.slots[hashed >> table.shift])


cdef inline void prefetch_slots(const Table* table, uint32_t hashed) noexcept nogil:
    """Prefetch the three slots that `likelier_id` reads."""
    prefetch_both_ends(&table.slots[hashed >> table.shift], 24)


cdef inline uint32_t likely_id(const Table* table, uint32_t hashed) noexcept nogil:
    """Guess the key's id from its home slot alone, without comparing keys. Return 0 if the hashes differ."""
    cdef uint64_t slot = table.slots[hashed >> table.shift]
    return <uint32_t>slot & -<uint32_t>(slot >> 32 == hashed)


cdef inline uint32_t likelier_id(const Table* table, uint32_t hashed) noexcept nogil:
    """Guess the key's id from its home slot and the next two, for callers whose wrong guesses are costly."""
    cdef uint32_t home = hashed >> table.shift, found = 0, step
    cdef uint64_t slot
    for step in range(3):
        slot = table.slots[(home + step) & table.mask]
        found = max(found, <uint32_t>slot & -<uint32_t>(slot >> 32 == hashed))
    return found


cdef inline void fill_slot(Table* table, uint64_t* slot, uint32_t hashed, uint32_t identity) noexcept nogil:
    ensure(identity != 0 and table.count < table.room)
    slot[0] = <uint64_t>hashed << 32 | identity
    table.count += 1


cdef inline void clear_slot(Table* table, uint64_t* slot) noexcept nogil:
    """Delete an entry by shifting later entries of its run back, so that no tombstones are needed."""
    cdef uint32_t hole = slot - table.slots
    cdef uint32_t at = (hole + 1) & table.mask
    cdef uint32_t home
    while table.slots[at] != 0:
        home = table.slots[at] >> 32 >> table.shift
        if (at - home) & table.mask >= (at - hole) & table.mask:
            table.slots[hole] = table.slots[at]
            hole = at
        at = (at + 1) & table.mask
    table.slots[hole] = 0
    table.count -= 1


cdef inline Table larger_table(const Table* table) noexcept nogil:
    """Return the dimensions of the next larger table, with no slots allocated."""
    cdef uint64_t size = max(8, 2 * (<uint64_t>table.mask + 1))
    return Table(NULL, size - 1, leading_zeros(size) - 31, 0, size // 4 if size <= CACHED_SLOTS else size // 2)


cdef inline void put_slot(Table* table, uint64_t slot) noexcept nogil:
    cdef uint32_t at = slot >> 32 >> table.shift
    while table.slots[at] != 0:
        at = (at + 1) & table.mask
    table.slots[at] = slot


cdef inline void move_slots(const Table* old, Table* empty) noexcept nogil:
    cdef uint64_t i
    if old.count:
        for i in range(<uint64_t>old.mask + 1):
            if old.slots[i] != 0:
                put_slot(empty, old.slots[i])
    empty.count = old.count


cdef inline int grow_table(Usage* usage, Table* table) except -1 nogil:
    cdef Table grown = larger_table(table)
    grown.slots = <uint64_t*>resize(usage, NULL, 0, <size_t>grown.mask + 1, 8)
    move_slots(table, &grown)
    release(usage, table.slots, table_bytes(table))
    table[0] = grown


cdef inline int rename_slots(Usage* usage, Table* table, const uint32_t* new_ids, uint32_t count) except -1 nogil:
    """Replace each id with `new_ids[id]`, dropping those that map to 0. `count` is the number that remain."""
    cdef Table renamed = Table(NULL, 0, 0, 0, 0)
    cdef uint64_t i, slot, kept = 0
    while renamed.room <= count:
        renamed = larger_table(&renamed)
    renamed.slots = <uint64_t*>resize(usage, NULL, 0, <size_t>renamed.mask + 1, 8)
    # Compact the slots first without branching, since whether a slot stays is unpredictable.
    for i in range(<uint64_t>table.mask + 1):
        slot = table.slots[i]
        table.slots[kept] = slot >> 32 << 32 | new_ids[<uint32_t>slot]
        kept += new_ids[<uint32_t>slot] != 0
    for i in range(kept):
        put_slot(&renamed, table.slots[i])
    renamed.count = count
    release(usage, table.slots, table_bytes(table))
    table[0] = renamed


cdef inline void free_table(Usage* usage, Table* table) noexcept nogil:
    release(usage, table.slots, table_bytes(table))
    table[0] = Table(NULL, 0, 0, 0, 0)
