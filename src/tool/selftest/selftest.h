/* To add an operation, define selftest_NAME in a file here, and list it at that file's end.
 *
 * A check returns null, or what went wrong. It starts from seed 0, and its mirrors are freed after
 * it. It must stay small, since the command also runs under sanitisers. */
#ifndef HK_TOOL_SELFTEST_H
#define HK_TOOL_SELFTEST_H

#include "harness/samples.h"
#include "reference/reference.h"

typedef struct selftest {
    const char *name;
    const char *(*run)(void);
} selftest;
#define SELFTEST(name) {#name, selftest_##name}

/* Each file's checks end with an entry of zeros. */
extern const selftest primitives_selftests[], mla_copy_selftests[], sparse_mla_selftests[],
    formats_selftests[], steps_selftests[], topk_selftests[], indexer_selftests[],
    candidates_selftests[], mxfp4_selftests[], compress_selftests[], moves_selftests[];

/* The index-th of all checks, in the order in which they run, or null past the last. */
const selftest *selftest_at(int index);

/* Returns from the check if `expression`, such as a MIRROR_RUN, gives a problem. */
#define RETURN_PROBLEM(expression)                                                                 \
    do {                                                                                           \
        const char *found_problem = (expression);                                                  \
        if (found_problem)                                                                         \
            return found_problem;                                                                  \
    } while (0)

#endif
