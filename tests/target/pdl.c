/* Operations that follow a kernel which lets them start early, and only then writes their inputs.
 */
#include "attention_check.h"
#include "harness/primitives.h"

TestSuite(pdl, .fini = mirror_free_all);

/* The first launch of a kernel loads it, which takes longer than the producer idles. */
/* Uploads the mirrors, but with these bytes all ones on the device until a late kernel mends them.
 * Ones are NaN or padding. */
static void upload_late(void *input, size_t bytes, const hipkv_launch *launch) {
    void *right = mirror_alloc(bytes);
    memcpy(mirror_host(right), mirror_host(input), bytes);
    memset(mirror_host(input), 0xFF, bytes);
    mirror_upload();
    copy_late(input, right, bytes, launch);
}

Test(pdl, a_write_waits_for_its_slots_and_its_source) {
    const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .flags = HIPKV_LAUNCH_PDL);
    FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP8_E4M3)
        for (int round = 0; round < (has_small_sizes() ? 2 : 6); round++) {
            hipkv_cache cache = HIPKV_MAKE(hipkv_cache, .dtype = dtype, .page_size = 16,
                                           .num_pages = 1, .nope_dim = 512);
            allocate_cache(&cache, 0);
            const hipkv_mla_set_args set = HIPKV_MAKE(
                hipkv_mla_set_args, .cache = &cache, .slots = NEW_INDICES(HIPKV_INT32, 9),
                .nope = fill_value(NEW_TENSOR(HIPKV_BF16, LAYOUT_DENSE, 1, 512), 1));
            const hipkv_tensor *late = round % 2 ? &set.nope : &set.slots;
            upload_late(late->data, bytes_of(late), &launch);
            ASSERT_SUCCESS(hipkv_mla_set(&set, &launch));
            reference_mla_set(&set, &launch);
            ASSERT_NONE(mirror_difference());
            cr_assert_eq(cache_value(&cache, 9, 511), 1);
            mirror_free_all();
        }
}

Test(pdl, attention_waits_for_every_input) {
    MAKE_SAMPLE(sample, .rows = 1, .heads = 2, .keys = 40, .form = KEYS_WITH_LENGTHS,
                .cache_dtype = HIPKV_FP8_E4M3);
    hipkv_sparse_mla_args *args = &sample.args;
    args->live_count = new_count(1);
    sample.launch.flags = HIPKV_LAUNCH_PDL;
    const hipkv_tensor inputs[] = {
        args->q,
        args->sinks,
        sample.keys.slots,
        sample.keys.lengths,
        hipkv_tensor_1d(sample.cache.data, HIPKV_UINT8, (int64_t)cache_bytes(&sample.cache)),
        hipkv_tensor_1d((void *)sample.cache.scale, HIPKV_FP32, 1),
        hipkv_tensor_1d((void *)args->live_count, HIPKV_INT32, 1)};
    FOR_EACH_VARIANT (variant) {
        args->variant = variant;
        ASSERT_ATTENDS(&sample);
        for (int i = 0; i < COUNT_OF(inputs); i++) {
            fill_value(args->out, NAN);
            upload_late(inputs[i].data, bytes_of(&inputs[i]), &sample.launch);
            ASSERT_SUCCESS(hipkv_sparse_mla(args, &sample.launch));
            const char *problem = sparse_mla_difference(args, &sample.launch);
            cr_assert_null(problem, "%s, input %d: %s", variant, i, problem);
        }
    }
}
