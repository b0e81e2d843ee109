/* What the attention tests share. */
#ifndef HK_TESTS_ATTENTION_CHECK_H
#define HK_TESTS_ATTENTION_CHECK_H

#include <math.h>

#include "check.h"
#include "reference/attention_samples.h"

#define FOR_EACH_VARIANT(name)                                                                     \
    for (const char *name = hipkv_sparse_mla_variant(0); name; name = next_variant(name))

static inline const char *next_variant(const char *name) {
    int index = 0;
    while (strcmp(hipkv_sparse_mla_variant(index), name) != 0)
        index++;
    return hipkv_sparse_mla_variant(index + 1);
}

#define ASSERT_ATTENDS(sample)                                                                     \
    do {                                                                                           \
        const hipkv_sparse_mla_args *tried = &(sample)->args;                                      \
        const char *problem = twin_run_sparse_mla(tried, &(sample)->launch);                       \
        cr_assert_null(problem, "%s, %d splits, %d heads: %s",                                     \
                       tried->variant ? tried->variant : "default", tried->splits,                 \
                       (int)tried->out.shape[1], problem);                                         \
    } while (0)

#define ASSERT_EVERY_VARIANT_ATTENDS(sample)                                                       \
    FOR_EACH_VARIANT (each_variant) {                                                              \
        (sample)->args.variant = each_variant;                                                     \
        ASSERT_ATTENDS(sample);                                                                    \
    }

#endif
