// The targets for functions that launch nothing, and so are not in the table of operations.
#ifndef HK_TESTS_FUZZ_QUERIES_H
#define HK_TESTS_FUZZ_QUERIES_H

#include "input.h"

void fuzz_format_info(input &in);
void fuzz_cost_table(input &in);

#endif
