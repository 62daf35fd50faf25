# The second-level cache can wait for several times as many reads as the first, so loops over large tables prefetch into
# that one, and further ahead.
cdef extern from * nogil:
    """
    static inline void fm_prefetch_far(const void *address) {
        __builtin_prefetch(address, 0, 2);
        __asm__ volatile("");
    }
    """
    void prefetch_far "fm_prefetch_far"(const void* address)


cdef enum:
    FAR_AHEAD = 32
