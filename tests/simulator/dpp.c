/* DPP: a vector instruction takes its first source from another lane. A row has 16 lanes, and a
 * bank is the same four lanes of each row. */
#include <stdlib.h>

#include "machine.h"

enum { ROW_LANES = 16, BANK_LANES = 4, NO_LANE = -1 };

/* The lane whose value `lane` gets. Returns false unless the word is a known pattern. */
static bool find_source(const char *word, int lane, int *source) {
    const int in_row = lane % ROW_LANES, row_start = lane - in_row;
    const char *colon = strchr(word, ':');
    const int amount = colon ? (int)strtol(colon + 1, NULL, 10) : 0;
    if (strncmp(word, "quad_perm:[", strlen("quad_perm:[")) == 0)
        *source = lane - lane % 4 + (word[strlen("quad_perm:[") + 2 * (lane % 4)] - '0');
    else if (strncmp(word, "row_shr:", strlen("row_shr:")) == 0)
        *source = in_row >= amount ? lane - amount : NO_LANE;
    else if (strncmp(word, "row_ror:", strlen("row_ror:")) == 0)
        *source = in_row >= amount ? lane - amount : lane + ROW_LANES - amount;
    else if (strcmp(word, "row_half_mirror") == 0)
        *source = lane - lane % 8 + 7 - lane % 8;
    else if (strcmp(word, "row_bcast:15") == 0)
        *source = lane > 15 ? row_start - 1 : NO_LANE;
    else if (strcmp(word, "row_bcast:31") == 0)
        *source = lane > 31 ? 31 : NO_LANE;
    else
        return false;
    return true;
}

bool read_dpp_pattern(const char *word, dpp_control *to) {
    FOR_LANES (lane) {
        int source = 0;
        if (!find_source(word, lane, &source))
            return false;
        to->sources[lane] = (int16_t)source;
    }
    return to->is_used = true;
}

uint64_t move_by_dpp(const dpp_control *control, uint64_t exec, const uint32_t *from,
                     uint32_t *to) {
    uint64_t written = 0;
    FOR_LANES (lane) {
        const int source = control->sources[lane];
        const bool has_source = source != NO_LANE && exec >> source & 1;
        const bool is_enabled = control->row_mask >> lane / ROW_LANES & 1 &&
                                control->bank_mask >> lane % ROW_LANES / BANK_LANES & 1;
        to[lane] = has_source ? from[source] : 0;
        written |= (uint64_t)(is_enabled && (has_source || control->bound_ctrl)) << lane;
    }
    return written & exec;
}
