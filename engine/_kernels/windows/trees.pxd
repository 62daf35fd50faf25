# A key's sessions, which never overlap, as a splay tree by time. A node is a group, and 0 is none.
from libc.stdint cimport int64_t, uint32_t

from engine._kernels.base.arithmetic cimport UNSET


cdef struct SessionState:
    int64_t start
    int64_t end
    int64_t timer       # the time of its one valid timer; UNSET for a group that is no session
    uint32_t left
    uint32_t right
    uint32_t shown      # in a changelog: a chain of copies of the firings that its next one withdraws
    char fired          # on time or late, with its present end
    char changed        # since it last fired; kept only for early firings


cdef inline uint32_t splay(SessionState* sessions, uint32_t root, int64_t time, int64_t reach) noexcept nogil:
    """Bring to the root the session that holds `time` and ends at `reach` or later, or else one next to that place.

    Group 0 is scratch.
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
    """Into the sessions that end before `reach`, and the rest, whose root is then their earliest."""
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
