/* Each hardware primitive against its definition. A check returns null, or what is wrong. */
#ifndef HK_HARNESS_PRIMITIVES_H
#define HK_HARNESS_PRIMITIVES_H

#include "harness/mirror.h"

#define FOR_EACH_PRIMITIVE(X)                                                                      \
    X(threads_and_waves)                                                                           \
    X(shared_memory) X(loads) X(arithmetic) X(conversions) X(matrix) X(dots) X(pdl)

#define DECLARE_CHECK(name) const char *check_##name(void);
FOR_EACH_PRIMITIVE(DECLARE_CHECK)
#undef DECLARE_CHECK

/* Queues a copy of whole words that lets the next kernel start well before it writes. A kernel that
 * follows with PDL and does not wait sees the old bytes. The mirrors are copied at once. */
void copy_late(void *to, const void *from, size_t bytes, const hipkv_launch *launch);

#endif
