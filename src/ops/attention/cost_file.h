/* The file of a cost table. Each line is `label: value`, a comment after #, or empty. */
#ifndef HK_OPS_ATTENTION_COST_FILE_H
#define HK_OPS_ATTENTION_COST_FILE_H

#include "ops/attention/costs.h"

/* Within these, no estimate divides by zero or overflows. */
typedef struct hk_cost_range {
    float least, most;
} hk_cost_range;
#define HK_KEY_NS_RANGE ((hk_cost_range){0.125F, 1e5F})
#define HK_OVERHEAD_NS_RANGE ((hk_cost_range){0, 1e6F})
#define HK_BYTES_PER_NS_RANGE ((hk_cost_range){0.125F, 1e4F})

enum { HK_COST_PROBLEM_BYTES = 896 };

/* `costs` starts as the device's built-in ones. If the file is refused, they are spoilt and
 * `problem` says why. It allocates nothing, so only one thread may call it at a time. */
bool hk_read_cost_file(const char *path, hk_costs *costs, char problem[HK_COST_PROBLEM_BYTES]);

#endif
