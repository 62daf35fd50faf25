"""Implements `adaptive`, a watermark delay that is controlled by the share of rows that are lost as late.

For a given loss, the mean wait is least when every window closes as its late arrivals thin out to the same rate.

- An inner loop tracks a high percentile of the lags, called the level. Each lag above the level raises it by a step.
  The level also decays steadily, at a rate that balances those steps when the share `tail` of lags is above it.
- Short-term changes in the level help if lags drift, but not if late rows come in bursts, which are over by then.
  So the delay is a blend of the level and its long-run mean. The blend moves towards the level only if past changes
  in the level predicted late rows.
- An outer loop adjusts `tail` until rows are lost at the target rate. A lag above the delay is often harmless, since
  the row's window may still be open. `Observation.given` holds the watermark at which each row is really late.
- A partition that has lost more rows than its allowance uses a longer delay until it is back within it.
- A young log cannot show a lag longer than its age, so the watermark stands still while the level exceeds that age.
  Steps are large at first, and the delay has a margin. Both shrink as the allowance of lost rows grows.

A watermark cannot go back, so a sudden leap in event time is accepted only when several consecutive rows agree.
The code uses only + - * /, which give the same answer on every processor.
"""
cimport cython
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy, memset

from engine._kernels.base.arithmetic cimport END, UNSET, earlier, likely, unlikely
from engine._kernels.watermarks.estimator cimport Estimator, distance, whole_ticks
from engine._kernels.watermarks.generators cimport Observation


cdef enum:
    SILENT_ROWS = 7         # no watermark is proposed for the first rows
    WARM_UP_ROWS = 32       # for this many rows, the delay is twice the longest lag
    ROUND = 16              # the control loops run once per this many rows
    LEAP_ROWS = 8           # this many consecutive rows confirm a leap
    LEAP_PACES = 32         # a leap exceeds the level plus the time that this many rows usually span
    PACE_ROWS = 1024
    WORDS_OF_VERSION_1 = 17

cdef double AIM = 0.9           # losses come in bursts, so the target is a little below the allowance
cdef double STEP = 0.02, FIRST_STEP = 2, STEPS_TO_CALM = 6
cdef double FIRST_MARGIN = 1.5, LOSSES_TO_QUARTER_MARGIN = 5
cdef double HEADROOM = 1.2      # before its margin, the delay is at most this times the longest recent lag
cdef double PEAK_LOSSES = 20    # "recent" spans the number of rows in which this many may be lost
cdef double MEAN_SPANS = 5      # the long-run mean averages over about 1 / MEAN_SPANS of the log so far
cdef double BLEND_STEP = 0.75, BLEND_LAGS = 600     # `swings` averages over this many lags above the level
cdef double FIRST_INERTIA = 40, ALLOWANCE_PER_INERTIA = 3   # this many losses about halve `tail`
cdef double LEAST_TAILS = 16    # `tail` is at least loss / LEAST_TAILS, since it is slow to recover from lower
cdef double DEBT_WEIGHT = 1.5   # overspending by the whole allowance adds this many times the delay
# The outer loop and the mean slow down as the allowance grows. This cap keeps an old stream responsive.
cdef double MOST_ALLOWANCE = 10_000


cdef struct Controller:
    int64_t rows
    int64_t front           # the highest event time, excluding unconfirmed leaps
    int64_t watermark
    int64_t delay
    int64_t leap
    int64_t leap_rows, lowest_leap
    int64_t peak, peak_before, peak_until   # the longest lag of this period and the last, and the period's end
    int64_t round_front, round_late, round_beyond
    double level
    double tail
    double credit           # the allowance of lost rows that is still unused
    double pace             # how far the front moves for each row
    int64_t first           # the front after the warm-up; an age counted from a late row would be too high
    int64_t whole_level
    int64_t round_behind    # rows below the watermark
    int64_t level_mark          # the watermark that the level alone would give
    double mean
    double blend        # from 0, where the delay is the mean, to 1, where it is the level
    double swings           # the recent sum of the level's deviations, which scales the steps of `blend`


cdef inline void begin_round(Controller* control) noexcept nogil:
    control.round_front = control.front
    control.round_late = control.round_beyond = control.round_behind = 0


