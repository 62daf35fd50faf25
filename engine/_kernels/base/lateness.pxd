# Computes when windows expire under the allowed lateness. Only a job upgrade sets `since` and `floor`: the new lateness
# applies from the watermark's next advance, and windows that had expired stay expired.
from libc.stdint cimport int64_t

from engine._kernels.base.arithmetic cimport END, earlier, later


cdef struct Lateness:
    int64_t span
    int64_t since       # the watermark at the upgrade
    int64_t floor       # the expiry at the upgrade


cdef inline int64_t expiry_at(const Lateness* lateness, int64_t watermark) noexcept nogil:
    """Return the expiry for a watermark. Windows that end at or before the expiry have expired."""
    if watermark <= lateness.since:
        return lateness.floor
    return END if watermark == END else max(earlier(watermark, lateness.span), lateness.floor)


cdef inline int64_t expires_at(const Lateness* lateness, int64_t end) noexcept nogil:
    """Return the watermark at which a live window with this end will expire."""
    return max(later(end, lateness.span), later(lateness.since, 1))
