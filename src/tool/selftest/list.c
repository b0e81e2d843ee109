#include "tool/selftest/selftest.h"

/* The primitives come first, because a failure there explains those after it. */
static const selftest *const files[] = {
    primitives_selftests, mla_copy_selftests, sparse_mla_selftests, formats_selftests,
    steps_selftests,      topk_selftests,     indexer_selftests,    candidates_selftests,
    mxfp4_selftests,      compress_selftests, moves_selftests,      NULL};

const selftest *selftest_at(int index) {
    for (const selftest *const *file = files; *file; file++)
        for (const selftest *check = *file; check->name; check++)
            if (index-- == 0)
                return check;
    return NULL;
}
