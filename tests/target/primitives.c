/* The selftest's probes of hip/target. */
#include "harness/primitives.h"

#include "check.h"

TestSuite(primitives, .fini = mirror_free_all);

#define DEFINE_TEST(name)                                                                          \
    Test(primitives, name) {                                                                       \
        ASSERT_NONE(check_##name());                                                               \
    }
FOR_EACH_PRIMITIVE(DEFINE_TEST)
