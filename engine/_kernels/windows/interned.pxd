# Finds a row's group by the id of its interned key, with no hashing. Unlike the group cache, this serves any number of
# keys and lasts from batch to batch, so a key's bytes are read about once for each pane.
#
# Each id remembers its latest group with a stamp of that group's pane. No other pane ever gets that stamp, so nothing
# needs to be cleared when a pane closes.
from libc.stdint cimport UINT32_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from engine._kernels.base.arithmetic cimport CHUNK, ensure, likely, prefetch
from engine._kernels.base.columns cimport Column, Selection
from engine._kernels.base.memory cimport Usage, resize
from engine._kernels.keys.cells cimport Cell, encode_column, slot_hash
from engine._kernels.keys.interning cimport generation_of, prefetch_entry
from engine._kernels.keys.table cimport prefetch_slot
from engine._kernels.windows.nodes cimport Node, Nodes


cdef struct Remembered:
    uint32_t stamp
    uint32_t group


cdef struct InternedGroups:
    Usage usage                 # This is no state: it goes with the reader's interner, which bounds it.
    uint64_t generation
    Remembered* by_id           # indexed by id + 1, and by 0 for null
    size_t capacity
    uint64_t last_stamp
    uint64_t cleared_at         # `by_id` counts stamps from here, and a pane with an earlier one gets a new one
    uint32_t entries[CHUNK]     # each row's index in `by_id`


cdef inline void forget_groups(InternedGroups* cache) noexcept nogil:
    memset(cache.by_id, 0, cache.capacity * sizeof(Remembered))
    cache.cleared_at = cache.last_stamp


cdef inline bint bind_interned(InternedGroups* cache, Column key) except -1:
    """Get ready for a batch with this key, and return whether that is interned."""
    cdef uint64_t generation = generation_of(key)
    cdef size_t needed = key.values.length + 1
    if generation == 0 or key.codes.width != 4:
        return False
    if needed > cache.capacity:
        needed += needed // 8
        cache.by_id = <Remembered*>resize(&cache.usage, cache.by_id, cache.capacity, needed, sizeof(Remembered))
        cache.capacity = needed
    # A batch has under 2**31 rows, and a row needs at most one new stamp.
    if generation != cache.generation or cache.last_stamp - cache.cleared_at > UINT32_MAX // 4:
        cache.generation = generation
        forget_groups(cache)
    return True


cdef inline void load_ids(InternedGroups* cache, Column key, Selection rows) noexcept nogil:
    cdef const uint32_t* ids = <const uint32_t*>key.codes.values
    cdef const uint8_t* validity = key.codes.validity
    cdef int64_t at, base = key.codes.offset + rows.base
    cdef uint32_t entry
    cdef Py_ssize_t i
    for i in range(rows.count):
        at = base + rows.rows[i]
        entry = ids[at] + 1
        if validity != NULL:
            entry &= -<uint32_t>(validity[at >> 3] >> (at & 7) & 1)
        ensure(entry < cache.capacity)
        cache.entries[i] = entry
        prefetch(&cache.by_id[entry])


cdef inline uint32_t stamp_of(InternedGroups* cache, Node* pane) noexcept nogil:
    if pane.stamp <= cache.cleared_at:
        cache.last_stamp += 1
        pane.stamp = cache.last_stamp
    return pane.stamp - cache.cleared_at


cdef inline Py_ssize_t place_interned(
    InternedGroups* cache, Nodes nodes, Node* hot, Node* warm, Column key, Selection rows, const int64_t* times,
    uint32_t* placed, Py_ssize_t i, Py_ssize_t stop,
) except -1 nogil:
    """Assign the rows from i on that are in either of two open panes, and return the first that is not."""
    cdef uint16_t[CHUNK] missed
    cdef int32_t[CHUNK] positions
    cdef uint32_t[CHUNK] hashes
    cdef Cell[CHUNK] keys
    cdef uint32_t hot_stamp = stamp_of(cache, hot), warm_stamp = stamp_of(cache, warm)
    cdef int64_t hot_start = hot.span.start, warm_start = warm.span.start
    cdef uint64_t hot_length = hot.span.end - hot_start, warm_length = warm.span.end - warm_start
    cdef Py_ssize_t j, count = 0
    cdef Remembered known
    cdef bint is_hot
    cdef Node* pane
    while i < stop:
        is_hot = <uint64_t>(times[i] - hot_start) < hot_length
        if not likely(is_hot | (<uint64_t>(times[i] - warm_start) < warm_length)):
            break
        known = cache.by_id[cache.entries[i]]
        placed[i], missed[count] = known.group, i
        count += known.stamp != (hot_stamp if is_hot else warm_stamp)
        i += 1
    if count == 0:
        return i
    for j in range(count):
        positions[j] = rows.rows[missed[j]]
        prefetch_entry(key, cache.entries[missed[j]])
    encode_column(key, Selection(rows.base, &positions[0], count), True, keys)
    for j in range(count):
        pane = hot if <uint64_t>(times[missed[j]] - hot_start) < hot_length else warm
        hashes[j] = slot_hash(&keys[j], nodes.salt)
        prefetch_slot(&pane.members.table, hashes[j])
    for j in range(count):
        pane = hot if <uint64_t>(times[missed[j]] - hot_start) < hot_length else warm
        placed[missed[j]] = nodes.group_of(&pane.members, &keys[j], hashes[j])
        cache.by_id[cache.entries[missed[j]]] = Remembered(hot_stamp if pane == hot else warm_stamp, placed[missed[j]])
    return i
