#include "harness/primitives.h"

#include "tool/selftest/selftest.h"

#define DEFINE_SELFTEST(name)                                                                      \
    const char *selftest_##name(void) {                                                            \
        return check_##name();                                                                     \
    }
FOR_EACH_PRIMITIVE(DEFINE_SELFTEST)
