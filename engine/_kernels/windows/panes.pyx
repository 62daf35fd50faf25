"""Implements windows on a grid: tumbling, sliding, cumulative and calendar.

A row updates only its pane. A window is merged from its panes when it closes, which is at its end or, if only final
results are wanted, at its expiry. Aligned blocks of 2, 4, 8... panes are merged once and cached, so a window takes a
logarithmic number of merges. A window that has fired and may fire again is kept exactly as it was last emitted, which
is also what a changelog retracts. An early firing moves every pane into such windows, so panes hold only the rows that
their windows have not yet emitted.
"""
cimport cython
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from engine._kernels.base.arithmetic cimport CHUNK, UNSET, Span, ensure, leading_zeros, likely, trailing_zeros
from engine._kernels.base.columns cimport Column, consecutive, part_of
from engine._kernels.base.far_prefetch cimport FAR_AHEAD, prefetch_far
from engine._kernels.base.heap cimport Heap, free_heap, pop, push, soonest, sort_heap
from engine._kernels.base.lateness cimport expires_at
from engine._kernels.base.memory cimport allocate, refuse, release
from engine._kernels.keys.cells cimport Cell, slot_hash
from engine._kernels.keys.codebook cimport Codebook
from engine._kernels.keys.table cimport CACHED_SLOTS, Table, fill_slot, likely_id
from engine._kernels.windows.combiner cimport Combined
from engine._kernels.windows.grids cimport Grid, Pane
from engine._kernels.windows.group_cache cimport (
    ENTRIES, ROWS_AT_ONCE, GroupCache, cache_group, clear_cache, evict_closed, find_entries,
)
from engine._kernels.windows.interned cimport InternedGroups, bind_interned, load_ids, place_interned
from engine._kernels.windows.nodes cimport WINDOW, Members, Node, Nodes, free_members
from engine._kernels.windows.operator cimport CHANGED, CHANGELOG, EARLY, FINAL, LATE, ON_TIME, SHOWN, Operator


cdef enum:
    MERGED_AT_ONCE = 128    # each needs a temporary group
    PROBES = 4              # see `place_new`


cdef inline Node* top(const Heap* heap) noexcept nogil:
    return <Node*>heap.entries[0].item


cdef inline bint holds(const Node* pane, int64_t time) noexcept nogil:
    return pane != NULL and pane.span.start <= time < pane.span.end


