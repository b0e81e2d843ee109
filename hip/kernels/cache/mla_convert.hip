// MLA rows between tensors and caches, or two caches, wherever more than a copy is needed.
#include "params/cache/mla_convert.h"

#include "device/entry.h"
#include "kernels/cache/mla_microscaled_rows.h"

namespace hipkv {

// The jobs that mla_convert.h lists.
enum mla_job { WRITE, QUANTIZE, ROTATE, GATHER, CONVERT, ANY };

// Restates as constants what the job says of the parameters, so that other jobs' code folds away.
// That halves the instructions of a row, which would otherwise take longer than its bytes.
template <mla_job JOB, int LOG2_GROUP_WIDTH = 0, int ROPE_WIDTH = 0>
HK_DEVICE mla_params specialize(mla_params p) {
    if (JOB == WRITE || JOB == QUANTIZE || JOB == ROTATE)
        assume_write_of_16bit_tensors(p);
    if (JOB == GATHER) {
        assume_aligned_cache(p.from);
        assume_16bit_tensors(p.to);
        p.conversions[HK_NOPE].sanitized_infinity = p.conversions[HK_ROPE].sanitized_infinity = 0;
    }
    if (JOB == CONVERT)
        p.from.cache.is_aligned = p.to.cache.is_aligned = true;
    if (JOB == WRITE || JOB == QUANTIZE || JOB == GATHER)
        p.makes_scales = JOB == QUANTIZE;
    if (JOB == QUANTIZE) {
        if (ROPE_WIDTH > 0)
            p.to.cache.zero_bytes = 0;
        p.log2_lanes = HK_MLA_QUANTIZE_LOG2_LANES;
        p.to.cache.log2_group_width = LOG2_GROUP_WIDTH;
        p.conversions[HK_ROPE].is_to_scaled = false;
        p.widths[HK_ROPE] = ROPE_WIDTH;
        p.to.parts[HK_ROPE].dtype = HIPKV_BF16;
        p.to.parts[HK_ROPE].strides[1] = 2;
    }
    if (JOB == ROTATE)
        p.widths[HK_ROPE] = 0;
    else if (JOB != ANY)
        p.rotation.angles.pairs = 0;
    return p;
}

template <mla_job JOB, int LOG2_GROUP_WIDTH = 0, int ROPE_WIDTH = HK_MLA_QUANTIZE_ROPE_WIDTH>
__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, JOB == ANY                        ? 1
                                                  : JOB == ROTATE || JOB == CONVERT ? 8
                                                                                    : 12)
    mla_convert(HK_KERNEL_ARGUMENT mla_params given, int64_t first_block) {
    const mla_params p = specialize<JOB, LOG2_GROUP_WIDTH, ROPE_WIDTH>(given);
    const int64_t block = begin_block(given, first_block);
    convert_or_rotate<JOB != ANY>(p, block, no_prologue{});
}

template <mla_job JOB>
__global__ void HK_LAUNCH_BOUNDS(HK_COPY_THREADS, 8)
    mla_microscaled(HK_KERNEL_ARGUMENT mla_params given, int64_t first_block) {
    mla_params p = specialize<JOB>(given);
    p.makes_scales = JOB == WRITE;
    if (JOB == WRITE) { // only the code for fp8 reads these
        p.to.cache.log2_group_width = HK_LOG2_MIN_GROUP_WIDTH + 1;
        p.to.cache.code_width = HK_MICROSCALED_WIDTH;
        p.to.cache.zero_bytes = 0;
    }
    const int64_t block = begin_block(given, first_block);
    microscaled_rows<true, JOB == GATHER, JOB == WRITE>::convert(p, block, no_prologue{});
}

} // namespace hipkv

#define MLA_KERNEL(name, ...)                                                                      \
    HK_KERNEL(name, HK_COPY_THREADS, 0, hipkv::mla_convert<hipkv::__VA_ARGS__>)
hk_kernel hk_mla_write_kernel = MLA_KERNEL("mla_write", WRITE);
hk_kernel hk_mla_quantize_kernels[HK_MLA_QUANTIZE_GROUP_WIDTHS] = {
    MLA_KERNEL("mla_quantize", QUANTIZE, HK_LOG2_MAX_GROUP_WIDTH),
    MLA_KERNEL("mla_quantize", QUANTIZE, HK_LOG2_MAX_GROUP_WIDTH - 1)};
hk_kernel hk_mla_quantize_nope_kernel =
    MLA_KERNEL("mla_quantize", QUANTIZE, HK_LOG2_MAX_GROUP_WIDTH, 0);
hk_kernel hk_mla_rotate_kernel = MLA_KERNEL("mla_rotate", ROTATE);
hk_kernel hk_mla_gather_kernel = MLA_KERNEL("mla_gather", GATHER);
hk_kernel hk_mla_convert_kernel = MLA_KERNEL("mla_convert", CONVERT);
hk_kernel hk_mla_convert_any_kernel = MLA_KERNEL("mla_convert_any", ANY);
hk_kernel hk_mla_microscaled_write_kernel =
    HK_KERNEL("mla_microscaled_write", HK_COPY_THREADS, 0, hipkv::mla_microscaled<hipkv::WRITE>);
hk_kernel hk_mla_microscaled_gather_kernel =
    HK_KERNEL("mla_microscaled_gather", HK_COPY_THREADS, 0, hipkv::mla_microscaled<hipkv::GATHER>);