cdef inline void move_level(Controller* control, double ceiling) noexcept nogil:
    cdef double pace = distance(control.front, control.round_front) / <double>ROUND
    cdef double step = STEP + FIRST_STEP / (1 + control.tail * control.rows / STEPS_TO_CALM)
    cdef int64_t _row
    control.pace += (pace - control.pace) * ROUND / min(control.rows, <int64_t>PACE_ROWS)
    # Half of the shrinking goes by rows and half by time, so that a lull shortens the delay too.
    cdef double elapsed = ROUND * (1 + min(pace / control.pace, 16.0)) / 2 if control.pace > 0 else ROUND
    for _row in range(control.round_beyond):
        control.level += step * (control.level + control.pace / 4 + 1)
    control.level = min(control.level / (1 + step * control.tail * elapsed), ceiling)
    control.whole_level = whole_ticks(control.level)


cdef inline void move_blend(Controller* control) noexcept nogil:
    """Move the blend towards the level if the level's deviation from the mean predicted this round's late rows."""
    # This watermark cannot fall, so a level that jumps only after a burst of late rows gets no credit.
    cdef double held = distance(control.front, control.level_mark), expected = ROUND * control.tail
    cdef double swing = (held - control.mean) / (held + control.mean + 1)
    control.swings = control.swings * (1 - expected / BLEND_LAGS) + fabs(swing) * expected
    control.blend += BLEND_STEP * swing * (control.round_behind - expected) / (control.swings + 1)
    control.blend = min(max(control.blend, 0.0), 1.0)


