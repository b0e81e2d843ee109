#include "harness/compress_samples.h"
#include "tool/selftest/selftest.h"

enum { OVERLAP = HIPKV_COMPRESS_OVERLAP, ROUND = HIPKV_COMPRESS_ROUND_ROTATED };

/* Between them they reach every kernel. Each has a chunk that stops inside a group, the rest, and a
 * decode step. */
static const char *selftest_compress(void) {
    static const compress_shape shapes[] = {
        {.ratio = 4, .flags = OVERLAP | ROUND, .page_size = 4, .dtype = HIPKV_FP32},
        {.ratio = 2, .page_size = 3, .dtype = HIPKV_FP32},
        {.ratio = 16, .state = STATE_IN_RINGS, .page_size = 16, .dtype = HIPKV_FP32},
        {.ratio = 2, .flags = ROUND, .state = STATE_IN_RINGS, .page_size = 2, .dtype = HIPKV_BF16},
        {.ratio = 1,
         .flags = HIPKV_COMPRESS_ROUND_NORMED,
         .state = NO_STATE,
         .page_size = 1,
         .dtype = HIPKV_FP32},
        {.ratio = 2,
         .state = NO_STATE,
         .page_size = 1,
         .dtype = HIPKV_FP16,
         .layout = LAYOUT_STRIDED}};
    static const hipkv_format formats[] = {HIPKV_FORMAT_DEEPSEEK_V4, HIPKV_FORMAT_INDEXER,
                                           HIPKV_FORMAT_DEEPSEEK_V41_FP4};
    for (int i = 0; i < COUNT_OF(formats) * COUNT_OF(shapes); i++) {
        compress_shape shape = shapes[i / COUNT_OF(formats)];
        shape.format = formats[i % COUNT_OF(formats)];
        shape.cache_dtype = i % 2 ? HIPKV_FP8_E4M3 : HIPKV_FP8_E4M3_FNUZ;
        shape.most_tokens = 24;
        compress_sample sample;
        make_compress_sample(&sample, shape);
        sample.args.scaling.is_power_of_two = shape.format == HIPKV_FORMAT_INDEXER;
        if (shape.ratio == 2)
            sample.args.gate_bias = (hipkv_tensor){0};
        next_compress_step(&sample, (int64_t[]){shape.ratio - 1, 0, 1});
        RETURN_PROBLEM(MIRROR_RUN(compress, &sample.args, NULL));
        next_compress_step(&sample, (int64_t[]){5, 0, 1});
        RETURN_PROBLEM(MIRROR_RUN(compress, &sample.args, NULL));
        next_compress_step(&sample, (int64_t[]){1, 1, 2});
        sample.args.flags |= shape.state == STATE_IN_PAGES ? HIPKV_COMPRESS_DECODE : 0;
        RETURN_PROBLEM(MIRROR_RUN(compress, &sample.args, NULL));
    }
    return NULL;
}

const selftest compress_selftests[] = {SELFTEST(compress), {0}};
