"""Implements every kind of window for per-key watermarks.

A key's windows form a splay tree, as sessions do. A grid window is stored with the bounds of its last pane, and never
merges. Each row carries its key's watermark from before and after it, which fires windows from the front of the tree.
Steps carry the floor, a lower bound on every key's watermark, which drives the timers.

If a batch has a codebook, a cache gives each key's groups for two panes, and the watermark at which the key next needs
attention. A row that stays below it needs no hash and no tree. Where a pane has several windows, its cached group is a
buffer, which is merged into those windows before the first of them fires, and at the end of the batch.
"""
cimport cython
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t

from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, likely, unlikely
from engine._kernels.base.columns cimport Selection
from engine._kernels.base.lateness cimport expires_at, expiry_at
from engine._kernels.base.memory cimport refuse, release, resize
from engine._kernels.base.steps cimport first_step
from engine._kernels.keys.cells cimport Cell, slot_hash
from engine._kernels.keys.codebook cimport Codebook
from engine._kernels.keys.table cimport clear_slot, find_slot
from engine._kernels.windows.grids cimport Grid, Pane
from engine._kernels.windows.operator cimport CHANGELOG, EARLY, FINAL, LATE, ON_TIME, SHOWN
from engine._kernels.windows.sessions cimport SessionOperator
from engine._kernels.windows.trees cimport SessionState, earliest, splay, split


cdef struct CachedPane:
    int64_t start
    uint64_t length     # 0 if this entry is unused
    int64_t first_end   # the end of the pane's first window
    uint32_t group      # the pane's only window, or its buffer
    bint is_buffer


cdef struct CachedKey:
    int64_t deadline    # none of the key's windows fires or expires below this watermark
    CachedPane panes[2]


cdef inline bint covers(const CachedPane* pane, int64_t time) noexcept nogil:
    return <uint64_t>(time - pane.start) < pane.length


cdef inline uint64_t distance_to(const CachedPane* pane, int64_t time) noexcept nogil:
    if pane.length == 0:
        return ~0ULL
    return time - pane.start if time > pane.start else pane.start - time


cdef inline uint32_t first_unfired(const SessionState* windows, uint32_t node) noexcept nogil:
    cdef uint32_t found = 0
    while node:
        if windows[node].fired:
            node = windows[node].right
        else:
            found, node = node, windows[node].left
    return found


