#include "harness/generate.h"

#include "harness/probe.h"
#include "probes/generate.h"
#include "reference/mxfp4.h"

enum { E8M0_BIAS = 127 };

static int64_t blocks_for(int64_t threads) {
    return (threads + HK_GENERATE_THREADS - 1) / HK_GENERATE_THREADS;
}

/* The tensor as one of `rank` dimensions, with ones in front of its own. */
static hk_view view_of(const hipkv_tensor *tensor, int rank, int64_t *shape) {
    hk_view view = {.data = tensor->data, .dtype = tensor->dtype};
    for (int i = 0; i < rank; i++) {
        const int own = i - (rank - tensor->rank);
        shape[i] = own < 0 ? 1 : tensor->shape[own];
        view.strides[i] = own < 0 ? 0 : stride_of(tensor, own) * hk_dtype_bytes(tensor->dtype);
    }
    return view;
}

hipkv_tensor generate_normal(hipkv_tensor tensor, float mean, float deviation) {
    hk_generate_normal_params p = {.seed = random_bits(), .mean = mean, .deviation = deviation};
    p.out = view_of(&tensor, 3, p.shape);
    const int64_t *strides = p.out.strides;
    p.out.is_packed = strides[2] == hk_dtype_bytes(tensor.dtype) &&
                      ((intptr_t)tensor.data | strides[0] | strides[1] | p.shape[2] * 2) % 16 == 0;
    const int64_t threads_a_row = (p.shape[2] + HK_GENERATE_RUN - 1) / HK_GENERATE_RUN;
    HIP_MUST(probe_launch(&hk_generate_normal_kernel,
                          blocks_for(p.shape[0] * p.shape[1] * threads_a_row), &p, NULL));
    return tensor;
}

hipkv_tensor generate_distinct(hipkv_tensor indices, int64_t bound, int64_t runs) {
    int64_t shape[2];
    const hk_view out = view_of(&indices, 2, shape);
    const hk_generate_distinct_params p = {out, shape[0], shape[1], bound, runs, random_bits()};
    HIP_MUST(probe_launch(&hk_generate_distinct_kernel, blocks_for(p.rows * p.columns), &p, NULL));
    return indices;
}

/* [pages, page_size, width]: one part of every row, which starts at `first` in slot 0. */
static hipkv_tensor cache_part(const hipkv_cache *cache, char *first, hipkv_dtype dtype,
                               int64_t row_stride_bytes, int width) {
    const int64_t size = hk_dtype_bytes(dtype);
    hipkv_tensor part = hipkv_tensor_3d(first, dtype, cache->num_pages, cache->page_size, width);
    part.strides[0] = (int64_t)cache_bytes(cache) / cache->num_pages / size;
    part.strides[1] = row_stride_bytes / size;
    return part;
}

void generate_mxfp4(hipkv_tensor codes, hipkv_tensor scales) {
    generate_normal(codes, 128, 40);
    generate_normal(scales, E8M0_BIAS - 1, 0.5F);
}

void generate_cache(const hipkv_cache *cache) {
    enum { LOG2_CODE_DEVIATION = 5 };
    if (is_mxfp4(cache->format)) {
        generate_mxfp4(
            cache_part(cache, cache->data, HIPKV_UINT8, MXFP4_CODES, MXFP4_CODES),
            cache_part(cache, cache_row_scales(cache, 0), HIPKV_UINT8, MXFP4_SCALES, MXFP4_SCALES));
        return;
    }
    const float code_deviation = 1 << LOG2_CODE_DEVIATION;
    const int64_t stride = cache_row(cache, 1) - cache_row(cache, 0);
    if (cache->format == HIPKV_FORMAT_PLAIN) {
        generate_normal(
            cache_part(cache, cache->data, cache->dtype, stride, cache->nope_dim + cache->rope_dim),
            0, 1);
        return;
    }
    const format_layout layout = layout_of(cache->format);
    const int codes = cache_scaled_columns(cache);
    char *scales = cache_row_scales(cache, 0);
    const int64_t scale_stride = cache_row_scales(cache, 1) - scales;
    if (layout.has_e2m1) {
        generate_normal(cache_part(cache, cache->data, HIPKV_UINT8, stride, codes / 2), 128, 40);
        generate_normal(cache_part(cache, scales, HIPKV_FP8_E4M3, scale_stride, (int)layout.scales),
                        0.35F, 0.04F);
        return;
    }
    generate_normal(cache_part(cache, cache->data, cache->dtype, stride, codes), 0, code_deviation);
    if (layout.rope_at)
        generate_normal(cache_part(cache, cache_element(cache, 0, cache->nope_dim), HIPKV_BF16,
                                   stride, cache->rope_dim),
                        0, 1);
    if (layout.has_e8m0)
        generate_normal(cache_part(cache, scales, HIPKV_UINT8, scale_stride, (int)layout.scales),
                        E8M0_BIAS - LOG2_CODE_DEVIATION + 0.5F, 0.3F);
    else
        generate_normal(cache_part(cache, scales, HIPKV_FP32, scale_stride, cache->nope_dim / 128),
                        1 / code_deviation, 0.1F / code_deviation);
}
