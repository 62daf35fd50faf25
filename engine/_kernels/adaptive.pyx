"""`adaptive`: a delay that is steered by the rows that it loses.

For a given loss, the mean wait is least when every window closes as its stragglers thin out to the same rate. So:

- An inner loop follows a high percentile of the lags. A lag beyond the delay lengthens it by a step, and it shrinks
  all the while, just so fast that the two balance when the share `tail` of the lags lies beyond it.
- An outer loop moves `tail` until rows are lost at the wanted rate. A lag beyond the delay is often harmless, since
  the row's window may still be open: `Sight.given` holds the watermark at which each row is really late.
- A partition that has lost more than its due is in debt, and waits longer until it is not.

A watermark cannot be taken back, so a sudden leap of event time is believed only when several rows in a row agree.
Only + - * / are used, which give the same answer on every processor.
"""
cimport cython
from libc.stdint cimport int64_t

from engine._kernels.base cimport END, UNSET, earlier, unlikely
from engine._kernels.estimator cimport Estimator, distance, whole_ticks
from engine._kernels.strategies cimport Sight


cdef enum:
    SILENT_ROWS = 7         # no watermark before there is something to go by
    OPENING_ROWS = 32       # the delay is twice the longest lag, until the loops take over
    ROUND = 16              # rows between two turns of the loops
    WITNESSES = 8           # rows in a row that confirm a leap
    LEAP_PACES = 32         # a leap goes further than the delay and this many rows' worth of time
    PACE_ROWS = 1024

cdef double AIM = 0.9           # losses come in lumps, so a little of the allowance is kept back
cdef double STEP = 0.03
cdef double HEADROOM = 1.25     # the delay stays within this of the longest recent lag
cdef double PEAK_LOSSES = 4     # "recent" is as many rows as may lose this many
# The outer loop calms down as the allowance grows, but only so far, or an old stream would no longer react.
cdef double MOST_ALLOWANCE = 10_000


cdef struct Helm:
    int64_t rows
    int64_t front           # M, but for leaps in doubt
    int64_t watermark
    int64_t delay
    int64_t leap
    int64_t witnesses, lowest_witness
    int64_t peak, peak_before, peak_until   # the longest lags of this stretch of rows and the last; when it ends
    int64_t round_front, round_late, round_beyond
    double level            # the inner loop's delay
    double tail
    double credit           # rows that might have been lost and were not
    double pace             # how far the front moves for each row


@cython.final
cdef class Adaptive(Estimator):
    cdef double loss

    def __cinit__(self, double loss):
        if not 0 < loss < 1:
            raise ValueError("adaptive needs a loss between 0 and 1")
        self.loss, self.record_size = AIM * loss, sizeof(Helm)

    cdef int observe(self, const Sight* sight, int64_t* proposals) except -1 nogil:
        cdef Helm* helm
        cdef int64_t time, lag, front
        cdef Py_ssize_t i
        if sight.given == NULL:
            with gil:
                raise TypeError("adaptive needs each row's deadline")
        for i in range(sight.count):
            helm, time = <Helm*>self.records + sight.partitions[i], sight.times[i]
            if unlikely(time == UNSET):
                proposals[i] = UNSET
                continue
            if unlikely(helm.rows == 0):
                helm.front, helm.round_front, helm.watermark, helm.delay, helm.leap = time, time, UNSET, END, END
            helm.rows += 1
            front = max(helm.front, time)
            if unlikely(distance(front, helm.front) > helm.leap):
                front = time = self.doubt(helm, time)
            else:
                helm.witnesses = 0
            lag = distance(front, time)
            helm.front, helm.peak = front, max(helm.peak, lag)
            helm.round_beyond += lag > helm.delay
            helm.round_late += helm.watermark >= sight.given[i]
            if unlikely(helm.rows <= OPENING_ROWS):
                self.open(helm)
                if helm.rows <= SILENT_ROWS:
                    proposals[i] = UNSET
                    continue
            elif unlikely(helm.rows & (ROUND - 1) == 0):
                self.steer(helm)
            proposals[i] = helm.watermark = max(helm.watermark, earlier(front, helm.delay))
        return 0

    cdef int64_t doubt(self, Helm* helm, int64_t time) noexcept nogil:
        """Gives the front after a row that leaps."""
        helm.lowest_witness = min(helm.lowest_witness, time) if helm.witnesses else time
        helm.witnesses = (helm.witnesses + 1) % WITNESSES
        return helm.front if helm.witnesses else helm.lowest_witness

    cdef void open(self, Helm* helm) noexcept nogil:
        helm.level, helm.tail = 2.0 * helm.peak, min(4 * self.loss, 0.5)
        helm.delay = whole_ticks(helm.level)
        helm.pace += (distance(helm.front, helm.round_front) - helm.pace) / helm.rows
        if helm.rows > SILENT_ROWS:
            helm.leap = whole_ticks(helm.level + LEAP_PACES * helm.pace + 1)
        helm.credit += self.loss - helm.round_late
        helm.round_front, helm.round_late, helm.round_beyond = helm.front, 0, 0

    cdef void steer(self, Helm* helm) noexcept nogil:
        cdef double allowance = min(self.loss * helm.rows, MOST_ALLOWANCE)
        cdef double saved = ROUND * self.loss - helm.round_late
        cdef double change = saved / (10 + allowance / 20)
        cdef double pace = distance(helm.front, helm.round_front) / <double>ROUND
        cdef double ceiling = HEADROOM * max(helm.peak, helm.peak_before)
        cdef double elapsed, debt
        cdef int64_t _row
        helm.credit += saved
        if change < 0:
            helm.tail /= 1 - change
        elif helm.credit >= 0:
            helm.tail *= 1 + change
        helm.tail = min(max(helm.tail, self.loss / 64), max(self.loss, 0.5))
        helm.pace += (pace - helm.pace) * ROUND / min(helm.rows, <int64_t>PACE_ROWS)

        # Half of the shrinking goes by rows and half by time, so that a lull shortens the delay too.
        elapsed = ROUND * (1 + min(pace / helm.pace, 16.0)) / 2 if helm.pace > 0 else ROUND
        for _row in range(helm.round_beyond):
            helm.level += STEP * (helm.level + helm.pace / 4 + 1)
        helm.level = min(helm.level / (1 + STEP * helm.tail * elapsed), ceiling)
        debt = max(-helm.credit, 0.0) / (1 + allowance / 4)
        helm.delay = whole_ticks(min(helm.level * (1 + 3 * debt), ceiling))
        helm.leap = whole_ticks(helm.level + LEAP_PACES * helm.pace + 1)

        if helm.rows >= helm.peak_until and helm.credit >= 0:
            helm.peak_before, helm.peak = helm.peak, 0
            helm.peak_until = helm.rows + min(whole_ticks(PEAK_LOSSES / self.loss), helm.rows)
        helm.round_front, helm.round_late, helm.round_beyond = helm.front, 0, 0

    cdef bint check(self, const void* record) noexcept:
        cdef const Helm* helm = <const Helm*>record
        return (
            0 <= helm.rows < END // 4
            and min(helm.delay, helm.leap, helm.peak, helm.peak_before, helm.round_late, helm.round_beyond) >= 0
            and max(helm.round_late, helm.round_beyond) <= ROUND
            and 0 <= helm.witnesses < WITNESSES
            and (helm.witnesses == 0 or helm.front <= helm.lowest_witness)
            and helm.round_front <= helm.front
            and 0 <= helm.level < 1e20
            and 0 <= helm.tail <= 1
            and -1e19 < helm.credit < 1e19
            and 0 <= helm.pace < 1e20
        )