@cython.final
cdef class ByKeyOperator(SessionOperator):
    cdef Grid grid              # None for sessions
    cdef Pane pane              # the pane of a recent row
    cdef int64_t* key_marks     # for early firings: each key's watermark, indexed by its earliest window's group
    cdef uint32_t closed[CHUNK]     # windows removed from their trees, to be freed after the next flush
    cdef Py_ssize_t closed_count
    cdef CachedKey* cache       # indexed by code; NULL unless `codebook` is set
    cdef int64_t first_buffer_end   # no buffer has a window that ends before this

    def __init__(self, Grid grid, int64_t gap, int64_t within, *settings):
        self.grid, self.first_buffer_end = grid, END
        SessionOperator.__init__(self, gap, within if grid is None else 1, *settings)

    def __dealloc__(self):
        release(&self.usage, self.key_marks, 0)
        release(&self.usage, self.cache, 0)

    def oldest_open(self):
        bounds = SessionOperator.oldest_open(self)
        return None if bounds is None else (self.start_of(bounds[0], bounds[1]), bounds[1])

    cdef int follow_pool(self) except -1 nogil:
        if self.early:
            self.key_marks = <int64_t*>resize(&self.usage, self.key_marks, self.capacity, self.groups.capacity, 8)
        return SessionOperator.follow_pool(self)

    cdef int bind(self, Codebook codebook, object edges) except -1:
        if self.grid is None:
            return 0
        if edges is not None:
            self.grid.bind(edges)
        # An early firing shows the key's watermark, which every row must therefore store.
        if codebook is not None and not self.early:
            self.cache = <CachedKey*>resize(&self.usage, NULL, 0, codebook.count, sizeof(CachedKey))
            self.codebook = codebook

    cdef int end(self, bint finished) except -1:
        if self.codebook is not None:
            with nogil:
                self.merge_buffers(END)
            release(&self.usage, self.cache, self.codebook.count * sizeof(CachedKey))
            self.cache = NULL
        return SessionOperator.end(self, finished)

    cdef inline int64_t horizon_at(self, int64_t watermark) noexcept nogil:
        """Return the time up to which windows have fired at this watermark."""
        return expiry_at(&self.lateness, watermark) if self.mode == FINAL else watermark

    cdef int64_t start_of(self, int64_t start, int64_t end) noexcept nogil:
        cdef Pane last
        if self.grid is None:
            return start
        self.grid.locate_saved(start, end, &last)
        return self.grid.start_of(end, &last)

    cdef inline int64_t last_pane_start(self, int64_t end) noexcept nogil:
        """Return the start of a window's last pane. A calendar grid knows only the current batch's windows."""
        cdef Pane last
        self.grid.locate(end - 1, &last)
        return last.start

    cdef Py_ssize_t place(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        cdef int64_t due = self.due
        cdef Py_ssize_t i
        if self.marks == NULL:
            refuse("the rows lack their keys' watermarks")
        if self.codebook is not None:
            return self.place_coded(start, stop)
        for i in range(start, stop):
            self.prefetch_rows_after(i)
            self.place_by_key(i, NULL)
            if unlikely(self.due != due or self.is_full()):
                return i + 1
        return stop

    cdef Py_ssize_t place_coded(self, Py_ssize_t i, Py_ssize_t stop) except -1 nogil:
        cdef int64_t due = self.due, last_row = self.rows.base + self.rows.rows[stop - 1]
        cdef Py_ssize_t after = first_step(self.steps, self.next_step, self.step_count, last_row, END, END)
        cdef int64_t highest_floor = self.steps[after - 1].watermark if after > self.next_step else self.watermark
        cdef size_t code
        while True:
            i = self.place_cached(i, stop, highest_floor)
            if i == stop:
                return stop
            code = self.codebook.codes[self.rows.base + self.rows.rows[i]]
            self.keys[i] = self.codebook.cells[code]
            self.hashes[i] = slot_hash(&self.keys[i], self.salt)
            self.place_by_key(i, self.cache + code)
            i += 1
            if self.due != due or self.is_full():
                return i

    cdef Py_ssize_t place_cached(self, Py_ssize_t i, Py_ssize_t stop, int64_t floor) noexcept nogil:
        """Assign rows from the cache, and return the first that is not there or that reaches its key's deadline."""
        cdef const uint16_t* codes = self.codebook.codes + self.rows.base
        cdef const int64_t* marks = self.marks + 2 * self.rows.base
        cdef const int32_t* rows = self.rows.rows
        cdef const int64_t* times = self.times
        cdef const CachedKey* cache = self.cache
        cdef const CachedKey* key
        cdef const CachedPane* pane
        cdef size_t row
        while i < stop:
            row = rows[i]
            key = cache + codes[row]
            pane = &key.panes[covers(&key.panes[1], times[i])]
            if unlikely(not covers(pane, times[i]) or max(marks[2 * row], marks[2 * row + 1], floor) >= key.deadline):
                break
            self.placed[i] = pane.group
            i += 1
        return i

    cdef inline int place_by_key(self, Py_ssize_t i, CachedKey* cached) except -1 nogil:
        """Assign row i through its key's tree, and fire what its watermark makes due. `cached` may be NULL."""
        cdef const int64_t* marks = self.marks + 2 * (self.rows.base + self.rows.rows[i])
        cdef uint64_t* slot = self.slot_of(&self.keys[i], self.hashes[i])
        cdef uint32_t root = <uint32_t>slot[0]
        self.catch_up(i)
        cdef int64_t floor = self.watermark, after = max(marks[1], floor)
        cdef int64_t horizon = self.horizon_at(after)
        cdef int side
        self.placed[i] = 0
        if cached != NULL:
            for side in range(2):
                if cached.panes[side].first_end <= horizon:
                    self.evict(&cached.panes[side], &root, i)
        if likely(marks[0] != END):
            self.set_time(max(marks[0], floor), self.clock)
            # A final grid window that is overdue cannot affect this row, so it can fire afterwards.
            if self.grid is None or self.mode != FINAL:
                root = self.fire_key(root, i)
            if self.grid is None:
                self.keep_root(slot, i, root)
                slot = self.place_in_session(i)
                root = <uint32_t>slot[0]
            else:
                self.place_on_grid(i, &root, cached, horizon)
        self.set_time(after, self.clock)
        root = self.fire_key(root, i + 1)
        self.keep_root(slot, i, root)
        self.set_time(floor, self.clock)
        if cached != NULL and root:
            cached.deadline = self.deadline_of(root)

    cdef inline int64_t deadline_of(self, uint32_t root) noexcept nogil:
        """Return the watermark at which a key's next window fires or expires. `root` must be its earliest window."""
        cdef uint32_t unfired = 0 if self.mode == FINAL else first_unfired(self.sessions, root)
        return min(expires_at(&self.lateness, self.sessions[root].end), self.sessions[unfired].end if unfired else END)

    cdef inline void keep_root(self, uint64_t* slot, Py_ssize_t i, uint32_t root) noexcept nogil:
        """Store row i's key's new root. No key may be looked up between changing a tree and this call."""
        if root:
            self.set_root(slot, self.hashes[i], root)
        elif slot[0]:
            clear_slot(&self.roots, slot)

    cdef inline uint64_t* place_in_session(self, Py_ssize_t i) except NULL nogil:
        self.place_one(i)
        if self.early:
            self.key_marks[self.placed[i]] = self.watermark
        return find_slot(&self.roots, self.groups.keys, &self.keys[i], self.hashes[i])

    cdef inline int place_on_grid(
        self, Py_ssize_t i, uint32_t* root, CachedKey* cached, int64_t horizon
    ) except -1 nogil:
        """Add row i to its windows. Windows that end at or before `horizon` will have fired after this row."""
        cdef int64_t time = self.times[i]
        cdef Pane* pane = &self.pane
        cdef uint32_t group
        if not likely(pane.start <= time < pane.end) and not self.grid.locate(time, pane):
            pane.end = pane.start
            if time < self.expiry:
                return self.drop_late(i)
            self.unassigned += 1
            return 0
        if pane.last_end <= self.expiry:
            return self.drop_late(i)
        if cached != NULL and pane.first_end > horizon:
            return self.place_in_cache(i, root, cached)
        if unlikely(pane.first_end != pane.last_end):
            return self.place_in_windows(i, root)
        group = self.window_of(&self.keys[i], root, pane.first_end)
        if unlikely(self.sessions[group].fired):
            return self.place_late(i, group)
        self.placed[i] = group
        return self.mark_changed(group)

    cdef int place_late(self, Py_ssize_t i, uint32_t group) except -1 nogil:
        self.flush(i)
        self.update_one(i, group)
        return self.fire(&group, 1, LATE)

    cdef int place_in_windows(self, Py_ssize_t i, uint32_t* root) except -1 nogil:
        """Add row i to each live window of `pane`."""
        cdef uint32_t[CHUNK] groups
        cdef int32_t[CHUNK] rows
        cdef int64_t[CHUNK] times
        cdef Pane* pane = &self.pane
        cdef int64_t end = pane.first_end if pane.first_end > self.expiry else self.grid.end_after(pane, self.expiry)
        cdef uint32_t group = self.window_of(&self.keys[i], root, end)
        cdef Py_ssize_t count = 0
        self.partly_late += pane.first_end <= self.expiry
        self.flush(i)
        while True:
            if self.sessions[group].fired:
                self.place_late(i, group)
            else:
                self.mark_changed(group)
                groups[count], rows[count], times[count] = group, self.rows.rows[i], self.times[i]
                count += 1
            if count == CHUNK or count and end == pane.last_end:
                self.groups.update(Selection(self.rows.base, &rows[0], count), groups, times)
                count = 0
            if end == pane.last_end:
                return 0
            end = self.next_end(pane, end)
            group = self.window_after(&self.keys[i], group, end)

    cdef int place_in_cache(self, Py_ssize_t i, uint32_t* root, CachedKey* cached) except -1 nogil:
        """Cache the key's group for `pane`, none of whose windows has fired, and assign row i to it."""
        cdef Pane* pane = &self.pane
        cdef CachedPane* entry = &cached.panes[covers(&cached.panes[1], pane.start)]
        cdef uint32_t group
        if not covers(entry, pane.start):
            entry = &cached.panes[distance_to(&cached.panes[1], pane.start) > distance_to(entry, pane.start)]
            self.evict(entry, root, i)
            # A buffer's first window is opened too, so that the key's deadline and the timers allow for the buffer.
            group = self.window_of(&self.keys[i], root, pane.first_end)
            if pane.first_end != pane.last_end:
                group = self.create(&self.keys[i], pane.start, pane.end)
                self.first_buffer_end = min(self.first_buffer_end, pane.first_end)
            entry[0] = CachedPane(
                pane.start, pane.end - pane.start, pane.first_end, group, pane.first_end != pane.last_end
            )
        self.placed[i] = entry.group

    cdef int evict(self, CachedPane* entry, uint32_t* root, Py_ssize_t placed) except -1 nogil:
        """Empty an entry of the cache. The chunk's first `placed` rows are assigned."""
        if entry.is_buffer:
            self.flush(placed)
            self.merge_buffer(entry, root)
        entry.length = 0

    cdef int merge_buffer(self, CachedPane* entry, uint32_t* root) except -1 nogil:
        """Merge a buffer, whose rows must have been flushed, into the windows of its pane, and free it."""
        cdef uint32_t[CHUNK] targets
        cdef uint32_t[CHUNK] sources
        cdef Cell key = self.groups.keys[entry.group]
        cdef int64_t end = entry.first_end
        cdef uint32_t group = self.window_of(&key, root, end)
        cdef Py_ssize_t count = 0
        cdef Pane pane
        self.grid.locate(entry.start, &pane)
        while True:
            targets[count], sources[count] = group, entry.group
            count += 1
            if count == CHUNK or end == pane.last_end:
                self.groups.merge(targets, sources, count)
                count = 0
            if end == pane.last_end:
                break
            end = self.next_end(&pane, end)
            group = self.window_after(&key, group, end)
        self.groups.destroy(&entry.group, 1)
        entry.is_buffer, entry.length = False, 0

    cdef int merge_buffers(self, int64_t horizon) except -1 nogil:
        """Merge each buffer that has a window which ends at or before `horizon`. All rows must have been flushed."""
        cdef int64_t first_end = END, floor = self.watermark
        cdef CachedPane* entry
        cdef uint64_t* slot
        cdef uint32_t root, hashed
        cdef Py_ssize_t code, side
        if self.cache == NULL or self.first_buffer_end > horizon:
            return 0
        self.watermark = UNSET  # The windows that open here have yet to fire, even if the floor has just passed them.
        for code in range(1, self.codebook.count):
            for side in range(2):
                entry = &self.cache[code].panes[side]
                if entry.is_buffer and entry.first_end > horizon:
                    first_end = min(first_end, entry.first_end)
                elif entry.is_buffer:
                    hashed = slot_hash(&self.codebook.cells[code], self.salt)
                    slot = self.slot_of(&self.codebook.cells[code], hashed)
                    root = <uint32_t>slot[0]
                    self.merge_buffer(entry, &root)
                    self.set_root(slot, hashed, root)
        self.first_buffer_end, self.watermark = first_end, floor

    cdef inline int64_t next_end(self, const Pane* pane, int64_t end) noexcept nogil:
        """Return the end of the pane's next window, without a division where the grid is even."""
        return end + self.grid.step if self.grid.even else self.grid.end_after(pane, end)

    cdef inline uint32_t window_of(self, const Cell* key, uint32_t* root, int64_t end) except 0 nogil:
        """Find or create the key's window with this end. It is then the root or, like most, the root's right child."""
        cdef uint32_t group = root[0], before = 0, rest = 0
        if not group:
            root[0] = self.open_window(key, end)
            return root[0]
        if self.sessions[group].end < end:
            group = self.sessions[group].right
            if not group:
                group = self.open_window(key, end)
                self.sessions[root[0]].right = group
                return group
        if likely(self.sessions[group].end == end):
            return group
        split(self.sessions, root[0], end - 1, end, &before, &rest)
        if rest and self.sessions[rest].end == end:
            group, rest = rest, self.sessions[rest].right
        else:
            group = self.open_window(key, end)
        self.sessions[group].left, self.sessions[group].right, root[0] = before, rest, group
        return group

    cdef inline uint32_t window_after(self, const Cell* key, uint32_t previous, int64_t end) except 0 nogil:
        """Find or create the grid's next window after `previous`, which this method or `window_of` has just returned.

        All later windows lie to the right of `previous`, and the earliest of them becomes its right child.
        """
        cdef uint32_t group = earliest(self.sessions, self.sessions[previous].right), later = group
        self.sessions[previous].right = group
        if not group or self.sessions[group].end != end:
            group = self.open_window(key, end)
            self.sessions[previous].right, self.sessions[group].right = group, later
        return group

    cdef inline uint32_t open_window(self, const Cell* key, int64_t end) except 0 nogil:
        cdef int64_t start = self.pane.start if end == self.pane.end != self.pane.start else self.last_pane_start(end)
        cdef uint32_t group = self.create(key, start, end)
        self.open_windows += 1
        self.sessions[group].fired = self.mode != FINAL and end <= self.watermark
        self.schedule(group)
        if self.early:
            self.key_marks[group] = self.watermark
        return group

    cdef inline int64_t fire_key(self, uint32_t root, Py_ssize_t placed) except -1 nogil:
        """Fire and free a key's due windows, and return the new root. The chunk's first `placed` rows are assigned."""
        cdef uint32_t group
        root = earliest(self.sessions, root)
        if self.mode != FINAL and root and self.sessions[root].end <= self.watermark:
            root = self.fire_passed(root, placed)
        while root and self.sessions[root].end <= self.expiry:
            group, root = root, earliest(self.sessions, self.sessions[root].right)
            self.close(group, placed)
        if self.early:
            self.key_marks[root] = self.watermark
        return root

    cdef uint32_t fire_passed(self, uint32_t root, Py_ssize_t placed) except 0 nogil:
        """Fire the unfired windows that the watermark has passed. Return the earliest window, as the new root."""
        cdef uint32_t group = first_unfired(self.sessions, root)
        cdef int64_t start
        while group and self.sessions[group].end <= self.watermark:
            start = self.sessions[group].start
            root = splay(self.sessions, root, start, start + self.is_edge(start))
            self.flush(placed)
            self.sessions[group].fired = True
            self.fire(&group, 1, ON_TIME)
            group = first_unfired(self.sessions, root)
        return earliest(self.sessions, root)

    cdef inline int close(self, uint32_t group, Py_ssize_t placed) except -1 nogil:
        self.groups.prefetch_words(group)
        self.sessions[group].timer = UNSET
        self.closed[self.closed_count] = group
        self.closed_count += 1
        if self.closed_count < CHUNK:
            return 0
        self.flush(placed)
        return self.free_closed()

    cdef int free_closed(self) except -1 nogil:
        cdef Py_ssize_t at, count = self.closed_count
        if self.mode == FINAL and count:
            self.show(self.closed, count, ON_TIME, 1)
        if self.mode == CHANGELOG:
            for at in range(count):
                self.retract_emitted(self.closed[at], -1)
        self.groups.destroy(self.closed, count)
        self.open_windows, self.closed_count = self.open_windows - count, 0
        return self.rebuild_timers() if count and self.timers.count > 2 * self.capacity else 0

    cdef int end_chunk(self) except -1 nogil:
        self.free_closed()
        return SessionOperator.end_chunk(self)

    cdef bint fire_due(self) except -1 nogil:
        self.free_closed()
        self.merge_buffers(self.horizon_at(self.watermark))
        return SessionOperator.fire_due(self)

    cdef int64_t key_watermark(self, uint32_t group) noexcept nogil:
        """Return the stored watermark of the group's key. It is stale only if the floor has already passed it."""
        cdef Cell* key = &self.groups.keys[group]
        cdef uint32_t node = <uint32_t>find_slot(&self.roots, self.groups.keys, key, slot_hash(key, self.salt))[0]
        while self.sessions[node].left:
            node = self.sessions[node].left
        return self.key_marks[node]

    cdef int fire(self, const uint32_t* groups, Py_ssize_t count, int firing) except -1 nogil:
        cdef int64_t floor = self.watermark
        if firing == EARLY:
            self.set_time(max(floor, self.key_watermark(groups[0])), self.clock)
        SessionOperator.fire(self, groups, count, firing)
        self.set_time(floor, self.clock)

    cdef int show(self, const uint32_t* groups, Py_ssize_t count, int firing, int diff) except -1 nogil:
        cdef int64_t* starts = <int64_t*>self.starts.claim(8 * count)
        cdef int64_t* ends = <int64_t*>self.ends.claim(8 * count)
        cdef Py_ssize_t i
        for i in range(count):
            ends[i] = self.sessions[groups[i]].end
            starts[i] = self.start_of(self.sessions[groups[i]].start, ends[i])
        if self.dumping and self.early:
            for i in range(count):
                self.watermarks.repeat(self.key_watermark(groups[i]), 1)
        return self.emit(groups, count, firing, diff)

    cdef int restore_group(self, uint32_t group, int64_t start, int64_t end, int role) except -1 nogil:
        """Restore a window. Without early firings, its role tells whether its key's watermark has passed it."""
        cdef int64_t floor = self.watermark
        cdef int64_t mark = self.saved_watermark if self.early else end if role == SHOWN else UNSET
        if self.grid is not None and not self.grid.is_window(start, end):
            refuse("a window does not fit the job's grid")
        self.watermark = max(floor, mark)
        SessionOperator.restore_group(self, group, start if self.grid is None else self.last_pane_start(end), end, role)
        self.watermark = floor
        if self.early:
            self.key_marks[group] = mark
