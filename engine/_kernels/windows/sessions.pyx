"""Implements session windows.

A session is one group. A key's sessions never overlap, and touch only where a period of `within` ends. They form a
splay tree by time, whose root is in the key's hash slot. Most keys have one session, and the last one used is the root.
Each session has a timer at or before its next firing or expiry, and extending a session leaves its timer alone.

Final results do not record when they fired, so their timers wait until a chunk ends or a row meets an expired session.
Many sessions then fire together, and their cache misses overlap.
"""
cimport cython

from engine._kernels.base.arithmetic cimport CHUNK, ensure, likely
from engine._kernels.base.far_prefetch cimport prefetch_far
from engine._kernels.base.heap cimport free_heap, pop
from engine._kernels.base.memory cimport refuse, release, resize
from engine._kernels.base.wheel cimport clear_wheel, no_timer_before, take_timer, take_timers
from engine._kernels.keys.cells cimport slot_hash
from engine._kernels.keys.table cimport clear_slot, fill_slot, free_table
from engine._kernels.windows.operator cimport CHANGELOG, EARLY, LATE, ON_TIME, REPLACED
from engine._kernels.windows.trees cimport earliest, join, splay, split


cdef enum:
    MET_EXPIRED = 1


cdef bint fire_final(SessionOperator self) except -1 nogil:
    """Do `fire_due` for final results, where a session fires as it expires. Its loops seldom mispredict."""
    cdef Entry[CHUNK] timers
    cdef uint32_t[CHUNK] due
    cdef uint32_t[CHUNK] extended
    cdef SessionState* session
    cdef Py_ssize_t i, at, count, due_count, extended_count
    cdef bint is_valid, is_due
    while True:
        count = take_timers(&self.usage, &self.timers, self.expiry, timers, CHUNK)
        if count == 0:
            return True
        for i in range(count):
            prefetch_far(&self.sessions[timers[i].item])
            prefetch_far(&self.sessions[timers[i].item].right)
        due_count = extended_count = 0
        for i in range(count):
            session = &self.sessions[timers[i].item]
            is_valid, is_due = session.timer == timers[i].time, session.end == timers[i].time
            due[due_count] = extended[extended_count] = timers[i].item
            due_count += is_valid & is_due
            extended_count += is_valid & (not is_due)
            session.timer = UNSET if is_valid else session.timer
        for i in range(due_count):
            prefetch_far(&self.groups.keys[due[i]])
            prefetch_far(self.groups.words + due[i] * self.groups.stride)
        for i in range(extended_count):
            session = &self.sessions[extended[i]]
            if likely(session.end >= timers[count - 1].time):
                session.timer = session.end
                add_timer(&self.usage, &self.timers, Entry(session.end, extended[i]))
                continue
            # The wheel has passed its end, so it fires now, in its place among the others.
            at = due_count
            while at and self.sessions[due[at - 1]].end > session.end:
                due[at] = due[at - 1]
                at -= 1
            due[at] = extended[i]
            due_count += 1
        self.fire(due, due_count, ON_TIME)
        self.expire(due, due_count)
        if self.is_full():
            return False