@cython.final
@cython.no_gc_clear
cdef class PaneOperator(Operator):
    cdef Grid grid
    cdef Nodes nodes
    cdef int levels         # the number of levels of blocks
    cdef Py_ssize_t block_groups
    cdef Heap panes         # by start; each has a window that is not closed
    cdef Heap unclosed      # windows that have fired only early, by end
    cdef Heap closed        # windows kept for late rows, by end
    cdef int64_t closed_to  # every window that ends at or before this is closed
    cdef Members pending    # the groups of rows that the window being fired has not yet emitted
    # These fields record the progress of a firing, so that it can resume.
    cdef Node* current      # NULL between windows
    cdef Py_ssize_t emitted     # how many of its groups are done or, in an early firing, how many of `pending`
    cdef bint retracting
    cdef int64_t early_until    # the end of an early firing's latest window; UNSET between early firings
    # These are the panes of the most recent rows. None of their windows is closed.
    cdef Node* hot
    cdef Node* warm
    cdef Py_ssize_t prefetched  # the chunk's rows before this one have had their slots prefetched
    cdef GroupCache cache
    cdef InternedGroups interned
    cdef int64_t late_before    # a row before this time is known to be late

    def __init__(self, Grid grid not None, *settings):
        Operator.__init__(self, *settings)
        self.grid = grid
        self.nodes = Nodes(self.groups)
        self.levels = 63 - leading_zeros(grid.span) if grid.span >= 8 else 0

    def __dealloc__(self):
        free_heap(&self.usage, &self.panes)
        free_heap(&self.usage, &self.unclosed)
        free_heap(&self.usage, &self.closed)
        free_members(&self.usage, &self.pending)
        release(&self.usage, self.cache.groups, 0)
        release(&self.interned.usage, self.interned.by_id, 0)

    def start_at(self, int64_t watermark, int64_t clock):
        Operator.start_at(self, watermark, clock)
        self.closed_to, self.late_before, self.early_until = self.horizon(), UNSET, UNSET

    cdef int64_t count_bytes(self) noexcept nogil:
        return self.usage.bytes + self.groups.bytes() + self.nodes.usage.bytes

    @property
    def open_windows(self):
        return self.count_open()

    cdef Py_ssize_t count_open(self) noexcept nogil:
        return self.groups.live - self.block_groups

    def oldest_open(self):
        """Return the bounds of the next window to close, or None."""
        cdef int64_t end = self.next_to_close()
        if self.unclosed.count and soonest(&self.unclosed) == end:
            return top(&self.unclosed).span.start, end
        return (self.grid.start_of(end, &top(&self.panes).span), end) if self.panes.count else None

    cdef int bind(self, Codebook codebook, object edges) except -1:
        self.codebook, keys = codebook, self.encoder.columns or ()
        self.places_by_id = codebook is None and len(keys) == 1 and bind_interned(&self.interned, keys[0])
        clear_cache(&self.cache)
        if codebook is not None:
            self.cache.codes = codebook.count
            if self.cache.groups == NULL:
                self.cache.groups = <uint32_t*>allocate(&self.usage, 4 * ENTRIES)
                self.cache.groups[0] = 0
        if edges is not None:
            self.grid.forget_before(soonest(&self.panes))
            self.grid.bind(edges)

    cdef int end_chunk(self) except -1 nogil:
        """Reset the cache's counts and the prefetching, which are kept for one chunk of rows."""
        self.cache.misses = self.cache.moves = self.cache.known = self.prefetched = 0

    cdef inline int64_t horizon(self) noexcept nogil:
        """Return the time up to which window ends are due to close."""
        return self.expiry if self.mode == FINAL else self.watermark

    cdef inline int64_t end_after(self, const Pane* pane, int64_t time) noexcept nogil:
        """Return the first end of the pane's windows after `time`, which must be before the last end."""
        return pane.first_end if pane.first_end > time else self.grid.end_after(pane, time)

    cdef int64_t next_to_close(self) noexcept nogil:
        if self.panes.count == 0:
            return soonest(&self.unclosed)
        return min(soonest(&self.unclosed), self.end_after(&top(&self.panes).span, self.closed_to))

    cdef void set_due(self) noexcept nogil:
        cdef int64_t end = self.next_to_close()
        if self.mode == FINAL:
            self.due = expires_at(&self.lateness, end)
        else:
            self.due = min(end, expires_at(&self.lateness, soonest(&self.closed)))

    cdef Py_ssize_t place(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        cdef int64_t due = self.due
        cdef Py_ssize_t i = start
        if self.codebook is not None:
            return self.place_coded(start, stop)
        if self.places_by_id:
            return self.place_by_ids(start, stop)
        while True:
            if self.hot != NULL and self.hot.members.table.count:
                if self.hot.members.table.mask < CACHED_SLOTS:
                    i = self.place_in_hot(i, stop)
                else:
                    i = self.place_in_large(i, stop)
            if i == stop:
                return stop
            self.place_elsewhere(i)
            i += 1
            if self.due != due or self.is_full():
                return i

    cdef inline Py_ssize_t place_in_hot(self, Py_ssize_t i, Py_ssize_t stop) except -1 nogil:
        cdef Members* members = &self.hot.members
        cdef int64_t start = self.hot.span.start
        cdef uint64_t length = self.hot.span.end - start
        cdef const Cell* known
        cdef uint32_t group
        while i < stop and likely(<uint64_t>(self.times[i] - start) < length):
            group = likely_id(&members.table, self.hashes[i])
            known = &self.groups.keys[group]
            if not likely(known.low == self.keys[i].low and known.high == self.keys[i].high):
                group = self.nodes.group_of(members, &self.keys[i], self.hashes[i])
            self.placed[i] = group
            i += 1
        return i

    cdef Py_ssize_t place_in_large(self, Py_ssize_t first, Py_ssize_t stop) except -1 nogil:
        """Do `place_in_hot` for a table that is too large for the caches, so that no branch waits for memory.

        The main loop assigns the keys that are in their home slots, and lists the others, most of which are new.
        """
        cdef uint16_t[CHUNK] others
        cdef Members* members = &self.hot.members
        cdef Table table = members.table
        cdef const Cell* known = self.groups.keys
        cdef int64_t start = self.hot.span.start
        cdef uint64_t length = self.hot.span.end - start
        cdef Py_ssize_t i = first, count = 0
        cdef uint32_t group, hashed
        cdef const uint64_t* home
        cdef const uint32_t* hashes = self.hashes
        cdef const int64_t* times = self.times
        cdef const uint64_t* words = self.groups.words
        cdef size_t stride = self.groups.stride
        cdef Py_ssize_t last = self.rows.count - 1
        while self.prefetched <= min(first + 2 * FAR_AHEAD, last):
            prefetch_far(&table.slots[hashes[self.prefetched] >> table.shift])
            self.prefetched += 1
        while i < stop and likely(<uint64_t>(times[i] - start) < length):
            prefetch_far(&table.slots[hashes[min(i + 2 * FAR_AHEAD, last)] >> table.shift])
            hashed = hashes[min(i + FAR_AHEAD, last)]
            home, group = &table.slots[hashed >> table.shift], likely_id(&table, hashed)
            prefetch_far(home + (PROBES - 1) * ((home[0] != 0) & (group == 0)))
            prefetch_far(&known[group])
            prefetch_far(words + group * stride)
            self.placed[i] = group = likely_id(&table, hashes[i])
            others[count] = i
            count += ((known[group].low ^ self.keys[i].low) | (known[group].high ^ self.keys[i].high)) != 0
            i += 1
        self.prefetched = i + 2 * FAR_AHEAD
        self.place_new(members, others, count)
        return i

    cdef int place_new(self, Members* members, const uint16_t* rows, Py_ssize_t count) except -1 nogil:
        """Assign rows of which most have new keys. Probing a few slots without branching suits those."""
        cdef Table* table = &members.table
        cdef uint64_t* slots
        cdef uint32_t hashed, home, group, empty, matching
        cdef Py_ssize_t i, j, step, reach
        for j in range(count):
            i, hashed = rows[j], self.hashes[rows[j]]
            home = hashed >> table.shift
            slots, empty, matching = table.slots + home, 0, 0
            if likely(home + PROBES - 1 <= table.mask and table.count < table.room):
                reach = slots[0] != 0  # The later slots have been prefetched only if they are needed.
                for step in range(PROBES):
                    empty |= (slots[step * reach] == 0) << step
                    matching |= slots[step * reach] >> 32 == hashed
            if likely((empty != 0) & (matching == 0)):
                members.groups[table.count] = group = self.groups.create(&self.keys[i])
                fill_slot(table, slots + trailing_zeros(empty), hashed, group)
            else:
                group = self.nodes.group_of(members, &self.keys[i], hashed)
            self.placed[i] = group

    cdef Py_ssize_t place_by_ids(self, Py_ssize_t i, Py_ssize_t stop) except -1 nogil:
        cdef void* key = self.encoder.borrowed[0]
        cdef int64_t due = self.due
        if i == 0:
            load_ids(&self.interned, <Column>key, self.rows)
        while i < stop:
            if holds(self.warm, self.times[i]):
                self.hot, self.warm = self.warm, self.hot
            if holds(self.hot, self.times[i]):
                i = place_interned(
                    &self.interned, self.nodes, self.hot, self.hot if self.warm == NULL else self.warm, <Column>key,
                    self.rows, self.times, self.placed, i, stop,
                )
                continue
            self.encoder.encode(part_of(self.rows, i, i + 1), &self.keys[i])
            self.hashes[i] = slot_hash(&self.keys[i], self.salt)
            self.place_elsewhere(i)
            i += 1
            if self.due != due or self.is_full():
                break
        return i

    cdef Py_ssize_t place_coded(self, Py_ssize_t i, Py_ssize_t stop) except -1 nogil:
        """Assign rows by their key codes, using the group cache where possible."""
        cdef int64_t due = self.due
        while i < stop:
            if i >= self.cache.known:
                self.find_next_entries(i)
            i = self.place_cached(i, min(stop, self.cache.known))
            if i == stop or i == self.cache.known:
                continue
            if self.times[i] < self.late_before:
                i = self.place_cached_or_drop(i, min(stop, self.cache.known))
                continue
            self.place_by_key(i, self.codebook.codes[self.rows.base + self.rows.rows[i]])
            i += 1
            if self.due != due or self.is_full():
                break
        return i

    cdef inline Py_ssize_t place_cached(self, Py_ssize_t i, Py_ssize_t stop) noexcept nogil:
        cdef const uint32_t* groups = self.cache.groups
        cdef uint32_t group
        while i < stop:
            group = groups[self.cache.entries[i]]
            if not likely(group != 0):
                break
            self.placed[i] = group
            i += 1
        return i

    cdef Py_ssize_t place_cached_or_drop(self, Py_ssize_t i, Py_ssize_t stop) except -1 nogil:
        """Do `place_cached`, and also drop the rows known to be late, without branching on lateness."""
        cdef uint16_t[ROWS_AT_ONCE] late
        cdef const uint32_t* groups = self.cache.groups
        cdef int64_t late_before = self.late_before
        cdef Py_ssize_t count = 0
        cdef uint32_t group
        cdef bint is_late
        while i < stop:
            group, is_late = groups[self.cache.entries[i]], self.times[i] < late_before
            if not likely(group + is_late):
                break
            self.placed[i], late[count] = group, i
            count += is_late
            i += 1
        self.drop_late_rows(late, count)
        return i

    cdef void find_next_entries(self, Py_ssize_t first) noexcept nogil:
        """Look up a block of rows from `first` on in the cache of entries, by their keys' codes."""
        cdef uint16_t[ROWS_AT_ONCE] picked
        cdef const uint16_t* codes = self.codebook.codes + self.rows.base
        cdef Py_ssize_t i, count = min(ROWS_AT_ONCE, self.rows.count - first)
        if self.rows.rows == consecutive():
            codes += first
        else:
            for i in range(count):
                picked[i] = codes[self.rows.rows[first + i]]
            codes = picked
        find_entries(&self.cache, first, count, self.times + first, codes)

    cdef int place_by_key(self, Py_ssize_t i, size_t code) except -1 nogil:
        cdef int64_t time = self.times[i]
        cdef Node* node = self.hot
        self.keys[i] = self.codebook.cells[code]
        self.hashes[i] = slot_hash(&self.keys[i], self.salt)
        if holds(node, time):
            self.placed[i] = self.nodes.group_of(&node.members, &self.keys[i], self.hashes[i])
        else:
            self.place_elsewhere(i)
            node = self.hot if holds(self.hot, time) else self.warm
        if holds(node, time):
            cache_group(
                &self.cache, Span(node.span.start, node.span.end - node.span.start), self.grid.even, code,
                self.placed[i],
            )

    cdef int place_elsewhere(self, Py_ssize_t i) except -1 nogil:
        cdef Node* node = self.warm
        cdef Pane pane
        if holds(node, self.times[i]):
            self.hot, self.warm = node, self.hot
        else:
            if not self.grid.locate(self.times[i], &pane):
                return self.drop_row(i)
            node = self.nodes.find(0, pane.index)
            if node == NULL or pane.first_end <= self.closed_to:
                self.catch_up(i)
                self.closed_to = self.horizon()
                if pane.first_end <= self.closed_to:
                    return self.place_late(i, &pane)
                node = self.open_pane(&pane)
            self.warm = node
        self.placed[i] = self.nodes.group_of(&node.members, &self.keys[i], self.hashes[i])

    cdef int drop_row(self, Py_ssize_t i) except -1 nogil:
        """Count row i, which has no live window, as late or as unassigned."""
        self.catch_up(i)
        self.placed[i] = 0
        if self.times[i] < self.expiry:
            return self.drop_late(i)
        self.unassigned += 1

    cdef int place_late(self, Py_ssize_t i, const Pane* pane) except -1 nogil:
        """Assign a row that has at least one closed window, and emit a late firing for each that has not expired."""
        cdef int64_t end = self.expiry
        cdef Node* node
        cdef uint32_t group
        cdef int level
        if pane.last_end <= end:
            self.late_before = max(self.late_before, pane.end)
            return self.drop_row(i)
        self.partly_late += pane.first_end <= end
        self.placed[i] = 0
        if pane.last_end > self.closed_to:
            self.placed[i] = self.nodes.group_of(&self.open_pane(pane).members, &self.keys[i], self.hashes[i])
            for level in range(1, self.levels + 1):
                node = self.nodes.find(level, pane.index >> level)
                if node.members.table.count:
                    group = self.nodes.group_of(&node.members, &self.keys[i], self.hashes[i])
                    self.block_groups += self.groups.row_count(group) == 0
                    self.update_one(i, group)
        while end < pane.last_end and self.end_after(pane, end) <= self.closed_to:
            end = self.end_after(pane, end)
            node = self.open_window(self.grid.start_of(end, pane), end, &self.closed)
            group = self.nodes.group_of(&node.members, &self.keys[i], self.hashes[i])
            if self.mode == CHANGELOG and self.groups.row_count(group):
                self.show(node.span.start, end, &group, 1, LATE, -1)
            self.update_one(i, group)
            self.show(node.span.start, end, &group, 1, LATE, 1)

    cdef int merge_combined(self, Combined combined, const uint16_t* owners, uint16_t shard) except -1 nogil:
        cdef uint32_t[MERGED_AT_ONCE] targets
        cdef uint32_t[MERGED_AT_ONCE] entries
        cdef const Cell* key
        cdef Node* node = NULL
        cdef Pane pane
        cdef Py_ssize_t entry, count = 0
        self.closed_to = self.horizon()
        for entry in range(combined.count):
            if owners != NULL and owners[combined.codes[entry]] != shard:
                continue
            if not holds(node, combined.starts[entry]):
                self.grid.locate(combined.starts[entry], &pane)
                ensure(pane.first_end > self.closed_to)
                node = self.open_pane(&pane)
            key = &combined.codebook.cells[combined.codes[entry]]
            targets[count], entries[count] = self.nodes.group_of(&node.members, key, slot_hash(key, self.salt)), entry
            count += 1
            if count == MERGED_AT_ONCE:
                combined.merge_into(self.groups, targets, entries, count)
                count = 0
        return combined.merge_into(self.groups, targets, entries, count)

    cdef Node* open_pane(self, const Pane* pane) except NULL nogil:
        cdef Node* node = self.nodes.find(0, pane.index)
        cdef Node* block
        cdef int level
        if node != NULL:
            return node
        node = self.nodes.add(0, pane[0])
        push(&self.usage, &self.panes, pane.start, <uint64_t>node)
        # A block exists, merged or not, only while it contains a pane, so that gaps in time cost nothing.
        for level in range(1, self.levels + 1):
            block = self.nodes.find(level, pane.index >> level)
            if block == NULL:
                block = self.nodes.add(level, Pane(pane.index >> level, 0, 0, 0, 0))
            block.children += 1
            if block.children > 1:
                break
        self.set_due()
        return node

    cdef void drop_oldest_pane(self) noexcept nogil:
        cdef Node* node = <Node*>pop(&self.panes)
        cdef int64_t index = node.span.index
        cdef bint child_gone = True
        cdef int level
        self.nodes.remove(node)
        for level in range(1, self.levels + 1):
            node = self.nodes.find(level, index >> level)
            self.block_groups -= node.members.table.count
            self.nodes.empty(&node.members)
            node.children -= child_gone
            child_gone = node.children == 0
            if child_gone:
                self.nodes.remove(node)

    cdef Node* open_window(self, int64_t start, int64_t end, Heap* heap) except NULL nogil:
        cdef Node* node = self.nodes.find(WINDOW, end)
        if node == NULL:
            node = self.nodes.add(WINDOW, Pane(end, start, end, end, end))
            push(&self.usage, heap, end, <uint64_t>node)
            self.set_due()
        return node

    cdef int merge_block(self, Members* target, int level, int64_t index) except -1 nogil:
        cdef Node* node = self.nodes.find(level, index)
        if node == NULL:
            return 0
        if level and node.members.table.count == 0:
            if node.children == 2:
                self.merge_block(&node.members, level - 1, 2 * index)
                self.merge_block(&node.members, level - 1, 2 * index + 1)
                self.block_groups += node.members.table.count
            else:
                self.merge_block(target, level - 1, 2 * index)
                return self.merge_block(target, level - 1, 2 * index + 1)
        return self.nodes.merge(target, &node.members)

    cdef int64_t merge_panes(self, int64_t end) except? -1 nogil:
        """Merge a window's panes into `pending`, drop those that no later window needs, and return its start."""
        cdef Node* oldest = top(&self.panes)
        cdef int64_t start = self.grid.start_of(end, &oldest.span)
        cdef Pane first, last
        cdef int level
        if self.grid.span == 1:
            self.pending = oldest.members
            memset(&oldest.members, 0, sizeof(Members))
        else:
            self.grid.locate(start, &first)
            self.grid.locate(end - 1, &last)
            while first.index <= last.index:
                level = min(
                    trailing_zeros(first.index | 1LL << self.levels), 63 - leading_zeros(last.index - first.index + 1)
                )
                self.merge_block(&self.pending, level, first.index >> level)
                first.index += 1LL << level
        while self.panes.count and top(&self.panes).span.last_end <= end:
            self.drop_oldest_pane()
        return start

    cdef int show(
        self, int64_t start, int64_t end, const uint32_t* groups, Py_ssize_t total, int firing, int diff
    ) except -1 nogil:
        """Write an output row for each group of one window, with `diff` 1 for a result and -1 for a retraction."""
        cdef Py_ssize_t first, count
        for first from 0 <= first < total by CHUNK:
            count = min(CHUNK, total - first)
            self.starts.repeat(start, count)
            self.ends.repeat(end, count)
            self.emit(groups + first, count, firing, diff)

    cdef int show_all(self, Node* node, int firing, int diff) except -1 nogil:
        return self.show(node.span.start, node.span.end, node.members.groups, node.members.table.count, firing, diff)

    cdef int begin_closing(self, int64_t end) except -1 nogil:
        """Start the on-time firing of the window that ends at `end`. A changelog first retracts its early firings."""
        cdef int64_t start = 0
        if self.panes.count and self.end_after(&top(&self.panes).span, self.closed_to) == end:
            start = self.merge_panes(end)
        self.closed_to = end
        if self.unclosed.count and soonest(&self.unclosed) == end:
            self.current, self.retracting = <Node*>pop(&self.unclosed), self.mode == CHANGELOG
            return 0 if self.retracting else self.merge_pending()
        self.current = self.nodes.add(WINDOW, Pane(end, start, end, end, end))
        self.current.members = self.pending
        memset(&self.pending, 0, sizeof(Members))

    cdef int merge_pending(self) except -1 nogil:
        """Move the pending members into the current window."""
        self.nodes.merge(&self.current.members, &self.pending)
        self.nodes.empty(&self.pending)

    cdef int close_chunk(self) except -1 nogil:
        cdef Node* window = self.current
        cdef Py_ssize_t count = min(CHUNK, window.members.table.count - self.emitted)
        cdef int diff = -1 if self.retracting else 1
        self.show(window.span.start, window.span.end, window.members.groups + self.emitted, count, ON_TIME, diff)
        cdef bint expires = window.span.end <= self.expiry and not self.retracting
        if expires:  # The groups are freed while they are still in the cache.
            self.groups.destroy(window.members.groups + self.emitted, count)
        self.emitted += count
        if self.emitted < window.members.table.count:
            return 0
        self.emitted = 0
        if self.retracting:
            self.retracting = False
            return self.merge_pending()
        self.current = NULL
        if not expires:
            return push(&self.usage, &self.closed, window.span.end, <uint64_t>window)
        self.nodes.forget(&window.members)
        self.nodes.remove(window)

    cdef bint fire_due(self) except -1 nogil:
        self.hot = self.warm = NULL
        evict_closed(&self.cache, self.horizon())
        while self.closed.count and soonest(&self.closed) <= self.expiry:
            self.nodes.remove(<Node*>pop(&self.closed))
        while self.current != NULL or self.panes.count + self.unclosed.count and self.next_to_close() <= self.horizon():
            if self.is_full():
                return False
            if self.current == NULL:
                self.begin_closing(self.next_to_close())
            self.close_chunk()
        self.closed_to = self.horizon()
        self.set_due()
        return True

    cdef int fire_chunk_early(self) except -1 nogil:
        cdef uint32_t[CHUNK] matches
        cdef uint32_t[CHUNK] replaced
        cdef Node* window = self.current
        cdef const uint32_t* pending = self.pending.groups + self.emitted
        cdef Py_ssize_t i, kept = 0, count = min(CHUNK, self.pending.table.count - self.emitted)
        self.nodes.match(&window.members, pending, count, matches)
        if self.mode == CHANGELOG:
            for i in range(count):
                replaced[kept] = matches[i]
                kept += self.groups.row_count(matches[i]) != 0
        self.show(window.span.start, window.span.end, replaced, kept, EARLY, -1)
        self.groups.merge(matches, pending, count)
        self.show(window.span.start, window.span.end, matches, count, EARLY, 1)
        self.emitted += count
        if self.emitted == self.pending.table.count:
            self.current, self.emitted = NULL, 0
            self.nodes.empty(&self.pending)

    cdef bint fire_early(self) except -1 nogil:
        self.hot = self.warm = NULL
        clear_cache(&self.cache)
        while self.current != NULL or self.panes.count:
            if self.is_full():
                return False
            if self.current == NULL:
                self.early_until = self.end_after(&top(&self.panes).span, max(self.early_until, self.watermark))
                self.current = self.open_window(self.merge_panes(self.early_until), self.early_until, &self.unclosed)
            self.fire_chunk_early()
        self.early_until = UNSET
        self.set_due()
        return True

    cdef int emit_state(self) except -1 nogil:
        """Emit the state in time order, so that consecutive checkpoints differ little."""
        cdef Py_ssize_t i
        sort_heap(&self.panes)
        sort_heap(&self.unclosed)
        sort_heap(&self.closed)
        for i in range(self.panes.count):
            self.show_all(<Node*>self.panes.entries[i].item, CHANGED, 1)
        for i in range(self.unclosed.count):
            self.show_all(<Node*>self.unclosed.entries[i].item, SHOWN, 1)
        for i in range(self.closed.count):
            self.show_all(<Node*>self.closed.entries[i].item, SHOWN, 1)

    cdef int restore_group(self, uint32_t group, int64_t start, int64_t end, int role) except -1 nogil:
        cdef Cell key = self.groups.keys[group]
        cdef Node* node
        cdef Pane pane
        cdef int level
        self.closed_to = self.horizon()
        if role == CHANGED and self.grid.locate_saved(start, end, &pane) and pane.last_end > self.closed_to:
            node = self.open_pane(&pane)
            for level in range(1, self.levels + 1):
                self.block_groups -= self.nodes.find(level, pane.index >> level).members.table.count
                self.nodes.empty(&self.nodes.find(level, pane.index >> level).members)
        elif role == SHOWN and self.mode != FINAL and self.grid.is_window(start, end) and end > self.expiry:
            node = self.open_window(start, end, &self.closed if end <= self.closed_to else &self.unclosed)
        else:
            return refuse("a window does not fit the job's grid or the watermark")
        cdef uint32_t target = self.nodes.group_of(&node.members, &key, slot_hash(&key, self.salt))
        self.groups.merge(&target, &group, 1)
        self.groups.destroy(&group, 1)
