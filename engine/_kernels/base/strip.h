/* The vector loop of the combiner, which maps rows to groups in a strip of adjacent panes. */
#ifndef FLOODMARK_STRIP_H
#define FLOODMARK_STRIP_H

#include <string.h>

#include "machine.h"

/* Sets out[i] to first + pane * stride + codes[i], where `pane` counts the steps from the span's start to times[i], or
 * to 0 if the time is outside the span. The division is exact in doubles if the span is shorter than 2^50. */
FM_VECTORIZED static void fm_group_by_pane(
    const int64_t *times, const uint16_t *codes, int64_t count, fm_span span, int64_t step, uint32_t first,
    uint32_t stride, uint32_t *out
) {
    double reciprocal = 1.0 / step;
    for (int64_t i = 0; i < count; i++) {
        uint64_t into = (uint64_t)(times[i] - span.start), inside = -(uint64_t)(into < span.length);
        /* These are the bits of the double 2^52 + into. Few processors can convert 64-bit integers in vectors. */
        uint64_t bits = (into & inside) | 0x4330000000000000ULL;
        double shifted;
        memcpy(&shifted, &bits, 8);
        int32_t pane = (int32_t)((shifted - 4503599627370495.5) * reciprocal);
        out[i] = (first + pane * stride + codes[i]) & (uint32_t)inside;
    }
}

#endif
