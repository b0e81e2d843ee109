/* Lists of keys that neighbouring rows largely share. Each function fills `slots`, [rows, k], on
 * the device. A row takes its k best scores, in ascending order of slot. Noise is standard normal.
 */
#ifndef HK_TOOL_BENCH_SELECTIONS_H
#define HK_TOOL_BENCH_SELECTIONS_H

#include "tool/bench/bench.h"

/* Request r scores run r % runs of `keys` slots: a term for each request and key, plus 0.1 times
 * the row's own. */
void select_for_drafts(hipkv_tensor slots, int64_t request_rows, int64_t keys, int64_t runs);

/* The rows are the last of `keys` tokens, and causal. A score is a term for each key, plus 0.5
 * times one that is redrawn every 64 rows, plus 0.15 times the row's own. The latest 128 always
 * win. */
void select_for_prefill(hipkv_tensor slots, int64_t keys);

/* Row t lists slots 0 to t. Returns the lengths. */
hipkv_tensor select_causally(bench_case *bench, hipkv_tensor slots);

#endif
