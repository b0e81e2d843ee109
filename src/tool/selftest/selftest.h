/* To add an operation, define selftest_NAME in a file here and add a line to list.h.
 *
 * A check returns null, or what went wrong. It starts from seed 0, and its mirrors are freed after
 * it. It must stay small, since the command also runs under sanitisers. */
#ifndef HK_TOOL_SELFTEST_H
#define HK_TOOL_SELFTEST_H

#include "harness/samples.h"
#include "reference/reference.h"

#define SELFTEST(name) const char *selftest_##name(void);
#include "tool/selftest/list.h"
#undef SELFTEST

/* Returns from the check if `expression`, such as a MIRROR_RUN, gives a problem. */
#define RETURN_PROBLEM(expression)                                                                 \
    do {                                                                                           \
        const char *found_problem = (expression);                                                  \
        if (found_problem)                                                                         \
            return found_problem;                                                                  \
    } while (0)

#endif
