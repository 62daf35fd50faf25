"""Matches the rows of as-of joins, by sorting both sides and sweeping through them in order of time.

A right row is *settled* once the right watermark has reached it, since no earlier one can come. Settled rows are
appended to a queue that is sorted by time, and each is linked to its neighbours of the same key. The left rows that are
due are sorted too, and a cursor moves along the queue with them, noting each key's latest row. A left row that lies
behind the cursor follows its key's links back. If such rows take too many steps, they search sorted lists instead.
"""
cimport cython
from libc.stdint cimport UINT64_MAX, int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from engine._kernels.base.arithmetic cimport CHUNK, END, LOOKAHEAD, UNSET, earlier, ensure, later, prefetch, unlikely
from engine._kernels.base.heap cimport Entry, Heap, free_heap, pop, push, soonest
from engine._kernels.base.memory cimport Spool, Usage, allocate, release, resize
from engine._kernels.base.sorting cimport order_by_time
from engine._kernels.joins.held cimport (
    BLOCK_ROWS, FIRST_ROW, Held, Ring, RowSet, bit_of, block_of, count_bits, matched_word, pop_row,
)
from engine._kernels.joins.lists cimport KeyList, KeyLists, first_from
from engine._kernels.joins.matchers cimport LEFT, RIGHT, Matcher, NewRows
from engine._kernels.keys.cells cimport Cell
from engine._kernels.keys.ledger cimport KeyMap
from engine._kernels.keys.table cimport Table, likely_id, prefetch_slot


# A settled right row. Nodes are numbered from 1, and node 0 stands for none.
cdef struct Node:
    int64_t time
    uint32_t key
    uint32_t row            # 0 once the row is finished
    uint32_t earlier        # the key's previous node or, if the join looks forward, its last one with a lower time
    uint32_t next           # the key's next node, if the join looks forward


cdef struct KeyNodes:
    uint32_t first, last
    uint32_t current        # the last one before the cursor
    uint32_t standing       # the last one that both watermarks have passed


# A left row that is due, but whose match may be a right row that is yet to settle.
cdef struct Waiter:
    uint32_t row
    uint32_t key
    uint32_t next           # the key's previous waiter, or 0


# The rows whose timers have just fired, in order of arrival.
cdef struct DueRows:
    Py_ssize_t count
    int64_t* times
    int64_t* order
    int64_t* spare
    uint32_t* rows
    uint32_t* keys
    uint32_t* found         # shares the space of `spare`, and has room for LOOKAHEAD more


cdef enum:
    WAITS = -1


cdef inline void link(Node* nodes, uint32_t number, KeyNodes* key, bint looks_forward) noexcept nogil:
    """Make a node the last of its key."""
    cdef uint32_t last = key.last
    nodes[number].earlier, nodes[number].next, key.last = last, 0, number
    if not looks_forward:
        return
    if nodes[last].time == nodes[number].time:
        nodes[number].earlier = nodes[last].earlier
    if last:
        nodes[last].next = number
    else:
        key.first = number


