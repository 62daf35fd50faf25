# The state of `increase` over readings that come in order.
from libc.stdint cimport int64_t, uint64_t

from engine._kernels.aggregates.numbers cimport add_wide
from engine._kernels.base.arithmetic cimport as_bits, as_real


cdef struct Increase:
    uint64_t total[2]       # a double, or an integer as for `ExactSum`
    uint64_t last
    uint64_t has_readings


cdef inline void add_reading(Increase* state, uint64_t reading, bint real, bint signed) noexcept nogil:
    """Add the rise from the last reading to this one. A fall is a restart from 0."""
    cdef uint64_t[2] rise
    cdef double now = as_real(reading), before = as_real(state.last)
    if state.has_readings and real:
        state.total[0] = as_bits(as_real(state.total[0]) + (now if now < before else now - before))
    elif state.has_readings:
        if <int64_t>reading < <int64_t>state.last if signed else reading < state.last:
            rise[0], rise[1] = reading, -(reading >> 63) if signed else 0
        else:
            rise[0], rise[1] = reading - state.last, 0
        add_wide(state.total, rise, 2)
    state.last, state.has_readings = reading, True
