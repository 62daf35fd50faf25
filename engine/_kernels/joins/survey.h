/* Describes an array of row numbers, in which -1 stands for no row, in one vector loop. */
#include "machine.h"

typedef struct {
    int32_t lowest, highest; /* of the rows that are there; `highest` is -1 if none is */
    int32_t signs;           /* negative if a row is missing */
    int32_t jumps;           /* 0 if each row is the one before it plus 1 */
} fm_row_survey;

FM_VECTORIZED static fm_row_survey fm_survey_rows(const int32_t *rows, int64_t count) {
    int32_t lowest = INT32_MAX, highest = -1, signs = 0, jumps = 0, first = count ? rows[0] : 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t row = rows[i], present = row & INT32_MAX;
        lowest = present < lowest ? present : lowest;
        highest = row > highest ? row : highest;
        signs |= row;
        jumps |= row - first - (int32_t)i;
    }
    return (fm_row_survey){lowest, highest, signs, jumps};
}
