#ifndef HK_TOOL_BENCH_PATTERN_H
#define HK_TOOL_BENCH_PATTERN_H

#include "tool/bench/bench.h"

/* Whether bench->name fits a family's pattern. If so, its values and words are set. */
bool bench_parse_name(bench_case *bench, const char *pattern);

#endif
