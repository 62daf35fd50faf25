# When windows expire. Only an upgrade sets `since` and `floor`: the lateness that it brings holds from the watermark's
# next rise, and what had expired stays so.
from libc.stdint cimport int64_t

from engine._kernels.base.arithmetic cimport END, earlier, later


cdef struct Lateness:
    int64_t span
    int64_t since       # the watermark at the upgrade
    int64_t floor       # the expiry there


cdef inline int64_t expiry_at(const Lateness* lateness, int64_t watermark) noexcept nogil:
    """Windows that end at or before this have expired."""
    if watermark <= lateness.since:
        return lateness.floor
    return END if watermark == END else max(earlier(watermark, lateness.span), lateness.floor)


cdef inline int64_t expires_at(const Lateness* lateness, int64_t end) noexcept nogil:
    """The watermark at which a window expires that has yet to."""
    return max(later(end, lateness.span), later(lateness.since, 1))
