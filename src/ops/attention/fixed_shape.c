#include <hipkv/fixed_shape.h>
#include <inttypes.h>

#include "core/tensor.h"
#include "params/attention/head_copy.h"

enum { HEAD_MULTIPLE = 16, MAX_HEADS = 1 << 30, MAX_DIM = 1 << 20 };
enum { V4_NOPE_DIM = 448, V4_ROPE_DIM = 64 };

int32_t hipkv_routes_to_sparse_mla(hipkv_dtype cache_dtype, int32_t head_dim, int32_t kv_lora_rank,
                                   int32_t num_prefills, int32_t num_decodes) {
    const bool is_fp8 = hipkv_dtype_size(cache_dtype) && (HK_TYPE(cache_dtype) & HK_FP8_TYPES);
    return !is_fp8 && head_dim == kv_lora_rank && (num_prefills > 0 || num_decodes > 0);
}

static void check_dims(hk_call *call, int32_t head_dim, int32_t nope_dim, int32_t rope_dim) {
    hk_check_range(call, "head_dim", head_dim, 1, INT32_MAX);
    hk_check_range(call, "nope_dim", nope_dim, 1, INT32_MAX);
    hk_check_range(call, "rope_dim", rope_dim, 0, INT32_MAX);
    const int64_t sum = (int64_t)nope_dim + rope_dim;
    HK_REQUIRE(call, head_dim == sum,
               "head_dim is %" PRId32 "; expected head_dim = nope_dim + rope_dim = %" PRId64,
               head_dim, sum);
}

hipkv_status hipkv_check_mla_dims(int32_t head_dim, int32_t nope_dim, int32_t rope_dim) {
    hk_call call = {.operation = __func__};
    check_dims(&call, head_dim, nope_dim, rope_dim);
    return call.status;
}

hipkv_status hipkv_check_deepseek_v4_dims(int32_t head_dim, int32_t nope_dim, int32_t rope_dim) {
    hk_call call = {.operation = __func__};
    check_dims(&call, head_dim, nope_dim, rope_dim);
    HK_REQUIRE(&call, nope_dim == V4_NOPE_DIM && rope_dim == V4_ROPE_DIM,
               "the row is %" PRId32 " + %" PRId32
               "; DeepSeek-V4 expects %d NoPE dims and %d RoPE dims",
               nope_dim, rope_dim, V4_NOPE_DIM, V4_ROPE_DIM);
    return call.status;
}

int32_t hipkv_padded_heads(int32_t heads) {
    if (heads < 1 || heads > MAX_HEADS)
        return 0;
    return (int32_t)hk_ceil_div(heads, HEAD_MULTIPLE) * HEAD_MULTIPLE;
}

/* Checks a tensor of any of the three ranks, and returns it as [rows, heads, dim]. */
static hk_tensor check_heads(hk_call *call, const char *name, const hipkv_tensor *given, int rank,
                             uint32_t allowed, int64_t rows, int64_t heads, int64_t dim) {
    const hk_shape shape = rank == 1   ? HK_SHAPE(heads)
                           : rank == 2 ? HK_SHAPE(rows, heads)
                                       : HK_SHAPE(rows, heads, dim);
    hk_tensor tensor = hk_check_tensor(call, name, given, allowed, shape);
    if (rank == 1) {
        tensor.view.strides[1] = tensor.view.strides[0];
        tensor.shape[1] = tensor.shape[0];
        tensor.shape[0] = 1;
    }
    if (shape.rank < 3)
        tensor.shape[2] = 1;
    return tensor;
}

static hipkv_status copy_heads(hk_call *call, const hipkv_pad_heads_args *args, bool is_padding) {
    const int rank = args->source.rank;
    const hk_tensor source = check_heads(call, "source", &args->source, rank, HK_ALL_TYPES, HK_ANY,
                                         HK_AT_LEAST(1), HK_ANY);
    const int64_t rows = source.shape[0], source_heads = source.shape[1], dim = source.shape[2];
    const hk_tensor out =
        check_heads(call, "out", &args->out, rank, HK_SAME_TYPE(source.view.dtype) | HK_OUTPUT,
                    rows, HK_AT_LEAST(is_padding ? source_heads : 1), dim);
    const int64_t out_heads = out.shape[1];
    if (!is_padding)
        hk_check_range(call, "out's number of heads", out_heads, 1, source_heads);
    hk_check_limit(call, "rows times out's heads", rows * out_heads, INT32_MAX);
    hk_check_limit(call, "a head's width", dim, MAX_DIM);
    if (call->status)
        return hk_end(call);

    const int64_t real = hk_min(source_heads, out_heads), padded = hk_max(source_heads, out_heads);
    const int64_t copies = padded % real ? 1 : padded / real;
    const hk_head_copy_params params = {
        .rows = hk_check_rows(call, rows, args->live_count),
        .source = source.view,
        .out = out.view,
        .out_heads = hk_divisor_of(out_heads),
        .source_heads = hk_divisor_of(source_heads),
        .repeats = hk_divisor_of(is_padding ? copies : 1),
        .step = is_padding ? 1 : (int32_t)copies,
        .dim = (int32_t)dim,
        .log2_lanes = hk_copy_log2_lanes(dim * hk_dtype_bytes(out.view.dtype)),
    };
    hk_launch(call, &hk_head_copy_kernel,
              hk_copy_blocks(dim ? rows * out_heads : 0, params.log2_lanes), &params);
    return hk_end(call);
}

hipkv_status hipkv_pad_heads(const hipkv_pad_heads_args *given, const hipkv_launch *launch) {
    hipkv_pad_heads_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    return copy_heads(&call, &args, true);
}

hipkv_status hipkv_unpad_heads(const hipkv_unpad_heads_args *given, const hipkv_launch *launch) {
    hipkv_unpad_heads_args args;
    hk_call call = HK_BEGIN(args, given, 0, launch);
    return copy_heads(&call, &args, false);
}
