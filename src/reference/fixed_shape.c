#include <string.h>

#include "reference/reference.h"

static int64_t heads_of(const hipkv_tensor *tensor) {
    return tensor->shape[tensor->rank > 1];
}

static void *head_element(const hipkv_tensor *tensor, int64_t row, int64_t head, int64_t column) {
    return tensor->rank == 1 ? host_element(tensor, head, 0, 0)
                             : host_element(tensor, row, head, column);
}

static void copy_head(const hipkv_pad_heads_args *args, int64_t to, int64_t from) {
    const hipkv_tensor *out = &args->out;
    const int64_t rows = out->rank > 1 ? out->shape[0] : 1, zero = 0;
    const int64_t live = count_live(args->live_count, rows);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < (out->rank == 3 ? out->shape[2] : 1); column++)
            memcpy(head_element(out, row, to, column),
                   row < live ? head_element(&args->source, row, from, column) : &zero,
                   hipkv_dtype_size(out->dtype));
}

REFERENCE(pad_heads) {
    (void)launch;
    const int64_t heads = heads_of(&args->source), padded = heads_of(&args->out);
    for (int64_t j = 0; j < padded; j++)
        copy_head(args, j, padded % heads == 0 ? j / (padded / heads) : j % heads);
}

REFERENCE(unpad_heads) {
    (void)launch;
    const int64_t heads = heads_of(&args->out), padded = heads_of(&args->source);
    for (int64_t j = 0; j < heads; j++)
        copy_head(args, j, padded % heads == 0 ? j * (padded / heads) : j);
}
