# A key's sessions, which never overlap, form a splay tree by time. A node is a group id, and 0 means no node.
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.base.arithmetic cimport UNSET


cdef struct SessionState:
    int64_t start
    int64_t end
    int64_t timer       # the time of its one valid timer; UNSET if the group is not a session
    uint32_t left
    uint32_t right
    uint32_t emitted    # in a changelog, a linked list of copies of the firings that the next one retracts
    char fired          # whether it has fired, on time or late, with its current end
    char changed        # whether it has changed since it last fired; tracked only for early firings


cdef inline uint32_t splay(SessionState* sessions, uint32_t root, int64_t time, int64_t reach) noexcept nogil:
    """Move to the root the session that starts by `time` and ends at or after `reach`, or else a neighbour.

    Group 0 serves as scratch space.
    """
    cdef uint32_t lower = 0, higher = 0, child
    sessions[0].left = sessions[0].right = 0
    while True:
        if time < sessions[root].start and sessions[root].left:
            child = sessions[root].left
            if time < sessions[child].start and sessions[child].left:
                sessions[root].left, sessions[child].right = sessions[child].right, root
                root = child
            sessions[higher].left = root
            higher, root = root, sessions[root].left
        elif reach > sessions[root].end and sessions[root].right:
            child = sessions[root].right
            if reach > sessions[child].end and sessions[child].right:
                sessions[root].right, sessions[child].left = sessions[child].left, root
                root = child
            sessions[lower].right = root
            lower, root = root, sessions[root].right
        else:
            break
    sessions[lower].right = sessions[root].left
    sessions[higher].left = sessions[root].right
    sessions[root].left, sessions[root].right = sessions[0].right, sessions[0].left
    return root


cdef inline void split(
    SessionState* sessions, uint32_t root, int64_t time, int64_t reach, uint32_t* before, uint32_t* rest
) noexcept nogil:
    """Split a tree into the sessions that end before `reach` and the rest, whose root is then their earliest."""
    before[0] = rest[0] = 0
    if root == 0:
        return
    root = splay(sessions, root, time, reach)
    if sessions[root].end < reach:
        before[0], rest[0] = root, earliest(sessions, sessions[root].right)
        sessions[root].right = 0
    else:
        before[0], rest[0] = sessions[root].left, root
        sessions[root].left = 0


cdef inline uint32_t earliest(SessionState* sessions, uint32_t root) noexcept nogil:
    return splay(sessions, root, UNSET, UNSET) if root and sessions[root].left else root


cdef inline uint32_t join(SessionState* sessions, uint32_t before, uint32_t after) noexcept nogil:
    if before == 0 or after == 0:
        return before | after
    after = earliest(sessions, after)
    sessions[after].left = before
    return after