@cython.final
cdef class AdaptiveGenerator(Estimator):
    cdef double loss

    def __cinit__(self, double loss):
        if not 0 < loss < 1:
            raise ValueError("adaptive needs a loss between 0 and 1")
        self.loss, self.record_size = AIM * loss, sizeof(Controller)

    cdef int observe(self, const Observation* observation, int64_t* proposals) except -1 nogil:
        cdef Controller* records = <Controller*>self.records
        cdef const int64_t* times = observation.times
        cdef const int64_t* deadlines = observation.given
        cdef const uint32_t* numbers = observation.partitions
        cdef Py_ssize_t i
        cdef Controller only
        if deadlines == NULL:
            raise TypeError("adaptive needs each row's deadline")
        if self.is_alone():
            only = records[0]
            for i in range(observation.count):
                proposals[i] = self.take(&only, times[i], deadlines[i])
            records[0] = only
            return 0
        for i in range(observation.count):
            proposals[i] = self.take(records + numbers[i], times[i], deadlines[i])

    cdef inline int64_t take(self, Controller* control, int64_t time, int64_t deadline) noexcept nogil:
        if unlikely(time == UNSET):
            return UNSET
        if unlikely(control.rows == 0):
            control.front = control.round_front = time
            control.watermark = control.level_mark = UNSET
            control.delay = control.whole_level = control.leap = END
        control.rows += 1
        cdef int64_t front = max(control.front, time)
        if unlikely(distance(front, control.front) > control.leap):
            front = time = self.confirm_leap(control, time)
        else:
            control.leap_rows = 0
        cdef int64_t lag = distance(front, time)
        control.front, control.peak = front, max(control.peak, lag)
        control.round_beyond += lag > control.whole_level
        control.round_behind += time < control.watermark
        control.round_late += control.watermark >= deadline
        if unlikely(control.rows <= WARM_UP_ROWS):
            self.warm_up(control)
            if control.rows <= SILENT_ROWS:
                return UNSET
        elif unlikely(control.rows & (ROUND - 1) == 0):
            self.adjust_delay(control)
        if likely(distance(front, control.first) >= control.whole_level):
            control.watermark = max(control.watermark, earlier(front, control.delay))
        return control.watermark

    cdef inline int64_t confirm_leap(self, Controller* control, int64_t time) noexcept nogil:
        """Count a row that leaps ahead, and return the front, which moves only once enough such rows agree."""
        control.lowest_leap = min(control.lowest_leap, time) if control.leap_rows else time
        control.leap_rows = (control.leap_rows + 1) % LEAP_ROWS
        return control.front if control.leap_rows else control.lowest_leap

    cdef inline void warm_up(self, Controller* control) noexcept nogil:
        control.mean = control.level = 2.0 * control.peak
        control.tail = min(self.loss, 0.5)
        if control.first != UNSET:  # see `read`
            control.first = control.front
        control.delay = control.whole_level = whole_ticks(control.level)
        control.pace += (distance(control.front, control.round_front) - control.pace) / control.rows
        if control.rows > SILENT_ROWS:
            control.leap = whole_ticks(control.level + LEAP_PACES * control.pace + 1)
        control.credit += self.loss - control.round_late
        begin_round(control)

    cdef inline void adjust_delay(self, Controller* control) noexcept nogil:
        cdef double allowance = min(self.loss * control.rows, MOST_ALLOWANCE)
        cdef double ceiling = HEADROOM * max(control.peak, control.peak_before)
        cdef bint is_young = distance(control.front, control.first) < control.whole_level
        self.move_tail(control, allowance, is_young)
        move_level(control, ceiling)
        control.level_mark = max(control.level_mark, earlier(control.front, control.whole_level))
        if is_young:
            control.mean = control.level
        else:
            control.mean += (control.level - control.mean) * min(MEAN_SPANS * ROUND * self.loss / allowance, 1.0)
            move_blend(control)

        cdef double delay = control.mean + control.blend * (control.level - control.mean)
        if control.credit < 0:
            delay *= 1 - control.credit / (1 + allowance / DEBT_WEIGHT)
        cdef double maturity = 1 + allowance / LOSSES_TO_QUARTER_MARGIN
        control.delay = whole_ticks(min(delay, ceiling) * (1 + FIRST_MARGIN / (maturity * maturity)))
        control.leap = whole_ticks(control.level + LEAP_PACES * control.pace + 1)
        if control.rows >= control.peak_until and control.credit >= 0:
            control.peak_before, control.peak = control.peak, 0
            control.peak_until = control.rows + min(whole_ticks(PEAK_LOSSES / self.loss), control.rows)
        begin_round(control)

    cdef inline void move_tail(self, Controller* control, double allowance, bint is_young) noexcept nogil:
        cdef double saved = ROUND * self.loss - control.round_late
        cdef double change = saved / (FIRST_INERTIA + allowance / ALLOWANCE_PER_INERTIA)
        control.credit += saved
        if change < 0:
            control.tail /= 1 - change
        elif control.credit >= 0 and not is_young:
            control.tail *= 1 + change
        control.tail = min(max(control.tail, self.loss / LEAST_TAILS), max(self.loss, 0.5))

    cdef int read(self, void* record, const int64_t* words, Py_ssize_t count) except -1:
        """Load a record. An older, shorter one uses its level as its delay, and counts as old if it has no age."""
        cdef Controller whole
        if count != WORDS_OF_VERSION_1 and count != WORDS_OF_VERSION_1 + 1:
            return Estimator.read(self, record, words, count)
        memset(&whole, 0, sizeof(Controller))
        whole.first = UNSET
        memcpy(&whole, words, 8 * count)
        whole.whole_level = whole_ticks(whole.level) if whole.level >= 0 else 0
        whole.level_mark, whole.mean, whole.blend = whole.watermark, whole.level, 1
        return Estimator.read(self, record, <const int64_t*>&whole, sizeof(Controller) // 8)

    cdef bint check(self, const void* record) noexcept:
        cdef const Controller* control = <const Controller*>record
        return (
            0 <= control.rows < END // 4
            and min(control.delay, control.whole_level, control.leap, control.peak, control.peak_before) >= 0
            and min(control.round_late, control.round_beyond, control.round_behind) >= 0
            and max(control.round_late, control.round_beyond, control.round_behind) <= ROUND
            and 0 <= control.leap_rows < LEAP_ROWS
            and (control.leap_rows == 0 or control.front <= control.lowest_leap)
            and max(control.round_front, control.first, control.level_mark) <= control.front
            and 0 <= control.level < 1e20
            and 0 <= control.mean < 1e20
            and 0 <= control.blend <= 1
            and 0 <= control.swings < 1e20
            and 0 <= control.tail <= 1
            and -1e19 < control.credit < 1e19
            and 0 <= control.pace < 1e20
        )
