#include "reference/mxfp4.h"

#include <math.h>

#include "reference/convert.h"

enum { GROUP = MXFP4_WIDTH / MXFP4_SCALES, BIAS = 127 };

int64_t mxfp4_offset(hipkv_format format, int64_t page_size, int64_t t, int64_t i) {
    const int64_t s = i - MXFP4_CODES;
    if (format == HIPKV_FORMAT_INDEXER_MXFP4)
        return s < 0 ? 64 * t + i : 64 * page_size + 4 * t + s;
    if (format == HIPKV_FORMAT_INDEXER_MXFP4_SHUFFLED)
        return s < 0 ? t / 32 * 2048 + i / 16 * 512 + t % 32 * 16 + i % 16
                     : 64 * page_size + t / 32 * 128 + s % 2 * 64 + t % 32 * 2 + s / 2;
    if (format == HIPKV_FORMAT_INDEXER_MXFP4_CODES)
        return t / 64 * 4096 + i / 16 * 1024 + t % 64 * 16 + i % 16;
    return t / 64 * 256 + 64 * i + t % 16 * 4 + t % 64 / 16;
}

mxfp4_row mxfp4_in_cache(const hipkv_cache *cache, const hipkv_cache *scale_cache, int64_t slot) {
    const int64_t t = slot % cache->page_size;
    uint8_t *page = mirror_host(cache_row(cache, slot - t));
    uint8_t *scale_page = scale_cache ? mirror_host(cache_row(scale_cache, slot - t)) : NULL;
    mxfp4_row row;
    for (int i = 0; i < MXFP4_BYTES; i++)
        row.bytes[i] = scale_cache && i >= MXFP4_CODES
                           ? scale_page + mxfp4_offset(scale_cache->format, 0, t, i - MXFP4_CODES)
                           : page + mxfp4_offset(cache->format, cache->page_size, t, i);
    return row;
}

mxfp4_row mxfp4_in_tensors(const hipkv_tensor *codes, const hipkv_tensor *scales, int64_t row,
                           int64_t head) {
    mxfp4_row found;
    for (int i = 0; i < MXFP4_BYTES; i++) {
        const hipkv_tensor *part = i < MXFP4_CODES ? codes : scales;
        found.bytes[i] = part->rank == 3 ? host_element(part, row, head, i % MXFP4_CODES)
                                         : host_element(part, row, i % MXFP4_CODES, 0);
    }
    return found;
}

void read_mxfp4(const mxfp4_row *row, double *values) {
    for (int d = 0; d < MXFP4_WIDTH; d++) {
        const int exponent = *row->bytes[MXFP4_CODES + d / GROUP];
        values[d] = exponent == 255 ? NAN : ldexp(read_e2m1(row->bytes[d / 2], d), exponent - BIAS);
    }
}

void write_mxfp4(const mxfp4_row *row, const float *values, hipkv_scaling scaling) {
    scaling.is_power_of_two = true;
    if (scaling.divisor == 0)
        scaling.divisor = 6;
    for (int first = 0; first < MXFP4_WIDTH; first += GROUP) {
        stored_number group[GROUP];
        for (int i = 0; i < GROUP; i++)
            group[i] = (stored_number){.dtype = HIPKV_FP32, .host = (void *)&values[first + i]};
        const double scale = scale_for_numbers(group, GROUP, HIPKV_UINT8, scaling);
        *row->bytes[MXFP4_CODES + first / GROUP] = (uint8_t)(ilogb(scale) + BIAS);
        for (int d = first; d < first + GROUP; d++)
            write_e2m1(row->bytes[d / 2], d, values[d] / scale);
    }
}
