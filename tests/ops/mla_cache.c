#include "check.h"

TestSuite(mla_cache, .fini = twin_free_all);

Test(mla_cache, any_layout_round_trips) {
    for (tensor_layout layout = 0; layout < LAYOUT_COUNT; layout++)
        FOR_EACH (hipkv_dtype, dtype, HIPKV_BF16, HIPKV_FP8_E4M3) {
            hipkv_cache cache =
                HIPKV_MAKE(hipkv_cache, .dtype = dtype, .page_size = 33, .num_pages = 3,
                           .page_stride = 40 * 576, .nope_dim = 512, .rope_dim = 64);
            allocate_cache(&cache, 0);
            const hipkv_launch launch = HIPKV_MAKE(hipkv_launch, .fault = new_fault());
            const hipkv_tensor slots = NEW_INDICES(HIPKV_INT32, 98, -1, 0, 99, 33, 1000);
            const hipkv_mla_set_args set =
                HIPKV_MAKE(hipkv_mla_set_args, .cache = &cache, .slots = slots,
                           .nope = fill_bits(NEW_TENSOR(dtype, layout, 6, 512)),
                           .rope = fill_bits(NEW_TENSOR(dtype, layout, 6, 64)));
            ASSERT_AGREES(mla_set, &set, &launch);
            ASSERT_FAULT(&launch, HIPKV_FAULT_SLOT, 3, 0);
            const hipkv_mla_get_args get =
                HIPKV_MAKE(hipkv_mla_get_args, .cache = &cache, .slots = slots,
                           .nope = NEW_TENSOR(dtype, layout, 6, 512),
                           .rope = NEW_TENSOR(dtype, layout, 6, 64));
            ASSERT_AGREES(mla_get, &get, &launch);
            twin_free_all();
        }
}
