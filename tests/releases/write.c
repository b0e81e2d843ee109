/* Prints the bytes of the caches of caches.h, as the library that it is linked to writes them.
 * 0.1.bin came from release 0.1 in the emulator, by the commands in docs/testing.md. */
#include <stdio.h>
#include <stdlib.h>

#include "caches.h"

static void must(hipkv_status status) {
    if (status) {
        fprintf(stderr, "%s\n", hipkv_last_error());
        exit(1);
    }
}

static void *upload(const void *host, size_t bytes) {
    void *device = NULL;
    must(hipkv_malloc(&device, bytes));
    must(hipkv_memcpy(device, host, bytes));
    return device;
}

static hipkv_tensor all_slots(int count) {
    int32_t slots[32];
    for (int slot = 0; slot < count; slot++)
        slots[slot] = slot;
    return hipkv_tensor_1d(upload(slots, (size_t)count * sizeof *slots), HIPKV_INT32, count);
}

static hipkv_tensor rows_of(const stored_cache *s, int first_head, int first_column, int width) {
    static float values[4096];
    const int rows = s->pages * s->page_size, heads = s->layout ? STORED_HEADS : 1;
    size_t count = 0;
    for (int slot = 0; slot < rows; slot++)
        for (int head = 0; head < heads; head++)
            for (int column = 0; column < width; column++)
                values[count++] = stored_value(s, slot, first_head + head, first_column + column);
    if (!count)
        return (hipkv_tensor){0};
    void *data = upload(values, count * sizeof *values);
    return s->layout ? hipkv_tensor_3d(data, HIPKV_FP32, rows, heads, width)
                     : hipkv_tensor_2d(data, HIPKV_FP32, rows, width);
}

static hipkv_status fill(const stored_cache *s, void *data, float *scales) {
    const hipkv_tensor slots = all_slots(s->pages * s->page_size), first = rows_of(s, 0, 0, s->dim);
    if (s->layout) {
        const hipkv_kv_cache cache = stored_kv_cache(s, data, scales);
        return hipkv_kv_set(&HIPKV_MAKE(hipkv_kv_set_args, .cache = &cache, .slots = slots,
                                        .keys = first,
                                        .values = rows_of(s, STORED_HEADS, 0, s->other_dim)),
                            NULL);
    }
    const hipkv_cache cache = stored_row_cache(s, data, scales);
    if (is_stored_indexer(s))
        return hipkv_indexer_set(
            &HIPKV_MAKE(hipkv_indexer_set_args, .cache = &cache, .slots = slots, .keys = first),
            NULL);
    return hipkv_mla_set(&HIPKV_MAKE(hipkv_mla_set_args, .cache = &cache, .slots = slots,
                                     .nope = first, .rope = rows_of(s, 0, s->dim, s->other_dim)),
                         NULL);
}

int main(void) {
    float *scales = upload(STORED_SCALES, sizeof STORED_SCALES);
    for (size_t i = 0; i < sizeof STORED_CACHES / sizeof *STORED_CACHES; i++) {
        char bytes[8192] = {0};
        const size_t size = (size_t)STORED_CACHES[i].bytes;
        void *data = upload(bytes, size);
        must(fill(&STORED_CACHES[i], data, scales));
        must(hipkv_memcpy(bytes, data, size));
        if (fwrite(bytes, 1, size, stdout) != size)
            return 1;
    }
    return fflush(stdout) != 0;
}