cdef class SessionOperator(Operator):
    def __init__(self, int64_t gap, int64_t within, *settings):
        Operator.__init__(self, *settings)
        self.gap, self.within = gap, within
        grow_table(&self.usage, &self.roots)
        self.follow_pool()

    def __dealloc__(self):
        release(&self.usage, self.sessions, 0)
        free_table(&self.usage, &self.roots)
        clear_wheel(&self.usage, &self.timers)
        free_heap(&self.usage, &self.changes)

    cdef Py_ssize_t count_open(self) noexcept nogil:
        return self.open_windows

    def oldest_open(self):
        """Return the bounds of the next session to close, or None."""
        cdef SessionState* oldest = NULL
        cdef SessionState* session
        cdef Py_ssize_t group
        for group in range(1, self.capacity):
            if self.sessions[group].timer != UNSET and not self.sessions[group].fired:
                session = &self.sessions[group]
                if oldest == NULL or (session.end, session.start) < (oldest.end, oldest.start):
                    oldest = session
        return None if oldest == NULL else (oldest.start, oldest.end)

    cdef int follow_pool(self) except -1 nogil:
        cdef Py_ssize_t group, capacity = self.groups.capacity
        self.sessions = <SessionState*>resize(&self.usage, self.sessions, self.capacity, capacity, sizeof(SessionState))
        for group in range(self.capacity, capacity):
            self.sessions[group].timer = UNSET
        self.capacity = capacity

    cdef Py_ssize_t place(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        cdef int64_t due = self.due, end
        cdef Py_ssize_t i
        for i in range(start, stop):
            self.prefetch_rows_after(i)
            self.catch_up(i)
            end = self.end_of(i)
            while unlikely(self.place_row(i, self.times[i], end) == MET_EXPIRED):
                self.flush(i)
                self.start_firing()
                if self.is_full():
                    return i
            if unlikely(self.due != due or self.is_full()):
                return i + 1
        return stop

    cdef int place_one(self, Py_ssize_t i) except -1 nogil:
        return self.place_row(i, self.times[i], self.end_of(i))

    @cython.final
    cdef int place_row(self, Py_ssize_t i, int64_t start, int64_t end) except -1 nogil:
        """Add row i to its key's sessions, merging any it bridges. Return MET_EXPIRED if one must expire first."""
        cdef uint64_t* slot = self.slot_of(&self.keys[i], self.hashes[i])
        cdef uint32_t group = <uint32_t>slot[0], before = 0, rest = 0, part
        cdef SessionState* session = &self.sessions[group]
        cdef int64_t reach = start + self.is_edge(start)
        if group and session.start <= start and reach <= session.end and session.right == 0:
            if unlikely(session.end <= self.expiry):
                return MET_EXPIRED
            session.end = max(session.end, end)
        elif group == 0 and likely(end > self.expiry):
            group = self.create(&self.keys[i], start, end)
            session = &self.sessions[group]
            self.open_windows += 1
            fill_slot(&self.roots, slot, self.hashes[i], group)
        else:
            split(self.sessions, group, start, reach, &before, &rest)
            if unlikely(rest and self.sessions[rest].end <= self.expiry):
                self.set_root(slot, self.hashes[i], join(self.sessions, before, rest))
                return MET_EXPIRED
            group = 0
            while rest and self.sessions[rest].start <= end - self.is_edge(end):
                part, rest = rest, earliest(self.sessions, self.sessions[rest].right)
                start, end = min(start, self.sessions[part].start), max(end, self.sessions[part].end)
                group = self.merge_sessions(i, group, part) if group else part
            if group == 0:
                if unlikely(end <= self.expiry):
                    if slot[0]:
                        self.set_root(slot, self.hashes[i], join(self.sessions, before, rest))
                    self.placed[i] = 0
                    return self.drop_late(i)
                group = self.create(&self.keys[i], start, end)
                self.open_windows += 1
            session = &self.sessions[group]
            session.start, session.end, session.left, session.right = start, end, before, rest
            self.set_root(slot, self.hashes[i], group)
        self.placed[i] = group
        session.fired = self.mode != FINAL and session.end <= self.watermark
        self.schedule(group)
        if likely(not session.fired):
            return self.mark_changed(group)
        self.flush(i + 1)
        self.fire(&group, 1, LATE)
        return 0

    cdef int end_chunk(self) except -1 nogil:
        return self.start_firing() if self.mode == FINAL else 0

    cdef uint32_t merge_sessions(self, Py_ssize_t i, uint32_t first, uint32_t second) except 0 nogil:
        """Merge two adjacent sessions into the one with more rows, which limits copying, and return that one."""
        cdef uint32_t* tail = &self.sessions[first].emitted
        self.flush(i)
        while tail[0]:
            tail = &self.sessions[tail[0]].emitted
        tail[0] = self.sessions[second].emitted
        self.sessions[second].emitted = self.sessions[first].emitted
        if self.groups.row_count(first) < self.groups.row_count(second):
            first, second = second, first
        self.groups.merge(&first, &second, 1)
        self.sessions[second].timer, self.sessions[second].changed = UNSET, False
        self.groups.destroy(&second, 1)
        self.open_windows -= 1
        if self.timers.count > 4 * self.capacity:
            self.rebuild_timers()
        return first

    cdef int rebuild_timers(self) except -1 nogil:
        cdef Py_ssize_t group
        self.changes.count = 0
        clear_wheel(&self.usage, &self.timers)
        for group in range(1, self.capacity):
            if self.sessions[group].timer != UNSET:
                add_timer(&self.usage, &self.timers, Entry(self.sessions[group].timer, group))
                if self.sessions[group].changed:
                    push(&self.usage, &self.changes, 0, group)

    cdef int show(self, const uint32_t* groups, Py_ssize_t count, int firing, int diff) except -1 nogil:
        cdef int64_t* starts = <int64_t*>self.starts.claim(8 * count)
        cdef int64_t* ends = <int64_t*>self.ends.claim(8 * count)
        cdef Py_ssize_t i
        for i in range(count):
            starts[i], ends[i] = self.sessions[groups[i]].start, self.sessions[groups[i]].end
        return self.emit(groups, count, firing, diff)

    cdef int fire(self, const uint32_t* groups, Py_ssize_t count, int firing) except -1 nogil:
        cdef uint32_t group, copy
        cdef Cell key
        cdef Py_ssize_t i
        if self.early:
            for i in range(count):
                self.sessions[groups[i]].changed = False
        if self.mode != CHANGELOG:
            return self.show(groups, count, firing, 1)
        for i in range(count):
            group = groups[i]
            self.retract_emitted(group, firing)
            self.show(&group, 1, firing, 1)
            if self.sessions[group].end > self.expiry:
                key = self.groups.keys[group]
                copy = self.create(&key, self.sessions[group].start, self.sessions[group].end)
                self.groups.copy_result(copy, group)
                self.sessions[group].emitted = copy

    cdef int retract_emitted(self, uint32_t group, int firing) except -1 nogil:
        """Free the copies of the session's earlier firings, and emit their retractions unless `firing` is -1."""
        cdef uint32_t copy
        while self.sessions[group].emitted:
            copy = self.sessions[group].emitted
            self.sessions[group].emitted = self.sessions[copy].emitted
            if firing >= 0:
                self.show(&copy, 1, firing, -1)
            self.groups.destroy(&copy, 1)

    cdef int expire(self, const uint32_t* groups, Py_ssize_t count) except -1 nogil:
        cdef uint32_t[CHUNK] hashes
        cdef uint64_t* slot
        cdef uint32_t root
        cdef int64_t start
        cdef Py_ssize_t i
        for i in range(count):
            hashes[i] = slot_hash(&self.groups.keys[groups[i]], self.salt)
            prefetch_far(&self.roots.slots[hashes[i] >> self.roots.shift])
        for i in range(count):
            if self.mode == CHANGELOG:
                self.retract_emitted(groups[i], -1)
            slot = find_slot(&self.roots, self.groups.keys, &self.groups.keys[groups[i]], hashes[i])
            root = <uint32_t>slot[0]
            if root != groups[i]:
                start = self.sessions[groups[i]].start
                root = splay(self.sessions, root, start, start + self.is_edge(start))
            ensure(root == groups[i])
            root = join(self.sessions, self.sessions[root].left, self.sessions[root].right)
            if root:
                self.set_root(slot, hashes[i], root)
            else:
                clear_slot(&self.roots, slot)
        self.groups.destroy(groups, count)
        self.open_windows -= count

    cdef bint fire_due(self) except -1 nogil:
        cdef uint32_t[CHUNK] firing
        cdef uint32_t[CHUNK] expiring
        cdef Py_ssize_t fired = 0, expired = 0
        cdef SessionState* session
        cdef Entry timer
        cdef int64_t limit = self.watermark
        if self.is_full():
            return False
        if self.mode == FINAL:
            return fire_final(self)
        while take_timer(&self.usage, &self.timers, limit, &timer, <char*>self.sessions, sizeof(SessionState)):
            session = &self.sessions[timer.item]
            if session.timer != timer.time:
                continue
            if self.next_event(session) == timer.time:
                if not session.fired:
                    session.fired = True
                    firing[fired] = timer.item
                    fired += 1
                if session.end <= self.expiry:
                    session.timer = UNSET
                    expiring[expired] = timer.item
                    expired += 1
                    prefetch(&self.groups.keys[timer.item])
                    self.groups.prefetch_words(timer.item)
            if session.timer != UNSET:
                session.timer = self.next_event(session)
                add_timer(&self.usage, &self.timers, Entry(session.timer, timer.item))
            if max(fired, expired) == CHUNK:
                self.fire(firing, fired, ON_TIME)
                self.expire(expiring, expired)
                fired = expired = 0
                if self.is_full():
                    return False
        if fired or expired:
            self.fire(firing, fired, ON_TIME)
            self.expire(expiring, expired)
        self.due = no_timer_before(&self.timers)
        return True

    cdef int sort_changes(self) except -1 nogil:
        """Order `changes` by session end and drop stale entries, by rebuilding the heap in place."""
        cdef Py_ssize_t i, listed = self.changes.count
        cdef uint32_t group
        self.changes.count = 0
        for i in range(listed):
            group = self.changes.entries[i].item
            if self.sessions[group].changed:
                self.sessions[group].changed = False
                push(&self.usage, &self.changes, self.sessions[group].end, group)

    cdef bint fire_early(self) except -1 nogil:
        cdef uint32_t group
        if not self.midway_early:
            self.sort_changes()
        while self.changes.count and not self.is_full():
            group = pop(&self.changes)
            self.fire(&group, 1, EARLY)
        self.midway_early = self.changes.count != 0
        return not self.midway_early

    cdef int emit_state(self) except -1 nogil:
        """Emit the sessions and then the copies of their firings, which is the order that `restore_group` needs."""
        cdef uint32_t[CHUNK] listed
        cdef uint32_t group, copy
        cdef Py_ssize_t count
        cdef int role
        for role in range(CHANGED, SHOWN + 1):
            count = 0
            for group in range(1, self.capacity):
                if self.sessions[group].timer != UNSET and self.role_of(&self.sessions[group]) == role:
                    listed[count] = group
                    count += 1
                    if count == CHUNK:
                        self.show(listed, count, role, 1)
                        count = 0
            self.show(listed, count, role, 1)
        if self.mode != CHANGELOG:
            return 0
        for group in range(1, self.capacity):
            copy = self.sessions[group].emitted if self.sessions[group].timer != UNSET else 0
            while copy:
                self.show(&copy, 1, REPLACED, 1)
                copy = self.sessions[copy].emitted

    cdef int restore_group(self, uint32_t group, int64_t start, int64_t end, int role) except -1 nogil:
        cdef uint32_t hashed = slot_hash(&self.groups.keys[group], self.salt), before = 0, rest = 0
        cdef uint64_t* slot = self.slot_of(&self.groups.keys[group], hashed)
        cdef uint32_t* tail
        if group >= self.capacity:
            self.follow_pool()
        self.sessions[group] = SessionState(start, end, UNSET, 0, 0, 0, False, False)
        if not UNSET < start < end or (role != REPLACED and end <= self.expiry):
            refuse("a session is empty or has expired")
        split(self.sessions, <uint32_t>slot[0], start, start + self.is_edge(start), &before, &rest)
        cdef bint meets = rest != 0 and self.sessions[rest].start <= end - self.is_edge(end)
        cdef bint is_part = meets and role == CHANGED and not self.early
        if slot[0] and (role == REPLACED or meets) and not is_part:
            self.set_root(slot, hashed, join(self.sessions, before, rest))
        if role == REPLACED:
            if self.mode != CHANGELOG or rest == 0 or self.sessions[rest].start > start:
                refuse("a firing that awaits retraction belongs to no session")
            tail = &self.sessions[rest].emitted
            while tail[0]:
                tail = &self.sessions[tail[0]].emitted
            tail[0] = group
            return 0
        if is_part:
            group = self.merge_loaded_part(group, &rest)
            end = self.sessions[group].end
        elif meets:
            refuse("two sessions of one key overlap")
        self.sessions[group].left, self.sessions[group].right = before, rest
        self.sessions[group].fired = self.mode != FINAL and end <= self.watermark
        self.set_root(slot, hashed, group)
        self.open_windows += 1
        if role == CHANGED and not self.sessions[group].fired:
            self.mark_changed(group)
        return self.schedule(group)

    cdef uint32_t merge_loaded_part(self, uint32_t part, uint32_t* rest) except 0 nogil:
        """Merge a loaded part into the sessions that it overlaps. A spilled session returns in parts, oldest first."""
        cdef int64_t start = self.sessions[part].start, end = self.sessions[part].end
        cdef uint32_t whole = 0, met
        while rest[0] and self.sessions[rest[0]].start <= end - self.is_edge(end):
            met = rest[0]
            rest[0] = earliest(self.sessions, self.sessions[met].right)
            start, end = min(start, self.sessions[met].start), max(end, self.sessions[met].end)
            whole = self.merge_sessions(0, whole, met) if whole else met
        self.groups.merge(&whole, &part, 1)
        self.groups.destroy(&part, 1)
        self.sessions[whole].start, self.sessions[whole].end = start, end
        self.open_windows -= 1
        return whole