@cython.final
cdef class AsofMatcher(Matcher):
    """Matches a left row with the nearest right row in the given directions, no further away than `within`."""
    cdef bint looks_back, looks_forward, is_strict
    cdef uint64_t within
    # A left row at t looks at its key's last node at or before t - `cut`, and at the next one.
    cdef int64_t cut
    # A right row can match no later left row once both watermarks are this far past it.
    cdef int64_t lifetime

    cdef Usage usage
    cdef KeyMap keys
    cdef KeyNodes* by_key
    cdef uint32_t* last_waiter      # by key; NULL unless the join looks forward
    cdef Py_ssize_t key_capacity
    cdef Node* nodes
    cdef Py_ssize_t node_count, node_capacity, finished_nodes
    # Each of these is the first node that has not been passed: by the left rows, by both watermarks, by its lifetime,
    # and by the lists, which are filled only when they are searched.
    cdef Py_ssize_t cursor, passed, expired, listed
    cdef KeyLists lists
    cdef Waiter* waiters
    cdef Py_ssize_t waiter_count, waiter_capacity
    cdef Heap deadlines             # for each waiter, the right watermark at which no better match can come
    cdef Spool scratch              # lasts for one advance; Arrow's pool, unlike malloc, keeps its pages for the next

    def __init__(
        self, Py_ssize_t key_width, shows_unmatched, steps, bint looks_back, bint looks_forward, bint is_strict,
        int64_t within
    ):
        Matcher.__init__(self, key_width, shows_unmatched, steps, 4)
        self.looks_back, self.looks_forward, self.is_strict = looks_back, looks_forward, is_strict
        self.within = UINT64_MAX if within == END else within
        if looks_back and looks_forward:
            self.cut, self.lifetime = 0, later(within, within)  # A left row may wait as long again for a nearer match.
        elif looks_back:
            self.cut, self.lifetime = is_strict, within
        else:
            self.cut, self.lifetime = not is_strict, 0
        self.keys, self.lists = KeyMap(), KeyLists()
        self.node_count = self.cursor = self.passed = self.expired = self.listed = self.waiter_count = 1
        self.nodes, self.node_capacity = <Node*>allocate(&self.usage, sizeof(Node)), 1
        self.nodes[0] = Node(UNSET, 0, 0, 0, 0)
        self.resize_keys(1)

    def __dealloc__(self):
        release(&self.usage, self.by_key, 0)
        release(&self.usage, self.last_waiter, 0)
        release(&self.usage, self.nodes, 0)
        release(&self.usage, self.waiters, 0)
        free_heap(&self.usage, &self.deadlines)

    @property
    def state_bytes(self):
        own = self.usage.bytes + self.keys.usage.bytes + self.lists.usage.bytes
        return own + self.left.usage.bytes + self.right.usage.bytes

    cdef int resize_nodes(self, Py_ssize_t capacity) except -1 nogil:
        """Move the nodes to a new block. `resize` would also write to the part that may never be used."""
        cdef Node* nodes = <Node*>allocate(&self.usage, capacity * sizeof(Node))
        memcpy(nodes, self.nodes, self.node_count * sizeof(Node))
        release(&self.usage, self.nodes, self.node_capacity * sizeof(Node))
        self.nodes, self.node_capacity = nodes, capacity

    cdef int resize_keys(self, Py_ssize_t capacity) except -1 nogil:
        self.by_key = <KeyNodes*>resize(&self.usage, self.by_key, self.key_capacity, capacity, sizeof(KeyNodes))
        if self.looks_forward:
            self.last_waiter = <uint32_t*>resize(&self.usage, self.last_waiter, self.key_capacity, capacity, 4)
        self.key_capacity = capacity

    cdef int take_rows(self, int side, NewRows* rows) except -1 nogil:
        cdef void* held = <void*>self.right if side else <void*>self.left
        cdef uint32_t* records = <uint32_t*>(<Held>held).ring.records
        cdef Py_ssize_t i, mask = (<Held>held).ring.mask
        cdef Py_ssize_t first = rows.first, unknown = 0
        cdef uint32_t[CHUNK] others
        cdef uint32_t key
        # Most keys are known and in their home slot. A loop with no branch finds those, and notes the others.
        cdef Table table = self.keys.table
        cdef const Cell* known = self.keys.keys
        for i in range(rows.count):
            prefetch_slot(&table, rows.hashes[i + LOOKAHEAD])
            key = likely_id(&table, rows.hashes[i])
            records[(first + i) & mask], others[unknown] = key, i
            unknown += (key == 0) | (known[key].low != rows.cells[i].low) | (known[key].high != rows.cells[i].high)
        for i in range(unknown):
            if rows.may_match[others[i]]:
                key = self.keys.intern_key(&rows.cells[others[i]], rows.hashes[others[i]])
                records[(first + others[i]) & mask] = key

    cdef int end_rows(self, int side) except -1 nogil:
        if self.keys.table.count >= self.key_capacity:
            self.resize_keys(self.keys.table.room + 1)

    def advance(self, int64_t left, int64_t right):
        self.scratch = Spool()
        Matcher.advance(self, left, right)
        self.scratch = None

    cdef int fire_timers(self) except -1 nogil:
        cdef int64_t watermark = self.watermarks[RIGHT]
        self.right.take_due(later(watermark, 1))
        self.left.take_due(UNSET if watermark == UNSET else later(watermark, self.cut))
        self.scratch.claim(32 * max(self.left.due_rows, self.right.due_rows) + 4 * LOOKAHEAD)
        cdef DueRows due
        self.copy_due(self.right, RIGHT, &due)
        self.settle(due)
        self.copy_due(self.left, LEFT, &due)
        self.match(due)
        while self.deadlines.count and soonest(&self.deadlines) <= watermark:
            self.resolve(self.waiters[pop(&self.deadlines)], 0)
        self.expire(min(self.watermarks[LEFT], watermark))
        if self.finished_nodes > 2 * (self.node_count - 1 - self.finished_nodes):
            self.compact_queue()
        if self.keys.table.count > 2 * (self.node_count + self.waiter_count + self.left.live + self.right.live):
            self.forget_keys()

    cdef int copy_due(self, Held held, int side, DueRows* due) except -1 nogil:
        """Copy a side's due rows to the scratch space. Those with a null key are finished instead."""
        cdef int64_t* words = <int64_t*>self.scratch.data
        cdef Py_ssize_t i, row, most = held.due_rows, count = 0, mask = held.ring.mask
        cdef uint32_t* numbers = <uint32_t*>(words + 2 * most)
        cdef int64_t* spare = words + 3 * most
        cdef const uint32_t* keys = <uint32_t*>held.ring.records
        cdef const int64_t* times = held.ring.times
        cdef RowSet rows, spent
        for i in range(held.due_sets):
            rows = held.ring.due[i]
            spent = RowSet(rows.first, rows.bits & block_of(&held.ring, rows.first).spent)
            rows.bits ^= spent.bits
            if side == LEFT:
                held.finish_all(rows)   # `wait` revives the few that cannot be matched yet.
            while rows.bits:
                row = pop_row(&rows)
                words[count], numbers[count], numbers[most + count] = times[row & mask], row, keys[row & mask]
                count += 1
            if unlikely(spent.bits != 0):
                held.finish_all(spent)
                self.unmatched[side] += count_bits(spent.bits)
                while self.shows_unmatched[side] and spent.bits:
                    self.emit(pop_row(&spent), -1)
        due[0] = DueRows(count, words, words + most, spare, numbers, numbers + most, <uint32_t*>spare)

    cdef int settle(self, DueRows due) except -1 nogil:
        """Append right rows to the queue, and match the left rows that wait for them."""
        cdef Py_ssize_t i, at, first = self.node_count
        cdef uint32_t key, waiter
        if self.node_count + due.count > self.node_capacity:
            self.resize_nodes((self.node_count + due.count) * 2)
        order_by_time(due.times, due.count, due.order, due.spare)
        cdef Node* nodes = self.nodes
        cdef KeyNodes* by_key = self.by_key
        cdef bint looks_forward = self.looks_forward
        for i in range(due.count):
            at = due.order[i]
            key = due.keys[at]
            nodes[first + i] = Node(due.times[at], key, due.rows[at], 0, 0)
            if looks_forward:
                waiter, self.last_waiter[key] = self.last_waiter[key], 0
                while waiter:
                    self.resolve(self.waiters[waiter], first + i)
                    waiter = self.waiters[waiter].next
            link(nodes, first + i, &by_key[key], looks_forward)
        self.node_count += due.count

    cdef int match(self, DueRows due) except -1 nogil:
        """Match the left rows that the right watermark has passed, or make them wait."""
        cdef Py_ssize_t i, count = 0, unmatched = 0, steps = self.free_steps + self.steps_per_row * due.count
        cdef uint32_t* found = due.found
        cdef uint32_t node, row
        cdef int64_t time, chosen, cut = self.cut
        if due.count == 0:
            return 0
        self.sweep_queue(due, found)
        for i in range(LOOKAHEAD):
            found[due.count + i] = 0
        cdef int32_t* lefts = <int32_t*>self.lefts.claim(4 * due.count)
        cdef int32_t* rights = <int32_t*>self.rights.claim(4 * due.count)
        cdef const Node* nodes = self.nodes
        cdef Ring right_ring = self.right.ring
        cdef bint looks_forward = self.looks_forward, shows_unmatched = self.shows_unmatched[LEFT]
        cdef uint64_t within = self.within
        if self.listed > 1:
            steps = 0
        for i in range(due.count):
            prefetch(&nodes[found[i + LOOKAHEAD]])
            node, time = found[i], due.times[i]
            while unlikely(nodes[node].time > time - cut):
                node = nodes[node].earlier if steps > 0 else self.search_list(due.keys[i], time - cut)
                steps -= 1
            if looks_forward:
                chosen = self.choose(time, node, nodes[node].next if node else self.by_key[due.keys[i]].first)
                if chosen == WAITS:
                    self.wait(due.rows[i], due.keys[i], self.deadline(time, self.match_before(time, node)))
                    continue
                node = chosen
            elif <uint64_t>(time - nodes[node].time) > within:
                node = 0
            row = nodes[node].row
            ensure(node == 0 or self.right.is_live(row))
            matched_word(&right_ring, row)[0] |= bit_of(row) if node else 0
            lefts[count], rights[count] = due.rows[i], <int32_t>row if node else -1
            count += (node != 0) | shows_unmatched
            unmatched += node == 0
        self.unmatched[LEFT] += unmatched
        self.lefts.size = self.rights.size = self.lefts.size - 4 * (due.count - count)

    cdef void sweep_queue(self, DueRows due, uint32_t* found) noexcept nogil:
        """Move the cursor along with the left rows, and note for each row its key's last node before the cursor."""
        cdef const Node* nodes = self.nodes
        cdef KeyNodes* by_key = self.by_key
        cdef Py_ssize_t i, at, cursor = self.cursor, stop = self.node_count
        cdef int64_t cut
        if cursor == stop:
            for i in range(due.count):
                found[i] = by_key[due.keys[i]].current
            return
        order_by_time(due.times, due.count, due.order, due.spare)
        for i in range(due.count):
            at = due.order[i]
            cut = due.times[at] - self.cut
            while cursor < stop and nodes[cursor].time <= cut:
                by_key[nodes[cursor].key].current = cursor
                cursor += 1
            found[at] = by_key[due.keys[at]].current
        self.cursor = cursor

    cdef int64_t search_list(self, uint32_t key, int64_t cut) except -1 nogil:
        """Return the key's last node at or before `cut`."""
        cdef uint32_t[CHUNK] keys
        cdef Entry[CHUNK] entries
        cdef Py_ssize_t i, count
        self.lists.reserve(self.keys.table.count)
        while self.listed < self.node_count:
            count = min(CHUNK, self.node_count - self.listed)
            for i in range(count):
                keys[i] = self.nodes[self.listed + i].key
                entries[i] = Entry(self.nodes[self.listed + i].time, self.listed + i)
            self.lists.add(keys, entries, count)    # The queue is sorted, so the lists stay in order.
            self.listed += count
        cdef KeyList listing = self.lists.listing(key)
        i = first_from(listing, cut + 1)
        return listing.entries[i - 1].item if i else 0

    cdef inline uint32_t match_before(self, int64_t time, uint32_t node) noexcept nogil:
        """Return the match at or before a left row's time, or 0. `node` is its key's last one up to the cut."""
        if unlikely(self.is_strict and self.nodes[node].time == time):
            node = self.nodes[node].earlier
        return node if self.looks_back and <uint64_t>(time - self.nodes[node].time) <= self.within else 0

    cdef inline int64_t deadline(self, int64_t time, uint32_t before) noexcept nogil:
        """Return the time from which a right row is too far ahead of a left row, or no nearer than `before`."""
        cdef uint64_t reach = <uint64_t>(time - self.nodes[before].time) if before else self.within
        if reach >= <uint64_t>END - <uint64_t>time:
            return END
        return time + reach + (before == 0)

    cdef inline int64_t choose(self, int64_t time, uint32_t node, uint32_t next_node) noexcept nogil:
        """Return a left row's match, 0 for none, or WAITS. The nodes are its key's on each side of the cut."""
        cdef uint32_t before = self.match_before(time, node)
        if not self.looks_forward:
            return before
        cdef int64_t deadline = self.deadline(time, before)
        if next_node:
            return next_node if self.nodes[next_node].time < deadline else before
        return <int64_t>before if deadline <= self.watermarks[RIGHT] else <int64_t>WAITS

    cdef int wait(self, uint32_t row, uint32_t key, int64_t deadline) except -1 nogil:
        cdef Py_ssize_t number = self.waiter_count
        if number >= self.waiter_capacity:
            self.waiters = <Waiter*>resize(&self.usage, self.waiters, self.waiter_capacity, 2 * number, sizeof(Waiter))
            self.waiter_capacity = 2 * number
        push(&self.usage, &self.deadlines, deadline, number)
        self.left.revive(row)
        self.waiters[number] = Waiter(row, key, self.last_waiter[key])
        self.last_waiter[key], self.waiter_count = number, number + 1

    cdef int resolve(self, Waiter waiter, uint32_t next_node) except -1 nogil:
        """Finish a waiter, at its deadline or before its key's next node is linked, unless the other came first."""
        if not self.left.is_live(waiter.row):
            return 0
        cdef uint32_t node = self.choose(self.left.time_of(waiter.row), self.by_key[waiter.key].last, next_node)
        self.left.finish(waiter.row)
        if node:
            self.right.set_matched(self.nodes[node].row)
            return self.emit(waiter.row, self.nodes[node].row)
        self.unmatched[LEFT] += 1
        if self.shows_unmatched[LEFT]:
            self.emit(waiter.row, -1)

    cdef void expire(self, int64_t watermark) noexcept nogil:
        """Finish the right rows that no left row at or after the watermark can match."""
        cdef Node* nodes = self.nodes
        cdef Py_ssize_t at = self.passed, stop = self.node_count
        cdef uint32_t superseded
        # A strict nearest match skips the rows of its own time, and may then wait, so it needs the row before them.
        cdef bint keeps_two = self.is_strict and self.looks_forward
        while self.looks_back and at < stop and nodes[at].time < watermark:
            superseded = self.by_key[nodes[at].key].standing
            self.by_key[nodes[at].key].standing = at
            if keeps_two and nodes[superseded].time != nodes[at].time:
                superseded = nodes[superseded].earlier
            self.finish_node(&nodes[superseded])
            at += 1
        self.passed = at
        if watermark != END:
            watermark = UNSET if self.lifetime == END else earlier(watermark, self.lifetime)
        while self.expired < stop and nodes[self.expired].time < watermark:
            self.finish_node(&nodes[self.expired])
            self.expired += 1

    cdef inline void finish_node(self, Node* node) noexcept nogil:
        if node.row:
            self.unmatched[RIGHT] += not self.right.is_matched(node.row)
            self.right.finish(node.row)
            node.row = 0
            self.finished_nodes += 1

    cdef Py_ssize_t entry_count(self, int side) noexcept nogil:
        return 0 if side else self.waiter_count - 1     # The queue is compacted apart from the ring.

    cdef int renumber(self, int side, const int32_t* rows, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t i
        if side == RIGHT:
            return self.renumber_nodes(rows, count)
        for i in range(1, self.waiter_count):
            self.last_waiter[self.waiters[i].key] = 0
        release(&self.usage, self.waiters, self.waiter_capacity * sizeof(Waiter))
        free_heap(&self.usage, &self.deadlines)
        self.waiters, self.waiter_count, self.waiter_capacity = NULL, 1, 0
        self.left.restart_timers()      # The rows that were waiting fall due again, and so become waiters anew.

    cdef int renumber_nodes(self, const int32_t* rows, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t i, lowest = rows[0] if count else 0
        cdef Py_ssize_t span = rows[count - 1] + 1 - lowest if count else 0
        cdef uint32_t* new_rows = <uint32_t*>allocate(&self.usage, 4 * span)
        for i in range(count):
            new_rows[rows[i] - lowest] = FIRST_ROW + i
        for i in range(1, self.node_count):
            if self.nodes[i].row:
                self.nodes[i].row = new_rows[self.nodes[i].row - lowest]
        release(&self.usage, new_rows, 4 * span)
        if self.node_capacity > 8 * (self.right.ring.mask + 1):
            self.resize_nodes(self.node_count)

    cdef void compact_queue(self) noexcept nogil:
        """Remove the nodes of finished rows, and link the others again."""
        cdef Node* nodes = self.nodes
        cdef KeyNodes* by_key = self.by_key
        cdef Py_ssize_t i, kept = 1
        for i in range(1, self.node_count):
            by_key[nodes[i].key] = KeyNodes(0, 0, 0, 0)
            if nodes[i].row:
                nodes[kept] = nodes[i]
                kept += 1
        for i in range(1, kept):
            link(nodes, i, &by_key[nodes[i].key], self.looks_forward)
        self.lists.clear()
        self.node_count, self.finished_nodes = kept, 0
        self.cursor = self.passed = self.expired = self.listed = 1

    cdef int forget_keys(self) except -1 nogil:
        """Remove the keys that nothing refers to. The others get new ids, in the same order."""
        cdef Py_ssize_t key, kept = 0, count = self.keys.table.count
        cdef uint32_t* ids = <uint32_t*>resize(&self.usage, NULL, 0, count + 1, 4)
        self.visit_keys(ids, False)
        for key in range(1, count + 1):
            self.keys.words[key] = ids[key]
            if ids[key]:
                kept += 1
                ids[key], self.by_key[kept] = kept, self.by_key[key]
                if self.looks_forward:
                    self.last_waiter[kept] = self.last_waiter[key]
        self.visit_keys(ids, True)
        release(&self.usage, ids, 4 * (count + 1))
        self.keys.remove_up_to(0)
        self.resize_keys(kept + 1)
        self.lists.clear()
        self.listed = 1

    cdef void visit_keys(self, uint32_t* ids, bint renames) noexcept nogil:
        """Mark in `ids` every key that is referred to or, if `renames`, replace each reference from `ids`."""
        cdef Py_ssize_t i
        for i in range(1, self.node_count):
            visit_key(&self.nodes[i].key, ids, renames)
        for i in range(1, self.waiter_count):
            visit_key(&self.waiters[i].key, ids, renames)
        visit_records(self.left, ids, renames)
        visit_records(self.right, ids, renames)


cdef inline void visit_key(uint32_t* key, uint32_t* ids, bint renames) noexcept nogil:
    if renames:
        key[0] = ids[key[0]]
    else:
        ids[key[0]] = 1


cdef void visit_records(Held held, uint32_t* ids, bint renames) noexcept nogil:
    cdef Py_ssize_t first
    cdef RowSet rows
    for first from held.tail & -BLOCK_ROWS <= first < held.head by BLOCK_ROWS:
        rows = held.recorded_rows(first)
        while rows.bits:
            visit_key(<uint32_t*>held.ring.records + (pop_row(&rows) & held.ring.mask), ids, renames)
