# sessions.pyx explains the design. The per-key operator shares these declarations.
cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine._kernels.base.arithmetic cimport LOOKAHEAD, UNSET, next_multiple, prefetch, prefetch_both_ends, unlikely
from engine._kernels.base.heap cimport Entry, Heap, push
from engine._kernels.base.lateness cimport expires_at
from engine._kernels.base.wheel cimport Wheel, add_timer
from engine._kernels.keys.cells cimport Cell
from engine._kernels.keys.table cimport Table, fill_slot, find_slot, grow_table, likelier_id, prefetch_slots
from engine._kernels.windows.operator cimport CHANGED, FINAL, SHOWN, Operator
from engine._kernels.windows.trees cimport SessionState


cdef class SessionOperator(Operator):
    cdef int64_t gap            # 0 if each row has its own gap
    cdef int64_t within         # sessions end at multiples of this period; 0 for no limit
    cdef SessionState* sessions     # by group
    cdef Py_ssize_t capacity
    cdef readonly Py_ssize_t open_windows
    cdef Table roots
    cdef Wheel timers           # an entry that disagrees with its session's `timer` is stale, and is skipped
    cdef Heap changes           # the sessions marked `changed`, and stale entries
    cdef bint midway_early      # `changes` holds the rest of an early firing, in order

    # Grows the arrays that are indexed by group to the capacity of `groups`.
    cdef int follow_pool(self) except -1 nogil
    cdef int place_one(self, Py_ssize_t i) except -1 nogil
    cdef uint32_t merge_sessions(self, Py_ssize_t i, uint32_t first, uint32_t second) except 0 nogil
    cdef uint32_t merge_loaded_part(self, uint32_t part, uint32_t* rest) except 0 nogil
    cdef int rebuild_timers(self) except -1 nogil
    # Writes an output row for each session, with `diff` 1 for a result and -1 for a retraction.
    cdef int show(self, const uint32_t* groups, Py_ssize_t count, int firing, int diff) except -1 nogil
    cdef int fire(self, const uint32_t* groups, Py_ssize_t count, int firing) except -1 nogil
    cdef int retract_emitted(self, uint32_t group, int firing) except -1 nogil
    cdef int expire(self, const uint32_t* groups, Py_ssize_t count) except -1 nogil
    cdef int sort_changes(self) except -1 nogil

    @cython.final
    cdef int place_row(self, Py_ssize_t i, int64_t start, int64_t end) except -1 nogil

    cdef inline uint32_t create(self, const Cell* key, int64_t start, int64_t end) except 0 nogil:
        cdef uint32_t group = self.groups.create(key)
        if unlikely(group >= self.capacity):
            self.follow_pool()
        self.sessions[group] = SessionState(start, end, UNSET, 0, 0, 0, False, False)
        return group

    cdef inline uint32_t prefetch_rows_after(self, Py_ssize_t i) noexcept nogil:
        """Prefetch the state for upcoming rows, and return the group that row i + LOOKAHEAD will likely use."""
        cdef uint32_t guess = likelier_id(&self.roots, self.hashes[i + LOOKAHEAD])
        prefetch_slots(&self.roots, self.hashes[i + 2 * LOOKAHEAD])
        prefetch(&self.groups.keys[guess])
        prefetch_both_ends(&self.sessions[guess], sizeof(SessionState))
        return guess

    cdef inline bint is_edge(self, int64_t time) noexcept nogil:
        """Return whether `time` is a multiple of `within`, where sessions that touch do not merge."""
        return unlikely(self.within != 0) and time % self.within == 0

    cdef inline uint64_t* slot_of(self, const Cell* key, uint32_t hashed) except NULL nogil:
        # Sessions come and go all the time, and in a fuller table their probes mispredict too many branches.
        if unlikely(4 * <uint64_t>self.roots.count > self.roots.mask):
            grow_table(&self.usage, &self.roots)
        return find_slot(&self.roots, self.groups.keys, key, hashed)

    cdef inline void set_root(self, uint64_t* slot, uint32_t hashed, uint32_t root) noexcept nogil:
        if slot[0] == 0:
            fill_slot(&self.roots, slot, hashed, root)
        else:
            slot[0] = <uint64_t>hashed << 32 | root

    cdef inline int64_t next_event(self, const SessionState* session) noexcept nogil:
        """Return the time for the session's timer: its end or, if it has fired, the watermark that expires it."""
        # Timers of final results are compared with the expiry, since adding the lateness could saturate and lose order.
        return expires_at(&self.lateness, session.end) if session.fired else session.end

    cdef inline int schedule(self, uint32_t group) except -1 nogil:
        cdef SessionState* session = &self.sessions[group]
        cdef int64_t time = self.next_event(session)
        if session.timer == UNSET or time < session.timer:
            session.timer = time
            if self.mode != FINAL:
                self.due = min(self.due, time)
            add_timer(&self.usage, &self.timers, Entry(time, group))

    cdef inline int mark_changed(self, uint32_t group) except -1 nogil:
        if self.early and not self.sessions[group].changed:
            self.sessions[group].changed = True
            push(&self.usage, &self.changes, 0, group)

    cdef inline int64_t end_of(self, Py_ssize_t i) noexcept nogil:
        """Return the end of the session that row i would form alone."""
        cdef int64_t end = self.times[i] + (self.gap if self.gap else self.gaps[i])
        return min(end, next_multiple(self.times[i], self.within)) if unlikely(self.within != 0) else end

    cdef inline int role_of(self, const SessionState* session) noexcept nogil:
        return SHOWN if session.fired or (self.early and not session.changed) else CHANGED
