#include "tool/bench/selections.h"

#include <math.h>
#include <stdlib.h>

enum { NOISE_POOL = 1 << 20, BINS = 1 << 13, REDRAWN_ROWS = 64, LATEST_KEYS = 128 };

typedef struct selector {
    float *noise; /* drawing each term anew would take seconds, so they are runs of these */
    int16_t *bins;
} selector;

static selector new_selector(int64_t keys) {
    const selector s = {must_calloc((size_t)(NOISE_POOL + keys), sizeof(float)),
                        must_calloc((size_t)keys, sizeof(int16_t))};
    for (int64_t i = 0; i < NOISE_POOL + keys; i++)
        s.noise[i] = (float)fmin(fmax(random_normal(), -4.5), 4.5);
    return s;
}

static void finish(selector s, hipkv_tensor slots) {
    free(s.noise);
    free(s.bins);
    bench_upload(slots);
}

static const float *draw_terms(const selector *s) {
    return s->noise + random_below(NOISE_POOL);
}

/* A score lies between -8 and 8. */
static int16_t bin_of(float score) {
    return (int16_t)((score + 8) * (BINS / 16.0F));
}

static void take_best(const selector *s, int64_t seen, int64_t first_slot,
                      const hipkv_tensor *slots, int64_t row) {
    int32_t counts[BINS] = {0};
    for (int64_t key = 0; key < seen; key++)
        counts[s->bins[key]]++;
    int64_t last_bin = BINS - 1, from_last_bin = slots->shape[1];
    while (counts[last_bin] < from_last_bin)
        from_last_bin -= counts[last_bin--];
    int32_t *to = host_element(slots, row, 0, 0);
    for (int64_t key = 0; key < seen; key++)
        if (s->bins[key] > last_bin || (s->bins[key] == last_bin && from_last_bin-- > 0))
            *to++ = (int32_t)(first_slot + key);
}

void select_for_drafts(hipkv_tensor slots, int64_t request_rows, int64_t keys, int64_t runs) {
    const selector s = new_selector(keys);
    const float *common = NULL;
    for (int64_t row = 0; row < slots.shape[0]; row++) {
        const float *own = draw_terms(&s);
        common = row % request_rows ? common : draw_terms(&s);
        for (int64_t key = 0; key < keys; key++)
            s.bins[key] = bin_of(common[key] + 0.1F * own[key]);
        take_best(&s, keys, row / request_rows % runs * keys, &slots, row);
    }
    finish(s, slots);
}

void select_for_prefill(hipkv_tensor slots, int64_t keys) {
    const selector s = new_selector(keys);
    const float *common = draw_terms(&s), *passing = NULL;
    for (int64_t row = 0; row < slots.shape[0]; row++) {
        const int64_t seen = keys - slots.shape[0] + row + 1;
        const float *own = draw_terms(&s);
        passing = row % REDRAWN_ROWS ? passing : draw_terms(&s);
        for (int64_t key = 0; key < seen; key++)
            s.bins[key] = bin_of(common[key] + 0.5F * passing[key] + 0.15F * own[key]);
        for (int64_t key = seen > LATEST_KEYS ? seen - LATEST_KEYS : 0; key < seen; key++)
            s.bins[key] = BINS - 1;
        take_best(&s, seen, 0, &slots, row);
    }
    finish(s, slots);
}

hipkv_tensor select_causally(bench_case *bench, hipkv_tensor slots) {
    const hipkv_tensor lengths = BENCH_TENSOR(bench, HIPKV_INT32, slots.shape[0]);
    for (int64_t row = 0; row < slots.shape[0]; row++) {
        set_index(&lengths, row, 0, row + 1);
        for (int64_t key = 0; key < slots.shape[1]; key++)
            set_index(&slots, row, key, key <= row ? key : -1);
    }
    bench_upload(slots);
    return bench_upload(lengths);
}
