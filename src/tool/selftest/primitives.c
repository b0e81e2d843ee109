#include "harness/primitives.h"

#include "tool/selftest/selftest.h"

#define PRIMITIVE(name) {#name, check_##name},
const selftest primitives_selftests[] = {FOR_EACH_PRIMITIVE(PRIMITIVE){0}};
