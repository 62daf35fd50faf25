"""Implements every kind of window for per-key watermarks.

A key's windows form a splay tree, as sessions do. A grid window is stored with the bounds of its last pane, and never
merges. Each row carries its key's watermark from before and after it, which fires windows from the front of the tree.
Steps carry the floor, a lower bound on every key's watermark, which drives the timers.
"""
cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.base.arithmetic cimport CHUNK, END, UNSET, likely, unlikely
from engine._kernels.base.memory cimport refuse, release, resize
from engine._kernels.keys.cells cimport Cell, slot_hash
from engine._kernels.keys.codebook cimport Codebook
from engine._kernels.keys.table cimport clear_slot, find_slot
from engine._kernels.windows.grids cimport Grid, Pane
from engine._kernels.windows.operator cimport CHANGELOG, EARLY, FINAL, LATE, ON_TIME, SHOWN
from engine._kernels.windows.sessions cimport SessionOperator
from engine._kernels.windows.trees cimport SessionState, earliest, splay, split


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

    def __init__(self, Grid grid, int64_t gap, int64_t within, *settings):
        self.grid = grid
        SessionOperator.__init__(self, gap, within if grid is None else 1, *settings)

    def __dealloc__(self):
        release(&self.usage, self.key_marks, 0)

    def oldest_open(self):
        bounds = SessionOperator.oldest_open(self)
        return None if bounds is None else (self.start_of(bounds[0], bounds[1]), bounds[1])

    cdef int follow_pool(self) except -1 nogil:
        if self.early:
            self.key_marks = <int64_t*>resize(&self.usage, self.key_marks, self.capacity, self.groups.capacity, 8)
        return SessionOperator.follow_pool(self)

    cdef int bind(self, Codebook codebook, object edges) except -1:
        return 0 if self.grid is None or edges is None else self.grid.bind(edges)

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
        cdef int64_t due = self.due, floor
        cdef const int64_t* marks
        cdef uint64_t* slot
        cdef uint32_t root
        cdef Py_ssize_t i
        if self.marks == NULL:
            refuse("the rows lack their keys' watermarks")
        for i in range(start, stop):
            self.prefetch_rows_after(i)
            self.catch_up(i)
            floor, marks = self.watermark, self.marks + 2 * (self.rows.base + self.rows.rows[i])
            slot, self.placed[i] = self.slot_of(&self.keys[i], self.hashes[i]), 0
            root = <uint32_t>slot[0]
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
                    self.place_on_grid(i, &root)
            self.set_time(max(marks[1], floor), self.clock)
            self.keep_root(slot, i, self.fire_key(root, i + 1))
            self.set_time(floor, self.clock)
            if unlikely(self.due != due or self.is_full()):
                return i + 1
        return stop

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

    cdef inline int place_on_grid(self, Py_ssize_t i, uint32_t* root) except -1 nogil:
        cdef int64_t time = self.times[i], end
        cdef Pane* pane = &self.pane
        if not likely(pane.start <= time < pane.end) and not self.grid.locate(time, pane):
            pane.end = pane.start
            if time < self.expiry:
                return self.drop_late(i)
            self.unassigned += 1
            return 0
        if pane.last_end <= self.expiry:
            return self.drop_late(i)
        self.partly_late += pane.first_end <= self.expiry
        end = pane.first_end if pane.first_end > self.expiry else self.grid.end_after(pane, self.expiry)
        while True:
            self.place_in_window(i, self.window_of(i, root, end), pane.first_end == pane.last_end)
            if end == pane.last_end:
                return 0
            end = self.grid.end_after(pane, end)

    cdef inline uint32_t window_of(self, Py_ssize_t i, uint32_t* root, int64_t end) except 0 nogil:
        """Find or create the key's window with this end. Nearly always it is the root or its right child."""
        cdef uint32_t group = root[0], before = 0, rest = 0
        if not group:
            root[0] = self.open_window(i, end)
            return root[0]
        if self.sessions[group].end < end:
            group = self.sessions[group].right
            if not group:
                group = self.open_window(i, end)
                self.sessions[root[0]].right = group
                return group
        if likely(self.sessions[group].end == end):
            return group
        split(self.sessions, root[0], end - 1, end, &before, &rest)
        if rest and self.sessions[rest].end == end:
            group, rest = rest, self.sessions[rest].right
        else:
            group = self.open_window(i, end)
        self.sessions[group].left, self.sessions[group].right, root[0] = before, rest, group
        return group

    cdef inline uint32_t open_window(self, Py_ssize_t i, int64_t end) except 0 nogil:
        cdef int64_t start = self.pane.start if end == self.pane.end else self.last_pane_start(end)
        cdef uint32_t group = self.create(&self.keys[i], start, end)
        self.open_windows += 1
        self.sessions[group].fired = self.mode != FINAL and end <= self.watermark
        self.schedule(group)
        if self.early:
            self.key_marks[group] = self.watermark
        return group

    cdef inline int place_in_window(self, Py_ssize_t i, uint32_t group, bint is_only) except -1 nogil:
        if likely(is_only and not self.sessions[group].fired):
            self.placed[i] = group
            return self.mark_changed(group)
        self.flush(i)
        self.update_one(i, group)
        return self.fire(&group, 1, LATE) if self.sessions[group].fired else self.mark_changed(group)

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
