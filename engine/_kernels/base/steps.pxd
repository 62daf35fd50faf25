# What the watermark scan hands to the windows: every move of the watermark or the clock, in order.
# It is all that windows know of time, so any thread or machine that is given it reaches the same answer.
from libc.stdint cimport int64_t


cdef struct TimeStep:
    int64_t row         # it takes effect just before this row is judged
    int64_t watermark
    int64_t clock
