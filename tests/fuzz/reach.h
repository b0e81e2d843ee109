// Which parts of the public interface the recorded calls leave out. A mutation cannot invent a
// tensor or a struct, and seldom finds the one format or type that fits the rest of a call.
#ifndef HK_TESTS_FUZZ_REACH_H
#define HK_TESTS_FUZZ_REACH_H

#include <string>

#include "layouts.h"

void note_call(const hk::operation &operation, const void *args);

// One line for each operation, tensor, struct or constant that no noted call has.
std::string unreached();

#endif
